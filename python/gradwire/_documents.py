"""Reads the documents of text and JSONL files, a bounded part at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

_BLOCK_CHARACTERS = 1 << 16
_LINE_LIMIT_CHARACTERS = 1 << 26
_JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")

# Bytes that are not UTF-8 are read as surrogates. Zeros give away UTF-16, and files of tokens.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_SURROGATE = re.compile("[\ud800-\udfff]")


class BadInput(Exception):
    """A fault in what the user gave, in words for them."""


@dataclass
class Document:
    place: str  # "FILE" or "FILE:LINE"
    blocks: Iterable[str]  # its text, to be read before the next document is asked for


def read(path: Path, field: str | None) -> Iterator[Document]:
    """A text is one document. A file is JSONL by its name, or because a field is given."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            if field is None and path.suffix.lower() not in _JSONL_SUFFIXES:
                yield Document(str(path), _blocks(path, file))
            else:
                yield from _records(path, file, "text" if field is None else field)
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: OSError) -> BadInput:
    return BadInput(f"cannot read {path}: {error.strerror}")


def _check_is_text(text: str, path: Path, first_line: int) -> None:
    if found := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, found.start())
        raise BadInput(
            f"{path}:{line}: this is not UTF-8 text (it has the byte {ord(found[0]) & 0xFF:#04x}): "
            "convert the file, or unpack it if it is compressed"
        )


def _blocks(path: Path, file: TextIO) -> Iterator[str]:
    line = 1
    try:
        while block := file.read(_BLOCK_CHARACTERS):
            _check_is_text(block, path, line)
            line += block.count("\n")
            yield block
    except OSError as error:
        raise _unreadable(path, error) from None


def _records(path: Path, file: TextIO, field: str) -> Iterator[Document]:
    for number, line in enumerate(iter(lambda: file.readline(_LINE_LIMIT_CHARACTERS + 1), ""), 1):
        place = f"{path}:{number}"
        _check_is_text(line, path, number)
        if len(line) > _LINE_LIMIT_CHARACTERS:
            raise BadInput(f"{place}: the line has over {_LINE_LIMIT_CHARACTERS:,} characters")
        if not line.isspace():
            text, size = _text_of(line, field, place), _BLOCK_CHARACTERS
            yield Document(place, [text[at : at + size] for at in range(0, len(text), size)])


def _text_of(line: str, field: str, place: str) -> str:
    rule = "JSONL has one whole object on each line"
    try:
        record = json.loads(line.rstrip("\n"))
    except json.JSONDecodeError as error:
        raise BadInput(f"{place}:{error.colno}: bad JSON ({error.msg}); {rule}") from None
    except (ValueError, RecursionError):
        raise BadInput(f"{place}: a number is too long, or the nesting too deep") from None
    if not isinstance(record, dict):
        raise BadInput(f"{place}: this is not an object; {rule}")
    if field not in record:
        raise BadInput(
            f"{place}: there is no field {field!r} among {list(record)!r:.200}; see --field"
        )
    text = record[field]
    if not isinstance(text, str):
        raise BadInput(f"{place}: the field {field!r} is {json.dumps(text):.40}, not a string")
    if found := _SURROGATE.search(text):
        raise BadInput(f"{place}: \\u{ord(found[0]):x} is half of a surrogate pair")
    return text
