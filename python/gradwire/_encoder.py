"""Turns documents of any length into token ids, in bounded memory.

The `tokenizers` library takes about a hundred bytes for each character that it holds, so a long
document goes through it in pieces. A piece must not look like the start of a text, to which many
tokenizers add a space. So it is encoded behind the end of the piece before it, whose ids are then
dropped, and it ends only where the tokenizer itself ends a token.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import tokenizers
from tokenizers import Tokenizer

from gradwire._documents import BadInput, Document
from gradwire._end_token import end_token_id

_PIECE_CHARACTERS = 1 << 15  # a text that is longer is cut
_CONTEXT_CHARACTERS = 256  # on each side of a cut
_BATCH_CHARACTERS = 1 << 19
_BATCH_PIECES = 4096
_WORD_END = re.compile(r"(?<=\S)\s")


@dataclass
class _Piece:
    place: str
    text: str
    context_ids: int  # how many of its first ids belong to the piece before
    is_first: bool
    is_last: bool


class Encoder:
    def __init__(self, source: Path) -> None:
        """`source` is a tokenizer.json, or a directory that has one."""
        self._file = source / "tokenizer.json" if source.is_dir() else source
        self._tokenizer = load_tokenizer(self._file)
        self._opening, self._closing = self._template()
        self._end: int | None = None
        ids = [*self._tokenizer.get_vocab().values(), *self._opening, *self._closing]
        self.vocabulary: int = max(ids, default=0) + 1  # ids may have gaps

    def end_documents(self, token: str | None) -> str:
        """Has each document end with that token, or else with the tokenizer's own. Returns it."""
        self._end = end_token_id(self._tokenizer, self._file, token, self._closing)
        return str(self._tokenizer.id_to_token(self._end))

    def encode(self, documents: Iterable[Document]) -> Iterator[list[int]]:
        """The ids of all the documents, a batch at a time."""
        batch: list[_Piece] = []
        characters = 0
        for document in documents:
            for piece in self._pieces(document):
                batch.append(piece)
                characters += len(piece.text)
                if characters >= _BATCH_CHARACTERS or len(batch) == _BATCH_PIECES:
                    yield self._encode_batch(batch)
                    batch, characters = [], 0
        yield self._encode_batch(batch)

    def _template(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before and after every text, as Llama's <s>."""
        mark = 2**32 - 1
        encoding = self._tokenizer.encode("", add_special_tokens=False)
        encoding.pad(1, pad_id=mark)
        ids = self._tokenizer.post_process(encoding).ids
        return ids[: ids.index(mark)], ids[ids.index(mark) + 1 :]

    def _pieces(self, document: Document) -> Iterator[_Piece]:
        text, context_ids, is_first = "", 0, True
        for block in document.blocks:
            if len(text) > _PIECE_CHARACTERS:
                end, context, next_context_ids = self._cut(text, document.place)
                yield _Piece(document.place, text[:end], context_ids, is_first, is_last=False)
                text, context_ids, is_first = context + text[end:], next_context_ids, False
            text += block
        if text:
            yield _Piece(document.place, text, context_ids, is_first, is_last=True)

    def _cut(self, text: str, place: str) -> tuple[int, str, int]:
        """Where a piece can end, the context for the next one, and the number of its ids."""
        reach = _CONTEXT_CHARACTERS
        last = len(text) - reach
        word_ends = [found.start() for found in _WORD_END.finditer(text, last - 16 * reach, last)]
        for end in [*reversed(word_ends[-16:]), *range(last, last - reach, -1)]:
            # From a word's end, if there is one: half a word may be unknown to the tokenizer.
            word_end = _WORD_END.search(text, end - 2 * reach, end - reach)
            start = word_end.start() if word_end else end - reach
            try:
                before = self._ids(text[start:end], place)
                word_end = _WORD_END.search(text, end + reach // 2, end + reach)
                whole = self._ids(
                    text[start : word_end.start() if word_end else end + reach], place
                )
            except BadInput:
                continue  # if the fault is the text's own, its piece will tell
            if whole[: len(before)] == before:
                return end, text[start:end], len(before)
        return last, "", 0

    def _ids(self, text: str, place: str) -> list[int]:
        try:
            ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        except Exception as error:  # the library has no class of its own
            raise BadInput(f"{place}: the tokenizer cannot encode this: {error}") from None
        return ids

    def _encode_batch(self, batch: list[_Piece]) -> list[int]:
        texts = [piece.text for piece in batch]
        try:
            encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        except Exception:
            for piece in batch:  # to name the one at fault
                self._ids(piece.text, piece.place)
            raise
        ids: list[int] = []
        for piece, encoding in zip(batch, encodings, strict=True):
            ids += self._opening if piece.is_first else []
            ids += encoding.ids[piece.context_ids :]
            if piece.is_last:
                ids += self._closing
                if self._end is not None and (self._closing or encoding.ids)[-1:] != [self._end]:
                    ids.append(self._end)
        return ids


def load_tokenizer(file: Path) -> Tokenizer:
    if not tokenizers.__version__.startswith("0."):
        raise BadInput(
            f"tokenizers {tokenizers.__version__} has another interface: pip install 'tokenizers<1'"
        )
    if not file.exists():
        raise BadInput(
            f"--tokenizer: there is no {file}. To make one, for any model that transformers knows: "
            "AutoTokenizer.from_pretrained(MODEL).save_pretrained(DIR)"
        )
    try:
        tokenizer: Tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # the library has no class of its own
        raise BadInput(f"--tokenizer: {file} does not load as a tokenizer.json: {error}") from None
    # A file may ask for both, which would cut documents short and fill them up.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
