"""Reads the documents of text, JSONL, JSON and CSV, a bounded part at a time."""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from gradwire._documents import BLOCK_CHARACTERS, BadInput, Document, check_field, document_of

_RECORD_LIMIT_CHARACTERS = 1 << 26
_DELIMITERS = ",;\t|"

# Bytes that are not UTF-8 are read as surrogates. Zeros give away UTF-16, and files of tokens.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_NOT_SPACE = re.compile(r"[^ \t\n]")
_JSON_RECORDS = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_CSV_HEADER = re.compile(r'(?=.*[,;\t])([\w".-]*[,;\t])*"?text"?([,;\t][\w".-]*)*\n')


def _check_is_text(text: str, path: Path, first_line: int) -> None:
    if found := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, found.start())
        raise BadInput(
            f"{path}:{line}: this is not UTF-8 text (it has the byte {ord(found[0]) & 0xFF:#04x}): "
            "convert the file, or give it the extension of its format and its compression"
        )


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    limit = _RECORD_LIMIT_CHARACTERS
    for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
        _check_is_text(line, path, number)
        if len(line) > limit:
            raise BadInput(f"{path}:{number}: the line has over {limit:,} characters")
        yield line


def read_text(path: Path, file: TextIO, is_certain: bool) -> Iterator[str]:
    """Unless the user has said that it is text, records under another name are refused."""
    line = 1
    while block := file.read(BLOCK_CHARACTERS):
        _check_is_text(block, path, line)
        if not is_certain and (_JSON_RECORDS.match(block) or _CSV_HEADER.match(block, 0, 1024)):
            kind = "json" if _JSON_RECORDS.match(block) else "csv"
            raise BadInput(
                f"{path} looks like {kind.upper()}: give --format {kind}, or --format text to "
                "tokenize it as it stands"
            )
        is_certain = True
        line += block.count("\n")
        yield block


def _document_of_record(record: object, field: str, place: str, rule: str) -> Document:
    if not isinstance(record, dict):
        raise BadInput(f"{place}: this is not an object; {rule}")
    if field not in record:
        check_field(list(record), field, place)
    return document_of(record[field], field, place)


def _too_complex(place: str) -> BadInput:
    return BadInput(f"{place}: a number is too long, or the nesting too deep")


def read_jsonl(path: Path, file: TextIO, field: str) -> Iterator[Document]:
    rule = "JSONL has one whole object on each line; for an array, give --format json"
    for number, line in enumerate(_lines(path, file), 1):
        if line.isspace():
            continue
        place = f"{path}:{number}"
        try:
            record = json.loads(line.rstrip("\n"))
        except json.JSONDecodeError as error:
            raise BadInput(f"{place}:{error.colno}: bad JSON ({error.msg}); {rule}") from None
        except (ValueError, RecursionError):
            raise _too_complex(place) from None
        yield _document_of_record(record, field, place, rule)


class _JsonValues:
    """Hands a file to the standard decoder one value at a time, since that cannot stream."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file = path, file
        self._decoder = json.JSONDecoder()
        self._text, self._at, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._path}:{self._line}"

    def peek(self) -> str:
        """Passes over white space, and gives the next character; or "" at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        is_next = self.peek() == character
        self._at += is_next
        return is_next

    def value(self) -> object:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._at, error.pos)
                fault = f"{self._path}:{line}: bad JSON ({error.msg})"
                if len(self._text) - self._at > _RECORD_LIMIT_CHARACTERS:
                    limit = f"{_RECORD_LIMIT_CHARACTERS:,}"
                    raise BadInput(f"{fault}, or a record of over {limit} characters") from None
                if not self._read_more():
                    raise BadInput(fault) from None
            except (ValueError, RecursionError):
                raise _too_complex(self.place) from None
            else:
                self._advance(end)
                return value

    def _advance(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        """Doubles what is left, so that a long value is decoded only a few times."""
        left = self._text[self._at :]
        more = self._file.read(max(len(left), BLOCK_CHARACTERS))
        _check_is_text(more, self._path, self._line + left.count("\n"))
        self._text, self._at = left + more, 0
        return bool(more)


def read_json(path: Path, file: TextIO, field: str) -> Iterator[Document]:
    """Any number of objects and arrays, one after another, so that JSONL is read too."""
    values = _JsonValues(path, file)
    while values.peek():
        if values.take("["):
            yield from _read_array(values, field)
        else:
            place, rule = values.place, "a JSON file has objects, or an array of them"
            yield _document_of_record(values.value(), field, place, rule)


def _read_array(values: _JsonValues, field: str) -> Iterator[Document]:
    """Its items are all strings, or all objects: in a mixed one, a string may be anything."""
    has_strings = values.peek() == '"'
    for number in itertools.count():
        if values.take("]"):
            return
        if number > 0 and not values.take(","):
            fault = "expecting ',' or ']'" if values.peek() else "the array is cut short"
            raise BadInput(f"{values.place}: bad JSON ({fault})")
        values.peek()
        place, item = values.place, values.value()
        if has_strings and isinstance(item, str):
            yield document_of(item, field, place)
        elif has_strings:
            raise BadInput(f"{place}: this is not a string, but the array's first item is")
        else:
            yield _document_of_record(item, field, place, "an array has objects, or strings")


def _repeats_header(row: list[str], header: list[str]) -> bool:
    """As files do that were joined, each of which may have begun with a BOM."""
    return len(row) > 1 and [row[0].lstrip("\ufeff").strip('"'), *row[1:]] == header


def _column_names(header: list[str], field: str) -> list[str]:
    """Unless a column has just that name, one may have it in another case, or between spaces."""
    if field in header:
        return header
    return [field if name.strip().casefold() == field.casefold() else name for name in header]


def _dialect_of(first_line: str, field: str, usual: str, has_quotes: bool) -> dict[str, Any]:
    """The delimiter is the one that sets `field` apart in the header."""
    quoting = csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE
    for delimiter in usual + _DELIMITERS:
        is_spaced = f"{delimiter} " in first_line
        dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": is_spaced}
        dialect["quoting"] = quoting
        if field in _column_names(next(csv.reader([first_line], **dialect)), field):
            return dialect
    return {"delimiter": usual, "quoting": quoting}


def read_csv(
    path: Path, file: TextIO, field: str, usual_delimiter: str, has_quotes: bool
) -> Iterator[Document]:
    """The first row names the columns."""
    csv.field_size_limit(_RECORD_LIMIT_CHARACTERS)
    lines = _lines(path, file)
    number = 1  # of the line on which the next row begins
    while (first := next(lines, "")).isspace():
        number += 1
    offset, header, column = number, None, 0
    try:
        dialect = _dialect_of(first, field, usual_delimiter, has_quotes)
        rows = csv.reader(itertools.chain([first], lines), strict=True, **dialect)
        for row in rows:
            place, number = f"{path}:{number}", offset + rows.line_num
            if not any(cell.strip() for cell in row):
                continue
            if header is None:
                header, names = row, _column_names(row, field)
                check_field(names, field, place)
                column = names.index(field)
            elif len(row) != len(header):
                raise BadInput(
                    f"{place}: the row has {len(row)} fields, but the header has {len(header)}; "
                    f"a field with {dialect['delimiter']!r} or a line end in it must be in quotes"
                )
            elif not _repeats_header(row, header):
                yield document_of(row[column], field, place)
    except csv.Error as error:
        raise BadInput(
            f"{path}:{number}: bad CSV ({error}); if its fields are never quoted, give --no-quotes"
        ) from None
