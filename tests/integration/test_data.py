"""Token files as numpy writes them, through real processes."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import re
import resource
import sqlite3
import struct
import subprocess
import tarfile
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from cluster import PROGRAM
from jobs import Job, add_worker, result_of
from tensorboard.summary.writer.record_writer import RecordWriter
from tokenizers import Tokenizer, models, pre_tokenizers
from tokenizing import tokenize

# The least model, and steps that read every window, so that any misread token changes the digest.
EPOCH = """\
name: tiny
model: {layers: 1, heads: 1, width: 8, context: 19}
data: {path: text.txt, validation: 0.1}
train: {steps: 2, batch: 300, slots: 2}
"""
LLMC = {"<u2": (20240520, 1), "<u4": (20240801, 7)}


class EpochJob(Job):
    def __init__(self, directory):
        super().__init__(directory)
        self.file.write_text(EPOCH)
        assert 0.9 * self.data.stat().st_size / 19 <= 2 * 300

    def arguments(self, settings=None, **flags):
        return super().arguments(settings, threads=1, **flags)


@pytest.fixture
def job(tmp_path):
    return EpochJob(tmp_path)


def save_llmc(path, tokens, kind):
    header = np.zeros(256, "<i4")
    header[:3] = (*LLMC[kind], len(tokens))
    path.write_bytes(header.tobytes() + tokens.astype(kind).tobytes())


def save_npy(path, array, version=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        np.lib.format.write_array(file, array, version)


def tokens_of(job):
    return np.fromfile(job.data, np.uint8)


def outcome_of(result):
    return result["digest"], result["val_loss"]


@pytest.fixture(scope="module")
def as_text(tmp_path_factory):
    return outcome_of(EpochJob(tmp_path_factory.mktemp("text")).train().result)


@pytest.mark.parametrize("form", ["u16", "u32", "llmc <u2", "llmc <u4"])
def test_bare_and_llmc_shards_train_as_the_text_does(job, as_text, form):
    name, _, kind = form.partition(" ")
    for i, part in enumerate(np.split(tokens_of(job), [3, 5000])):
        path = job.directory / f"train_{i}.bin"
        if kind:
            save_llmc(path, part, kind)
        else:
            part.astype({"u16": "<u2", "u32": "<u4"}[name]).tofile(path)
    settings = {"data.path": job.directory / "train_*.bin"}
    result = job.train(settings if kind else {**settings, "data.format": name.upper()}).result
    assert outcome_of(result) == as_text


def test_a_directory_of_every_kind_of_npy_trains_as_the_text_does(job, as_text):
    kinds = [order + sign + width for order in "<>" for sign in "iu" for width in "1248"]
    parts = np.split(tokens_of(job), 600 * np.arange(1, len(kinds) + 1))
    shapes = [(600,), (20, 30), (2, 3, 100), (600, 1)]
    for i, kind in enumerate(kinds):
        array = parts[i].astype(kind).reshape(shapes[i % 4])
        save_npy(job.directory / f"shards/{i // 5}/{i:02}.npy", array, (1 + i % 3, 0))
    save_npy(job.directory / "shards/8.npy", np.zeros((0, 4), "<u2"))
    save_npy(job.directory / "shards/9.npy", parts[-1])
    for name in ["README.md", "meta.json", ".hidden.npy", "0/.DS_Store"]:
        (job.directory / "shards" / name).write_text("not tokens")
    outcome = job.train({"data.path": job.directory / "shards"})
    assert outcome_of(outcome.result) == as_text
    assert "passing over README.md, meta.json" in outcome.stderr


def test_more_shards_than_descriptors_train_as_the_text_does(job, as_text):
    (job.directory / "shards").mkdir()
    for i, part in enumerate(np.array_split(tokens_of(job), 2000)):
        part.tofile(job.directory / f"shards/part.{i:05}")
    done = subprocess.run(
        [PROGRAM, *job.arguments({"data.path": job.directory / "shards"}), "--json"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)),
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert outcome_of(json.loads(done.stdout.splitlines()[-1])) == as_text


def test_submit_uploads_just_the_shards_that_a_glob_matches(tmp_path, cluster):
    (directory := tmp_path / "données [v2] *").mkdir()
    job = EpochJob(directory)
    tokens = tokens_of(job).astype("<u2")
    names = ["a-b/x[1].npy", "a/x2.npy", "a/z/x3.npy", "b/xé.npy", "a/x held 1.npy", "b/x held.npy"]
    for name, part in zip(names, np.split(tokens, 1500 * np.arange(1, 6)), strict=True):
        save_npy(directory / "set" / name, part)
    save_npy(directory / "set/a/other.npy", tokens)
    (directory / "held").write_bytes(job.data.read_bytes()[6000:])
    job.data.write_bytes(job.data.read_bytes()[:6000])
    expected = job.train({"data.validation": directory / "held"}).result

    data = "path: 'set/**/x*.npy', validation: 'set/*/x held*.npy'"
    job.file.write_text(EPOCH.replace("path: text.txt, validation: 0.1", data))
    cluster.add("server")
    for _ in range(2):
        add_worker(cluster)
    code, result = result_of(job.submit(cluster, "--wait"))
    assert code == 0, result
    assert outcome_of(result) == outcome_of(expected)
    uploaded = sorted(path.name for path in cluster.caches.rglob("*.npy"))
    assert uploaded == sorted(name.split("/")[-1] for name in names)


TOKENS = np.arange(600) % 200


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


@pytest.mark.parametrize(
    ("write", "form", "words"),
    [
        (lambda f: TOKENS.astype("<u2").tofile(f), None, "set data.format to u16 or u32"),
        (lambda f: (TOKENS + 257).astype("<u2").tofile(f), None, "set data.format to u16 or u32"),
        (lambda f: TOKENS.astype("<u4").tofile(f), "u16", "looks like tokens of 32 bits"),
        (lambda f: TOKENS.astype("<i8").tofile(f), "u32", "looks like tokens of 64 bits"),
        (lambda f: TOKENS.astype("<u2").tofile(f), "u32", "token 65536 at offset 0 (index 0)"),
        (lambda f: f.write_bytes(bytes(999)), "u16", "no whole number of u16 tokens"),
        (lambda f: f.write_text("déjà vu!" * 99), "u16", "looks like text"),
        (lambda f: f.write_text("some text " * 99), "npy", "does not begin as a .npy file"),
        (lambda f: f.write_text("some text " * 99), "llmc", "does not begin as llm.c's"),
        (lambda f: save_llmc(f, TOKENS, "<u2"), "u16", "has the header of the format llmc"),
        (lambda f: save_npy(f, TOKENS), "text", "has the header of the format npy"),
        (lambda f: (save_llmc(f, TOKENS, "<u4"), cut(f, -4)), None, "is cut short: the 600 tokens"),
        (lambda f: (save_llmc(f, TOKENS, "<u2"), cut(f, 99)), None, "cut short within its header"),
        (lambda f: (save_npy(f, TOKENS), cut(f, -1)), None, "is cut short: the 600 tokens"),
        (lambda f: (save_npy(f, TOKENS), f.write_bytes(f.read_bytes() * 2)), None, "goes on after"),
        (lambda f: save_npy(f, TOKENS / 2), None, "floating-point numbers ('<f8')"),
        (lambda f: save_npy(f, np.array([[1], []], object)), None, "Python objects"),
        (lambda f: save_npy(f, np.zeros(99, [("id", "<u2")])), None, "it holds records"),
        (lambda f: save_npy(f, TOKENS.reshape(20, 30).T), None, "Fortran order"),
        (lambda f: save_npy(f, np.int8([1, -100] * 300)), None, "token -100 at offset 129"),
        (lambda f: save_npy(f, TOKENS + 2**32), None, "token 4294967296 at offset 128"),
        (lambda f: save_llmc(f, TOKENS * 2, "<u2"), None, "token 256 at offset 1280 (index 128)"),
        (lambda f: f.write_text("some text " * 99, "utf-16"), None, "it is UTF-16 text"),
        (lambda f: f.write_text("some text " * 99, "utf-16"), "u16", "it is UTF-16 text"),
    ],
)
def test_what_could_be_misread_is_refused_with_the_file_and_the_cause(job, write, form, words):
    write(path := job.directory / "tokens.bin")
    outcome = job.attempt({"data.path": path, **({"data.format": form} if form else {})})
    assert outcome.code == 2
    assert str(path) in outcome.result["error"]
    assert words in outcome.result["error"]


BARE = TOKENS.astype("<u2").tobytes()
TABLE = pa.table({"ids": TOKENS})
MEGATRON_INDEX = b"MMIDIDX\0\0" + struct.pack("<QBQQiqqq", 1, 8, 1, 2, 600, 0, 0, 1)


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def write_tar(file, form):
    with tarfile.open(fileobj=file, mode="w", format=form) as archive:
        entry = tarfile.TarInfo("tokens.bin")
        entry.size = len(BARE)
        archive.addfile(entry, io.BytesIO(BARE))


def write_arrow(file, kind):
    with kind(file, TABLE.schema) as writer:
        writer.write_table(TABLE)


def database():
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("create table tokens (id)")
        return connection.serialize()


def sample_shard(columns):
    first = 4 * 4 + len(columns)
    return struct.pack("<4I", 2, first, first + 600, first + 1200) + columns + BARE


FOREIGN = [
    ("compressed with gzip", gzip.compress(BARE)),
    ("compressed with bzip2", bz2.compress(BARE)),
    ("compressed with xz", lzma.compress(BARE)),
    ("compressed with lzma", lzma.compress(BARE, lzma.FORMAT_ALONE)),
    ("compressed with zstd", pa.compress(BARE, "zstd", asbytes=True)),
    ("compressed with lz4", pa.compress(BARE, "lz4", asbytes=True)),
    ("a zip archive", written(lambda file: np.savez(file, TOKENS))),
    ("a tar archive", written(lambda file: write_tar(file, tarfile.GNU_FORMAT))),
    ("a tar archive", written(lambda file: write_tar(file, tarfile.PAX_FORMAT))),
    ("an Arrow file", written(lambda file: write_arrow(file, pa.ipc.new_file))),
    ("an Arrow stream", written(lambda file: write_arrow(file, pa.ipc.new_stream))),
    ("a Parquet file", written(lambda file: pq.write_table(TABLE, file))),
    ("Megatron's index", MEGATRON_INDEX),
    ("an HDF5 file", b"\x89HDF\r\n\x1a\n" + BARE),
    ("a safetensors file", safetensors.numpy.save({"tokens": TOKENS})),
    *[("a Python pickle", pickle.dumps(TOKENS, version)) for version in (2, 3, 4, 5)],
    *[("a Python pickle", pickle.dumps(TOKENS.tolist(), version)) for version in (2, 4)],
    ("an SQLite database", database()),
    ("a TFRecord file", written(lambda file: RecordWriter(file).write(b"\n\xb0\t" + BARE))),
    ("a shard of MosaicML", sample_shard(b'{"column_names": ["tokens"]}')),
    ("a shard of MosaicML Streaming or LitData", sample_shard(b"")),
    ("a Git LFS pointer", b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64),
]


@pytest.mark.parametrize(("kind", "content"), FOREIGN, ids=[kind for kind, _ in FOREIGN])
def test_another_format_is_refused_by_what_it_is_whatever_data_format_says(job, kind, content):
    (path := job.directory / "tokens.npy").write_bytes(content)
    for form in [{}, *({"data.format": name} for name in ("u16", "u32", "text", "npy"))]:
        outcome = job.attempt({"data.path": path, "model.vocab": 65536, **form})
        assert outcome.code == 2
        assert f"{path} is {kind}" in outcome.result["error"]
        assert "u16" not in outcome.result["error"].partition(str(path))[2]


def test_a_npy_without_a_header_gets_a_hint_that_works(job, as_text):
    tokens_of(job).astype("<u2").tofile(path := job.directory / "part-0.npy")
    error = job.attempt({"data.path": path}).result["error"]
    assert re.search("numpy.memmap .* no header.* set data.format to u16 or u32", error)
    assert outcome_of(job.train({"data.path": path, "data.format": "u16"}).result) == as_text


def test_megatron_s_indexes_are_passed_over_where_their_tokens_lie_beside_them(job, as_text):
    (directory := job.directory / "megatron").mkdir()
    for name, part in zip("ab", np.split(tokens_of(job), [5000]), strict=True):
        part.astype("<u2").tofile(directory / f"{name}_text_document.bin")
        (directory / f"{name}_text_document.idx").write_bytes(MEGATRON_INDEX)
    outcome = job.train({"data.path": directory, "data.format": "u16"})
    assert outcome_of(outcome.result) == as_text
    assert "passing over a_text_document.idx, b_text_document.idx" in outcome.stderr


def test_text_validation_of_a_model_trained_on_tokens_is_refused(job):
    np.save(path := job.directory / "tokens.npy", TOKENS)
    outcome = job.attempt({"data.path": path, "data.validation": job.data, "model.vocab": 300})
    assert outcome.code == 2
    assert "tokenize both, or neither" in outcome.result["error"]


def test_text_for_a_model_with_a_tokenizer_is_refused_and_the_remedy_works(job):
    job.train()
    model, words = job.output / "final", job.data.read_text().split()
    numbers = {word: i for i, word in enumerate(sorted(set(words)))}
    tokenizer = Tokenizer(models.WordLevel(numbers, unk_token="the"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(model / "tokenizer.json"))
    job.file.write_text(re.sub("model: .*", f"model: {{from: {model}}}", EPOCH))
    outcome = job.attempt()
    assert outcome.code == 2
    assert re.search("has its own tokenizer.*gradwire.tokenize.*format to text", outcome.stderr)
    job.train({"data.format": "text"})

    path = job.directory / "tokens.npy"
    assert (
        tokenize(job.data, "--tokenizer", model, "--output", path, "--no-end-of-document").code == 0
    )
    assert np.load(path).tolist() == [numbers[word] for word in words]
    job.train({"data.path": path})
