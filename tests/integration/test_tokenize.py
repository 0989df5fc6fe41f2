"""`python -m gradwire.tokenize`, beside the `tokenizers` library on whole documents."""

import gzip
import json
import os
import random
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cluster import ROOT
from jobs import wait_until
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from tokenizing import COMMAND, ENVIRONMENT, tokenize

WORDS = ["gradient", "it's", "slot,", "1234567", "größe", "梯度", "🙂", "the", "of", "<end>", "."]
GAPS = [" "] * 8 + ["", "\n", "\n\n", "  ", " \n\t"]


def prose(words, seed=0):
    chance = random.Random(seed)
    return "".join(chance.choice(WORDS) + chance.choice(GAPS) for _ in range(words))


def trained(kind):
    """In the manner of that family's tokenizer."""
    options = {
        "vocab_size": 300,
        "special_tokens": ["<end>", "<s>", "<unk>"],
        "show_progress": False,
    }
    tokenizer, trainer = Tokenizer(models.BPE(unk_token="<unk>")), trainers.BpeTrainer(**options)
    if kind == "gpt2":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    elif kind == "llama":  # a mark before every text, and tokens that span words
        marks = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(marks)
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    else:
        tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>"))
        trainer = trainers.WordPieceTrainer(**options)
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.post_processor = processors.BertProcessing(("<end>", 0), ("<s>", 1))
    tokenizer.train_from_iterator([prose(40, seed) for seed in range(50)], trainer)
    return tokenizer


def of_words(numbers):
    tokenizer = Tokenizer(models.WordLevel(numbers))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


@pytest.fixture(autouse=True)
def tokenizer(tmp_path, monkeypatch):
    """Every test runs in a directory of its own, which has this one's tokenizer.json."""
    monkeypatch.chdir(tmp_path)
    made = trained("gpt2")
    made.save("tokenizer.json")
    return made


USUAL = ["--tokenizer", ".", "--output", "tokens.npy"]


def tokens_of(*arguments, **options):
    outcome = tokenize(*USUAL, *arguments, **options)
    assert outcome.code == 0, outcome.stderr
    return np.load("tokens.npy")


def jsonl(documents, field="text"):
    return "".join(json.dumps({"id": 1, field: text}) + "\n" for text in documents)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert"])
def test_long_documents_get_the_ids_that_the_library_gives_them_whole(kind):
    tokenizer = trained(kind)
    tokenizer.save("tokenizer.json")
    without_spaces = "".join(prose(20_000, 2).split())
    documents = [prose(60_000), without_spaces, prose(15_000, 1), "the"]
    Path("a.txt").write_text(documents[0])
    Path("b.jsonl").write_text(jsonl(documents[1:]))
    expected = [i for encoding in tokenizer.encode_batch(documents) for i in encoding.ids]
    assert np.array_equal(tokens_of("a.txt", "b.jsonl"), expected)


def test_each_document_that_has_text_ends_with_the_token_once(tokenizer):
    documents = [prose(3, seed) for seed in range(5000)]
    Path("a.JSONL").write_text("\ufeff" + jsonl([*documents, ""]) + " \n", newline="\r\n")
    Path("empty.txt").touch()
    Path("b.txt").write_text("\ufeffthe\nslot", newline="\r\n")
    expected = [i for text in [*documents, "the\nslot"] for i in [*tokenizer.encode(text).ids, 0]]
    found = tokens_of("a.JSONL", "empty.txt", "--end-of-document", "<end>", "b.txt")
    assert found.tolist() == expected

    bert = trained("bert")
    bert.save("tokenizer.json")
    assert tokens_of("b.txt", "--end-of-document", "<end>").tolist() == bert.encode("the slot").ids


def test_a_field_makes_a_pipe_jsonl_and_a_saved_truncation_is_ignored(tokenizer):
    documents = [prose(30), "of"]
    expected = [i for text in documents for i in tokenizer.encode(text).ids]
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=8)
    tokenizer.save("tokenizer.json")
    found = tokens_of("/dev/stdin", "--field", "body", input=jsonl(documents, "body"))
    assert found.tolist() == expected


