"""The text of a prompt's continuation, piece by piece as its tokens come."""

from pathlib import Path

from gradwire._documents import BadInput
from gradwire._encoder import load_tokenizer


class ContinuedText:
    """What a token stands for may depend on its neighbours: on a space before it, or on the other
    bytes of its character. So new tokens are decoded behind those of the piece before."""

    def __init__(self, directory: Path, prompt: str) -> None:
        self._tokenizer = load_tokenizer(directory / "tokenizer.json")
        try:
            self.ids: list[int] = self._tokenizer.encode(prompt).ids
        except Exception as error:  # the library has no class of its own
            raise BadInput(f"the tokenizer cannot encode this: {error}") from None
        self._shown = self.ids
        self._waiting: list[int] = []

    def extend(self, ids: list[int], is_end: bool) -> str:
        """The text that is now certain. Half a character waits, and so does half a CRLF."""
        self._waiting += ids
        before, after = self._decode(self._shown), self._decode(self._shown + self._waiting)
        if len(after) <= len(before) or (after.endswith(("\ufffd", "\r")) and not is_end):
            return ""
        self._shown, self._waiting = self._waiting, []
        return after[len(before) :]

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))
