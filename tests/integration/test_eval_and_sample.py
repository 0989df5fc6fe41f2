"""The commands that run a model directory on this machine."""

import json
import math
import re
import subprocess
from collections import Counter

import numpy as np
import pytest
import reference
import torch
from cluster import PROGRAM
from jobs import gradwire
from reference import AWKWARD_SHAPES, LLAMA_SHAPES, MIXTRAL_SHAPES, name_of

EACH_FAMILY = [AWKWARD_SHAPES[2], LLAMA_SHAPES[2], MIXTRAL_SHAPES[2]]
EACH_FAMILY += [shape | {"max_position_embeddings": 67} for shape in reference.LLAMA_RELATIVES[4:]]
BYTE_MODEL = LLAMA_SHAPES[0] | {"vocab_size": 256}
PROMPT = [5, 299, 0, 17, 123]


def run(command, directory, *flags):
    outcome = gradwire(command, directory, "--device=cpu", "--json", *flags)
    assert outcome.code == 0, outcome.stderr
    return outcome.result


def end_at(directory, tokens):
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": tokens}))


def endless_model(directory, shape):
    model = reference.random_model(directory, **shape).float()
    if model.config.tie_word_embeddings:  # or it would mostly repeat its last token
        model.get_input_embeddings().weight.data /= 16
    model.save_pretrained(directory)
    model.double().generation_config.eos_token_id = None
    end_at(directory, None)
    return model


def greedy(directory, prompt, count, *flags):
    return run(
        "sample", directory, f"--prompt={prompt}", "--temperature=0", "--tokens", count, *flags
    )


def generated(model, prompt, count, **options):
    ids = torch.tensor([prompt])
    options |= {"attention_mask": torch.ones_like(ids), "pad_token_id": 0, "do_sample": False}
    return model.generate(ids, max_new_tokens=count, **options)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("shape", EACH_FAMILY, ids=name_of)
def test_eval_gives_the_loss_that_transformers_gives(tmp_path, shape):
    model = reference.random_model(tmp_path, **shape)
    tokens = np.random.default_rng(0).integers(300, size=500)
    tokens.astype("<u2").tofile(tmp_path / "tokens")
    data = ["--data", tmp_path / "tokens", "--format=u16"]
    for context, flags in [(67, []), (67, ["--batch=3"]), (10, ["--context=10", "--threads=1"])]:
        windows = reference.windows_of(tokens, context)
        loss = reference.loss_of(model, windows).item()
        expected = {"loss": loss, "perplexity": math.exp(loss), "context": context}
        expected["tokens"] = len(windows) * context
        assert run("eval", tmp_path, *data, *flags) == pytest.approx(expected, rel=1e-5)
    rounded = run("eval", tmp_path, *data, "--context=10", "--precision=bf16")["loss"]
    assert 1e-6 < abs(rounded / loss - 1) < 1e-2


def test_eval_gives_a_jobs_validation_loss(job):
    held_out = job.directory / "held out.txt"
    held_out.write_text("the slot of the worker sums the bucket " * 9)
    loss = job.train({"data.validation": held_out}).result["val_loss"]
    assert run("eval", job.output / "final", "--data", held_out)["loss"] == pytest.approx(loss)
    printed = gradwire("eval", job.output / "final", "--data", held_out, "--device=cpu").stdout
    figures = re.fullmatch(r"loss (\S+), perplexity (\S+), over 342 tokens with .* 19\n", printed)
    assert list(map(float, figures.groups())) == pytest.approx([loss, math.exp(loss)], rel=1e-4)


@pytest.mark.parametrize("shape", EACH_FAMILY, ids=name_of)
def test_greedy_sampling_gives_what_transformers_generates(tmp_path, shape):
    expected = generated(endless_model(tmp_path, shape), PROMPT, 60)
    assert len(set(expected)) > 5
    text = " ".join(map(str, PROMPT + expected))
    assert greedy(tmp_path, PROMPT, 60) == {"tokens": expected, "text": text, "stop": "length"}


