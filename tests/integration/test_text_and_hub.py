"""What the program does through the Python package: tokenizers, and names on the hub."""

import hashlib
import http.server
import itertools
import json
import shutil
import sys
import threading

import pytest
import reference
import tokenizers
import torch
from cluster import ROOT
from jobs import gradwire
from transformers import AutoTokenizer, PreTrainedTokenizerFast

WITH_PYTHON = {"GRADWIRE_PYTHON": sys.executable, "PYTHONPATH": str(ROOT / "python")}
TEXT = "Über den Wolken 😀 the gradient of the sums, and 12 of the slots.\n" * 9
PROMPT = "the gradient 😀 of"
COMMIT = "c" * 40


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """As in Llama 2, a text begins with <s> and a space, and rare characters are several tokens."""
    directory = tmp_path_factory.mktemp("model")
    words = ["<s>", "</s>", "▁", *"abcdefghijklmnopqrstuvwxyz", "▁the", "▁of", "▁gradient"]
    pieces = [(word, -1.0) for word in words] + [(f"<0x{i:02X}>", -9.0) for i in range(256)]
    inner = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0, byte_fallback=True))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    steps = tokenizers.decoders
    inner.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(directory)
    reference.random_model(directory, **reference.LLAMA3 | {"vocab_size": len(pieces)})
    return directory


def run(*arguments, env=None):
    return gradwire(*arguments, "--device=cpu", "--json", env=WITH_PYTHON | (env or {}))


def reciting(model, directory, ids):
    """A copy of the model that answers each of these distinct tokens with the next."""
    shutil.copytree(model, directory)
    reciter = reference.load(model).float()
    with torch.no_grad():
        for name, value in reciter.named_parameters():
            value.fill_("norm" in name)
        for place, (token, following) in enumerate(itertools.pairwise(ids)):
            reciter.model.embed_tokens.weight[token, place] = 1
            reciter.lm_head.weight[following, place] = 1
    reciter.generation_config.eos_token_id = 1
    reciter.save_pretrained(directory)
    return directory


def test_sample_continues_a_text_with_the_tokens_that_transformers_generates(model):
    prompt = AutoTokenizer.from_pretrained(model)(PROMPT, return_tensors="pt").input_ids
    whole = reference.load(model).generate(prompt, max_new_tokens=9, do_sample=False)
    result = run("sample", model, "--prompt", PROMPT, "--temperature=0", "--tokens=9").result
    assert result["tokens"] == whole[0, prompt.shape[1] :].tolist()


