"""`python -m gradwire.tokenize`, beside the `tokenizers` library on whole documents."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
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
    """Every test runs in a directory of its own, which has this one's files."""
    monkeypatch.chdir(tmp_path)
    made = trained("gpt2")
    made.save("tokenizer.json")
    Path("tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    return made


USUAL = ["--tokenizer", ".", "--output", "tokens.npy"]
TOKENIZER_FILES = {"tokenizer.json", "tokenizer_config.json"}
UNSEPARATED = "--no-end-of-document"


def tokens_of(*arguments, **options):
    outcome = tokenize(*USUAL, *arguments, **options)
    assert outcome.code == 0, outcome.stderr
    return np.load("tokens.npy")


def jsonl(documents, field="text"):
    return "".join(json.dumps({"id": 1, field: text}) + "\n" for text in documents)


def separated(tokenizer, documents):
    texts = [text.removesuffix("<end>") + "<end>" for text in documents]
    return [i for encoding in tokenizer.encode_batch(texts) for i in encoding.ids]


def table_bytes(write, table, **options):
    sink = io.BytesIO()
    write(table, sink, **options)
    return sink.getvalue()


def write_arrow(table, sink, kind):
    with kind(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=300)


def table_of(documents, kind="string"):
    return pa.table({"id": range(len(documents)), "text": pa.array(documents, kind)})


def parquet(documents, kind="string"):
    return table_bytes(pq.write_table, table_of(documents, kind), row_group_size=300)


def delimited(documents, encoding="utf-8", **options):
    text = io.StringIO()
    rows = [(i, document, 'a "note", too') for i, document in enumerate(documents)]
    csv.writer(text, **options).writerows([("id", "text", "note"), *rows])
    return text.getvalue().encode(encoding)


def records(documents):
    return [{"meta": {"text": [1.5, None]}, "text": text} for text in documents]


def in_two_frames(compress):
    return lambda d: compress(jsonl(d[:9]).encode()) + compress(jsonl(d[9:]).encode())


WRITERS = {
    "a.csv": delimited,
    "excel.CSV": lambda d: delimited(d, "utf-8-sig", delimiter=";", quoting=csv.QUOTE_ALL),
    "joined.csv": lambda d: delimited(d[:9], "utf-8-sig") + delimited(d[9:], "utf-8-sig"),
    "typed.csv": lambda d: "".join(
        ["Id, Text\n", *('1, "' + text.replace('"', '""') + '"\n' for text in d)]
    ).encode(),
    "a.tsv": lambda d: delimited(d, dialect="excel-tab"),
    "a.csv.gz": lambda d: gzip.compress(delimited(d)),
    "a.parquet": parquet,
    "coded.parquet": lambda d: parquet(d, pa.dictionary(pa.int32(), pa.string())),
    "file.arrow": lambda d: table_bytes(write_arrow, table_of(d), kind=pa.ipc.new_file),
    "stream.arrow": lambda d: table_bytes(
        write_arrow, table_of(d, "large_string"), kind=pa.ipc.new_stream
    ),
    "array.json": lambda d: json.dumps(records(d)).encode(),
    "indented.json": lambda d: json.dumps(records(d), indent=2, ensure_ascii=False).encode(),
    "strings.json": lambda d: json.dumps(d).encode(),
    "lines.json.gz": in_two_frames(gzip.compress),
    "a.jsonl.bz2": in_two_frames(bz2.compress),
    "a.jsonl.xz": in_two_frames(lzma.compress),
    "a.jsonl.zst": in_two_frames(lambda data: pa.compress(data, "zstd", asbytes=True)),
    "a.jsonl.lz4": in_two_frames(lambda data: pa.compress(data, "lz4", asbytes=True)),
}


def test_every_format_gives_the_documents_and_nothing_else(tokenizer):
    awkward = ['"quoted", she said; twice\t"', "NA", "null", "007", " the ", "]", prose(30_000)]
    documents = [*awkward, *(prose(4, seed) for seed in range(700))]
    for name, write in WRITERS.items():
        Path(name).write_bytes(write(documents))
    Path("a.txt.gz").write_bytes(gzip.compress(b"the slot"))
    expected = separated(tokenizer, documents)
    found = tokens_of(*WRITERS, "a.txt.gz").tolist()
    for i, name in enumerate(WRITERS):
        assert found[i * len(expected) : (i + 1) * len(expected)] == expected, name
    assert found[len(WRITERS) * len(expected) :] == separated(tokenizer, ["the slot"])


def test_options_say_how_a_file_is_read(tokenizer):
    content = 'id\tbody\n1\t"the" slot\n2\t"of\n'
    Path("rows").write_text(content)
    found = tokens_of("rows", "--format", "tsv", "--field", "body", "--no-quotes")
    assert found.tolist() == separated(tokenizer, ['"the" slot', '"of'])
    Path("a.jsonl").write_text(content := jsonl(["the"]))
    found = tokens_of("a.jsonl", "--format", "text", "--end-of-document", "<s>")
    assert found.tolist() == tokenizer.encode(content + "<s>").ids


@pytest.mark.parametrize(
    ("files", "added", "end"),
    [
        ({"special_tokens_map.json": {"eos_token": {"content": "<s>"}}}, ["</s>"], "<s>"),
        ({"tokenizer_config.json": {}, "config.json": {"eos_token_id": 2}}, [], "<unk>"),
        ({"config.json": {"eos_token_id": 99}}, ["<|endoftext|>"], "<|endoftext|>"),
        ({}, ["<|endoftext|>", "</s>"], None),
        ({}, [], None),
    ],
)
def test_the_end_token_is_the_one_that_the_tokenizer_s_files_name(tokenizer, files, added, end):
    Path("tokenizer_config.json").unlink()
    for name, settings in files.items():
        Path(name).write_text(json.dumps(settings))
    tokenizer.add_special_tokens(added)
    tokenizer.save("tokenizer.json")
    Path("a.txt").write_text("the")
    outcome = tokenize("a.txt", *USUAL)
    if end:
        assert np.load("tokens.npy").tolist() == tokenizer.encode("the" + end).ids
        assert f"each document ends with {end}" in outcome.stderr
    else:
        assert outcome.code == 2
        assert "give --end-of-document TOKEN, or --no-end-of-document" in outcome.stderr


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert"])
def test_long_documents_get_the_ids_that_the_library_gives_them_whole(kind):
    tokenizer = trained(kind)
    tokenizer.save("tokenizer.json")
    without_spaces = "".join(prose(20_000, 2).split())
    documents = [prose(60_000), without_spaces, prose(15_000, 1), "the"]
    Path("a.txt").write_text(documents[0])
    Path("b.jsonl").write_text(jsonl(documents[1:]))
    expected = [i for encoding in tokenizer.encode_batch(documents) for i in encoding.ids]
    assert np.array_equal(tokens_of("a.txt", "b.jsonl", UNSEPARATED), expected)


def test_each_document_that_has_text_ends_with_the_token_once(tokenizer):
    documents = [prose(3, seed) for seed in range(5000)]
    Path("a.JSONL").write_text("\ufeff" + jsonl([*documents, ""]) + " \n", newline="\r\n")
    Path("empty.txt").touch()
    Path("b.txt").write_text("\ufeffthe\nslot", newline="\r\n")
    assert any(text.endswith("<end>") for text in documents)
    expected = separated(tokenizer, [*documents, "the\nslot"])
    found = tokens_of("a.JSONL", "empty.txt", "b.txt")
    assert found.tolist() == expected

    bert = trained("bert")
    bert.save("tokenizer.json")
    assert tokens_of("b.txt").tolist() == bert.encode("the slot").ids


def test_a_field_makes_a_pipe_jsonl_and_a_saved_truncation_is_ignored(tokenizer):
    documents = [prose(30), "of"]
    expected = separated(tokenizer, documents)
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
    tokens = tokens_of(job.data, UNSEPARATED)
    assert tokens.dtype == kind
    assert tokens.tolist() == [numbers[word] for word in words]

    small = {"model.vocab": largest + 1, "model.width": 6, "model.layers": 1, "train.batch": 4}
    small |= {"train.steps": 3, "data.validation": 0, "data.path": "tokens.npy"}
    assert job.train(small).result["step"] == 3


BAD_FILES = {
    "latin.txt": (b"the\n" * 20_000 + b"gr\xf6\xdfe", "latin.txt:20001: this is not UTF-8"),
    "wide.txt": ("the".encode("utf-16-le"), "wide.txt:1: this is not UTF-8"),
    "packed.jsonl": (gzip.compress(b"{}"), "the extension of its format and its compression"),
    "cut.txt.gz": (gzip.compress(b"the " * 99)[:-9], "cannot read cut.txt.gz as text"),
    "cut.jsonl.xz": (lzma.compress(b'{"text": "the"}')[:-9], "cannot read cut.jsonl.xz"),
    "cut.txt.zst": (pa.compress(b"the " * 99, "zstd", asbytes=True)[:-3], "cannot read cut.txt"),
    "cut.parquet": (parquet(["the"])[:-9], "cannot read cut.parquet as parquet"),
    "null.parquet": (parquet(["the", None]), "null.parquet, row 2: the field 'text' is null"),
    "ids.parquet": (parquet([[1]], pa.list_(pa.int32())), "'text' is [1], not a string"),
    "other.csv": (b"id,body\n1,the", "other.csv:1: there is no field 'text' among ['id', 'body']"),
    "twice.csv": (b"text,text\nthe,the", "twice.csv:1: there are 2 fields named 'text'"),
    "comma.csv": (b'text\n"the\nthe"\nthe, the', "comma.csv:4: the row has 2 fields, but"),
    "open.csv": (b'id,text\n1,the\n2,"the\n3,the\n', "open.csv:3: bad CSV"),
    "latin.csv": (b"text\nthe\ngr\xf6\xdfe", "latin.csv:3: this is not UTF-8"),
    "rows.txt": (b"id,text\n1,the\n", "rows.txt looks like CSV: give --format csv"),
    "records.txt": (b'{"text": "the"}\n', "records.txt looks like JSON: give --format json"),
    "cut.json": (b'[{"text": "the"},\n{"text": "the"}', "cut.json:2: bad JSON (the array is cut"),
    "comma.json": (b'[{"text": "the"},\n]', "comma.json:2: bad JSON"),
    "mixed.json": (b'[{"text": "the"},\n"the"]', "mixed.json:2: this is not an object"),
    "deep.json": (b"[" * 100_000, "deep.json:1: a number is too long, or the nesting too deep"),
    "cut.jsonl": (b'{"text": "the"}\n\n{"text": "of', "cut.jsonl:3:10: bad JSON"),
    "list.jsonl": (b'[{"text": "the"}]', "list.jsonl:1: this is not an object"),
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
    outcome = tokenize(name, *USUAL, UNSEPARATED)
    assert outcome.code == 2
    assert words in outcome.stderr
    assert Path("tokens.npy").read_text() == "earlier"
    assert set(os.listdir()) == {name, "tokens.npy", *TOKENIZER_FILES}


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
    assert set(os.listdir()) == TOKENIZER_FILES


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
    assert set(os.listdir()) == TOKENIZER_FILES


def test_the_tokens_of_a_private_text_are_private():
    Path("private.txt").write_text(prose(10))
    Path("private.txt").chmod(0o600)
    assert tokenize("private.txt", *USUAL, umask=0o022).code == 0
    (output,) = Path().glob("*.npy")
    assert output.stat().st_mode & 0o777 == 0o600


def test_as_a_script_it_says_how_to_run_it():
    command = [sys.executable, ROOT / "python/gradwire/tokenize.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, done.stderr) == (2, "run this as `python -m gradwire.tokenize`\n")
