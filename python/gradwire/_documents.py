"""What the readers of `gradwire.tokenize` are asked for, and what they give."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass

FORMATS = ("text", "jsonl", "json", "csv", "tsv", "parquet", "arrow")
BLOCK_CHARACTERS = 1 << 16

_CHAT_ADVICE = "; for chat data, use gradwire.transformers.Trainer with TRL's SFTTrainer"
_SURROGATE = re.compile("[\ud800-\udfff]")


class BadInput(Exception):
    """A fault in what the user gave, in words for them."""


@dataclass(frozen=True)
class ReadOptions:
    format: str | None  # one of FORMATS, unless a file's name is to decide
    field: str | None
    has_quotes: bool  # in CSV and TSV


@dataclass
class Document:
    place: str  # "FILE", "FILE:LINE" or "FILE, row N"
    blocks: Iterable[str]  # its text, to be read before the next document is asked for


def document_of(value: object, field: str, place: str) -> Document:
    """The document in a record's field."""
    if not isinstance(value, str):
        shown = json.dumps(value, default=repr)
        advice = _CHAT_ADVICE if isinstance(value, list) else ""
        raise BadInput(f"{place}: the field {field!r} is {shown:.40}, not a string{advice}")
    if found := _SURROGATE.search(value):
        raise BadInput(f"{place}: \\u{ord(found[0]):x} is half of a surrogate pair")
    size = BLOCK_CHARACTERS
    return Document(place, [value[at : at + size] for at in range(0, len(value), size)])


def check_field(names: list[str], field: str, place: str) -> None:
    if field not in names:
        advice = _CHAT_ADVICE if {"messages", "conversations"} & set(names) else "; see --field"
        raise BadInput(f"{place}: there is no field {field!r} among {names!r:.200}{advice}")
    if names.count(field) > 1:
        raise BadInput(f"{place}: there are {names.count(field)} fields named {field!r}")