def test_sample_prints_whole_characters_and_spaces_but_no_control_and_no_end_token(model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer("of the€\r\nx\x1b\0 gradient</s>").input_ids
    reciter = reciting(model, tmp_path / "reciter", ids)
    result = run("sample", reciter, "--prompt=of", "--temperature=0").result
    assert (result["text"], result["stop"]) == ("of the€\r\nx\ufffd\ufffd gradient", "eos")


def test_a_prompt_of_numbers_stays_ids_unless_the_format_says_text(model):
    arguments = ["sample", model, "--prompt=12 7", "--tokens=1", "--temperature=0"]
    result = run(*arguments).result
    assert result["text"] == f"12 7 {result['tokens'][0]}"
    ids = AutoTokenizer.from_pretrained(model)("12 7").input_ids
    as_ids = run(*arguments, f"--prompt={ids}").result
    assert run(*arguments, "--format=text").result["tokens"] == as_ids["tokens"]


def test_eval_tokenizes_text_and_leaves_nothing_behind(model, tmp_path):
    (data := tmp_path / "data").mkdir()
    (scratch := tmp_path / "scratch").mkdir()
    texts = {"a.txt": TEXT, "b.txt": TEXT[::-1]}
    tokenizer, ids = AutoTokenizer.from_pretrained(model), []
    for name, text in texts.items():
        (data / name).write_text(text)
        ids += [*tokenizer(text).input_ids, tokenizer.eos_token_id]
    expected = reference.loss_of(reference.load(model), reference.windows_of(ids, 53)).item()
    result = run("eval", model, "--data", data, env={"TMPDIR": str(scratch)}).result
    assert result["loss"] == pytest.approx(expected, rel=1e-5)
    assert not list(scratch.iterdir())


@pytest.mark.parametrize(
    ("tokenizer", "python", "code", "words"),
    [
        ("{}", sys.executable, 2, "tokenizer.json does not load as a tokenizer.json"),
        (None, "/bin/true", 1, "/bin/true gave no answer: GRADWIRE_PYTHON must name"),
        (None, "", 2, "the gradwire command of the Python package takes text"),
    ],
)
def test_what_keeps_a_prompt_from_its_tokens_is_named(
    model, tmp_path, tokenizer, python, code, words
):
    copy = shutil.copytree(model, tmp_path / "copy")
    if tokenizer:
        (copy / "tokenizer.json").write_text(tokenizer)
    outcome = run("sample", copy, "--prompt=the", env={"GRADWIRE_PYTHON": python})
    assert outcome.code == code
    assert words in outcome.stderr


class Hub(http.server.ThreadingHTTPServer):
    """As much of the hub as its client needs, with the one model owner/tiny."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.files, self.downloaded = files, set()


class HubHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        path, files = self.path.partition("?")[0], self.server.files
        name = path.partition(f"/resolve/{COMMIT}/")[2]
        if name:
            self.server.downloaded.add(name)
            content = files[name]
        elif "/tree/" in path:
            entries = [{"type": "file", "path": n, "size": len(files[n])} for n in files]
            content = json.dumps([e | {"oid": tag_of(files[e["path"]])} for e in entries]).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            content = json.dumps({"id": "owner/tiny", "sha": COMMIT, "siblings": siblings}).encode()
        is_known = "/owner/tiny" in path
        self.send_response(200 if is_known else 404)
        self.send_header(
            *("X-Repo-Commit", COMMIT) if is_known else ("X-Error-Code", "RepoNotFound")
        )
        self.send_header("ETag", tag_of(content))
        self.send_header("Content-Length", len(content))
        self.end_headers()
        return content

    def log_message(self, *_):
        pass


def tag_of(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(model, tmp_path):
    files = {path.name: path.read_bytes() for path in model.iterdir()}
    with Hub(files | {"consolidated.safetensors": b"again", "onnx/model.onnx": b"large"}) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        server.env = WITH_PYTHON | {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        server.env |= {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_CACHE": str(tmp_path / "hub")}
        server.env |= {"HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        yield server
        server.shutdown()


def start_from(job, name):
    job.file.write_text(
        f"model: {{from: {name}}}\ndata: {{path: text.txt, format: text}}\n"
        "train: {steps: 2, batch: 2}\n"
    )


def test_a_job_starts_from_a_name_on_the_hub_and_downloads_only_what_it_reads(job, model, hub):
    start_from(job, model)
    expected = job.train().result["digest"]
    start_from(job, "owner/tiny")
    assert job.train(env=hub.env).result["digest"] == expected
    assert hub.downloaded == {path.name for path in model.iterdir()}


def test_a_model_that_we_refuse_is_refused_before_its_weights_are_downloaded(hub):
    hub.files["config.json"] = b'{"model_type": "gemma"}'
    outcome = run("sample", "owner/tiny", "--prompt=the", env=hub.env)
    assert (outcome.code, hub.downloaded) == (2, {"config.json"})
    assert "model_type is gemma" in outcome.stderr


def test_a_name_goes_to_the_hub_only_if_it_cannot_be_meant_as_a_path(job, hub):
    start_from(job, "owner/absent")
    assert "the hub shows you no model of that name" in job.attempt(env=hub.env).stderr
    assert "the Python package" in job.attempt(env=hub.env | {"GRADWIRE_PYTHON": ""}).stderr
    (job.directory / "owner").mkdir()
    start_from(job, "owner/tiny")
    assert "owner/tiny/config.json: No such file" in job.attempt(env=hub.env).stderr