@pytest.mark.parametrize("context", [1, 4, 9])
@pytest.mark.parametrize("shape", EACH_FAMILY[:2], ids=name_of)
def test_a_full_context_goes_on_from_its_newer_half(tmp_path, shape, context):
    model = endless_model(tmp_path, shape)
    seen, expected = PROMPT[-context:], []
    for _ in range(25):
        expected.append(int(model(torch.tensor([seen])).logits[0, -1].argmax()))
        seen = [*seen, expected[-1]]
        if len(seen) > context:
            seen = seen[-math.ceil(context / 2) :]
    assert greedy(tmp_path, PROMPT, 25, "--context", context)["tokens"] == expected


def test_sampling_stops_at_an_end_token(tmp_path):
    model = endless_model(tmp_path, LLAMA_SHAPES[2])
    end = generated(model, PROMPT, 8)[-1]
    expected = generated(model, PROMPT, 30, eos_token_id=end)
    end_at(tmp_path, [10**6, end])
    result = greedy(tmp_path, PROMPT, 30)
    assert (result["tokens"], result["stop"]) == (expected, "eos")

    (tmp_path / "generation_config.json").unlink()
    model.config.eos_token_id = end
    model.config.save_pretrained(tmp_path)
    assert greedy(tmp_path, PROMPT, 30) == result


def model_with_logits(directory, logits):
    """Whatever it has read, since its last norm gives only its bias."""
    model = reference.random_model(directory, **reference.shape(1, 1, 4, 64, len(logits)))
    model.transformer.ln_f.weight.data.zero_()
    model.transformer.ln_f.bias.data = torch.tensor([1.0, 0, 0, 0])
    model.transformer.wte.weight.data[:, 0] = logits
    model.float().save_pretrained(directory)
    end_at(directory, None)


@pytest.mark.parametrize(("temperature", "top_k"), [(1, 0), (0.5, 100), (3, 5), (2, 1)])
def test_tokens_are_drawn_as_often_as_their_logits_say(tmp_path, temperature, top_k):
    logits = torch.tensor([0.3, 2.0, -1.0, 1.1, 0.0, 1.7, -0.4, 0.9, 1.4, 0.6])
    model_with_logits(tmp_path, logits)
    if 0 < top_k < len(logits):
        logits[logits < logits.topk(top_k).values[-1]] = -math.inf
    draws = 5000
    flags = [f"--temperature={temperature}", f"--top-k={top_k}", f"--tokens={draws}"]
    counts = Counter(run("sample", tmp_path, "--prompt=0", "--threads=1", *flags)["tokens"])
    for token, chance in enumerate((logits / temperature).softmax(0).tolist()):
        assert abs(counts[token] - draws * chance) <= 4 * math.sqrt(draws * chance * (1 - chance))


def test_the_seed_decides_the_sample_and_the_threads_do_not(tmp_path):
    endless_model(tmp_path, BYTE_MODEL)
    first, again, other = (
        run(
            "sample", tmp_path, "--prompt=Hi", "--tokens=40", f"--seed={seed}", f"--threads={count}"
        )
        for seed, count in [(3, 1), (3, 2), (4, 1)]
    )
    assert first == again
    assert first["tokens"] != other["tokens"]


def harmless(data):
    """Python's decoder, with a replacement for each bad byte and each control."""
    text = data.decode(errors="surrogateescape")
    text = re.sub("[\x80-\x9f]", "\ufffd" * 2, text)
    return re.sub("[\0-\b\v\f\x0e-\x1f\x7f\udc80-\udcff]|\r(?!\n)", "\ufffd", text)