@pytest.mark.parametrize(("largest", "kind"), [(65535, "<u2"), (65536, "<u4")])
def test_the_largest_id_decides_the_width_and_the_trainer_detects_it(job, largest, kind):
    words = job.data.read_text().split()
    numbers = {word: largest - i for i, word in enumerate(sorted(set(words)))}
    of_words(numbers).save("tokenizer.json")
    tokens = tokens_of(job.data)
    assert tokens.dtype == kind
    assert tokens.tolist() == [numbers[word] for word in words]

    small = {"model.vocab": largest + 1, "model.width": 6, "model.layers": 1, "train.batch": 4}
    small |= {"train.steps": 3, "data.validation": 0, "data.path": "tokens.npy"}
    assert job.train(small).result["step"] == 3


BAD_FILES = {
    "latin.txt": (b"the\n" * 20_000 + b"gr\xf6\xdfe", "latin.txt:20001: this is not UTF-8"),
    "wide.txt": ("the".encode("utf-16-le"), "wide.txt:1: this is not UTF-8"),
    "a.jsonl.gz": (gzip.compress(b'{"text": "the"}'), "unpack it if it is compressed"),
    "cut.jsonl": (b'{"text": "the"}\n\n{"text": "of', "cut.jsonl:3:10: bad JSON"),
    "list.json": (b'[{"text": "the"}]', "list.json:1: this is not an object"),
    "deep.jsonl": (b"[" * 100_000, "deep.jsonl:1: a number is too long, or the nesting too deep"),
    "other.jsonl": (b'{"body": "the"}', "other.jsonl:1: there is no field 'text' among ['body']"),
    "null.jsonl": (b'{"text": null}', "null.jsonl:1: the field 'text' is null, not a string"),
    "half.jsonl": (b'{"text": "\\ud83d"}', "half.jsonl:1: \\ud83d is half of a surrogate pair"),
    "new.jsonl": (b'{"text": "the"}\n{"text": "slot"}', "new.jsonl:2: the tokenizer cannot encode"),
    "empty.txt": (b"", "the input has no tokens"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_with_its_line_and_the_earlier_output_stays(name):
    content, words = BAD_FILES[name]
    of_words({"the": 0}).save("tokenizer.json")
    Path(name).write_bytes(content)
    Path("tokens.npy").write_text("earlier")
    outcome = tokenize(name, *USUAL)
    assert outcome.code == 2
    assert words in outcome.stderr
    assert Path("tokens.npy").read_text() == "earlier"
    assert set(os.listdir()) == {name, "tokenizer.json", "tokens.npy"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["b.txt"], "there is no b.txt"),
        (["."], ". is a directory"),
        (["--output", "a.txt"], "a.txt must end in .npy"),
        (["--output", "no/a.npy"], "there is no directory no"),
        (["--tokenizer", "gpt2"], "there is no gpt2"),
        (["--tokenizer", "a.txt"], "a.txt does not load as a tokenizer.json"),
        (["--end-of-document", "</s>"], "no token '</s>'; its special ones include <end> <s>"),
    ],
)
def test_a_bad_option_is_named(arguments, words):
    Path("a.txt").write_text("the")
    outcome = tokenize("a.txt", *USUAL, *arguments)
    assert outcome.code == 2
    assert words in outcome.stderr


def test_an_output_that_cannot_be_written_leaves_nothing():
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    outcome = tokenize("/dev/stdin", *USUAL, input=prose(2000), preexec_fn=limit_files)
    assert outcome.code == 1
    assert "cannot write tokens.npy: File too large" in outcome.stderr
    assert os.listdir() == ["tokenizer.json"]


def test_it_streams_without_torch_or_libgradwire_and_a_signal_leaves_nothing():
    command = [*COMMAND, "/dev/stdin", *USUAL]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=ENVIRONMENT) as process:
        process.stdin.write(prose(1000).encode() * 120)
        process.stdin.flush()
        wait_until(lambda: any(path.stat().st_size > 50_000 for path in Path().glob(".*")))
        loaded = Path(f"/proc/{process.pid}/maps").read_text()
        process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM
    assert "/tokenizers/" in loaded
    assert "libtorch" not in loaded
    assert "libgradwire.so" not in loaded
    assert os.listdir() == ["tokenizer.json"]


def test_as_a_script_it_says_how_to_run_it():
    command = [sys.executable, ROOT / "python/gradwire/tokenize.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, done.stderr) == (2, "run this as `python -m gradwire.tokenize`\n")
