"""Opens a file of documents, unpacks it as it goes, and gives it to the reader of its format."""

import io
import lzma
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pyarrow

from gradwire import _table_formats, _text_formats
from gradwire._documents import BadInput, Document, ReadOptions

_CODECS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_CODECS |= {".lz4": "lz4", ".xz": "xz"}
_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".jsonlines": "jsonl", ".json": "json"}
_FORMATS |= {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".parquet": "parquet", ".pq": "parquet"}
_FORMATS |= {".arrow": "arrow", ".arrows": "arrow", ".feather": "arrow"}


def read(path: Path, options: ReadOptions) -> Iterator[Document]:
    codec = _CODECS.get(path.suffix.lower())
    named = _FORMATS.get(Path(path.stem if codec else path).suffix.lower())
    kind = options.format or named or ("text" if options.field is None else "jsonl")
    field = "text" if options.field is None else options.field
    with _faults_of(path, kind), ExitStack() as opened:
        file: Any = opened.enter_context(path.open("rb"))
        if codec:
            unpacked = lzma.open(file) if codec == "xz" else pyarrow.input_stream(file, codec)  # noqa: SIM115
            file = opened.enter_context(io.BufferedReader(unpacked))
        if kind == "parquet":
            yield from _table_formats.read_parquet(path, file, field)
            return
        if kind == "arrow":
            yield from _table_formats.read_arrow(path, file, field)
            return
        text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")
        if kind == "text":
            blocks = _text_formats.read_text(path, text, is_certain=options.format is not None)
            yield Document(str(path), _guarded(blocks, path))
        elif kind == "jsonl":
            yield from _text_formats.read_jsonl(path, text, field)
        elif kind == "json":
            yield from _text_formats.read_json(path, text, field)
        else:
            delimiter = "," if kind == "csv" else "\t"
            yield from _text_formats.read_csv(path, text, field, delimiter, options.has_quotes)


def _guarded(blocks: Iterator[str], path: Path) -> Iterator[str]:
    with _faults_of(path, "text"):
        yield from blocks


@contextmanager
def _faults_of(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, UnicodeError, lzma.LZMAError, pyarrow.ArrowException) as error:
        if reason := getattr(error, "strerror", None):
            raise BadInput(f"cannot read {path}: {reason}") from None
        raise BadInput(f"cannot read {path} as {kind}: {error}") from None