def test_any_bytes_come_out_as_text_that_is_safe_to_show(tmp_path):
    model_with_logits(tmp_path, torch.zeros(256))
    prompt = "é€😀\r\n\t\x1b[2J\x9b\r".encode() + b"\xed\xa0\x80\xc0\xaf\xf4\x90\x80\x80\xe2\x82"
    command = [PROGRAM, "sample", tmp_path, "--prompt", prompt, "--tokens=4000", "--device=cpu"]
    command.append("--threads=1")
    result = json.loads(subprocess.check_output([*command, "--json"], timeout=120))
    assert len(set(result["tokens"])) == 256
    assert result["text"] == harmless(prompt + bytes(result["tokens"]))
    assert result["text"].startswith("é€😀\r\n\t\ufffd[2J")
    assert subprocess.check_output(command, timeout=120).decode() == result["text"] + "\n"


def test_a_prompt_is_text_only_where_tokens_are_bytes(tmp_path):
    expected = generated(endless_model(tmp_path, BYTE_MODEL), list(b"12"), 9)
    assert greedy(tmp_path, "12", 9)["tokens"] == expected
    assert greedy(tmp_path, "49,50", 9, "--format=ids")["tokens"] == expected
    (tmp_path / "tokenizer.json").write_text("{}")
    assert greedy(tmp_path, "49 50", 9)["tokens"] == expected
    outcome = gradwire("sample", tmp_path, "--prompt=12", "--format=text")
    assert outcome.code == 2
    assert "a tokenizer of its own" in outcome.stderr


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    directory = tmp_path_factory.mktemp("small")
    reference.random_model(directory, **reference.shape(1, 1, 4, 8, 100))
    (directory / "short.txt").write_text("ABC")
    (directory / "high.txt").write_text("ABCDEFGHIJz")
    return directory


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["sample", ".", "--prompt=1 two"], "--prompt: 'two' is not a token id"),
        (["sample", ".", "--prompt=1 -2"], "--prompt: '-2' is not a token id"),
        (["sample", ".", "--prompt=100"], "token 100 is outside the vocabulary of 100"),
        (["sample", ".", "--prompt=" + "9" * 30], "is outside the vocabulary"),
        (["sample", ".", "--prompt=[]"], "--prompt: it has no tokens"),
        (["sample", ".", "--prompt=z", "--format=text"], "byte 122 is outside the vocabulary"),
        (["sample", ".", "--prompt=1", "--format=npy"], "'npy' is not one of: text, ids"),
        (["sample", ".", "--prompt=1", "--temperature=-1"], "--temperature: -1 is out of range"),
        (["sample", "absent", "--prompt=1"], "gradwire: MODEL_DIR: could not open"),
        (["eval", "."], "--data is missing"),
        (["eval", ".", "--data=absent"], "gradwire: --data: "),
        (["eval", ".", "--data=short.txt"], "short.txt"),
        (["eval", ".", "--data=high.txt", "--context=5"], "vocabulary"),
        (["eval", ".", "--data=high.txt", "--context=9"], "--context: 9 is more than the 8"),
        (["eval", ".", "--data=high.txt", "--precision=fp8"], "--precision: 'fp8' is not one of"),
    ],
)
def test_bad_input_is_refused_with_its_flag(small, arguments, words):
    outcome = gradwire(*arguments, "--device=cpu", cwd=small)
    assert (outcome.code, outcome.stdout) == (2, "")
    assert words in outcome.stderr
    assert not re.search(r"\b(model|data|train)\.(from|context|path|format|prec)", outcome.stderr)


def test_a_nan_in_the_weights_is_an_error(tmp_path):
    model_with_logits(tmp_path, torch.tensor([0, math.nan, 1]))
    np.save(tmp_path / "tokens.npy", np.zeros(65, np.uint8))
    for command, flag in [("sample", "--prompt=0"), ("eval", "--data=tokens.npy")]:
        outcome = gradwire(command, ".", flag, "--device=cpu", "--json", cwd=tmp_path)
        assert outcome.code == 1
        assert "not finite" in outcome.result["error"]
