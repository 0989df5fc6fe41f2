"""Answers the program's requests for what only Python's libraries can do.

cli/model/python.c starts this. A request is a line of JSON on stdin, with a method's name and its
arguments. The answer is a line on stdout, with a "result", or an "error" and whether the fault is
the input's.
"""

import contextlib
import json
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradwire._documents import BadInput, ReadOptions

if TYPE_CHECKING:
    from gradwire._continued_text import ContinuedText


class _Methods:
    """Each imports what it needs, since the extras may not be installed."""

    _text: "ContinuedText"

    def download(self, name: str, with_weights: bool) -> str:
        from gradwire._hub import download

        return download(name, with_weights)

    def encode_prompt(self, directory: str, prompt: str) -> list[int]:
        from gradwire._continued_text import ContinuedText

        self._text = ContinuedText(Path(directory), prompt)
        return self._text.ids

    def continue_prompt(self, ids: list[int], is_end: bool) -> str:
        return self._text.extend(ids, is_end)

    def tokenize(self, directory: str, files: list[str], output: str) -> int:
        """As `python -m gradwire.tokenize` does, but a tokenizer need not have an end token."""
        from gradwire._encoder import Encoder
        from gradwire._readers import read
        from gradwire.tokenize import _save

        encoder = Encoder(Path(directory))
        with contextlib.suppress(BadInput):
            encoder.end_documents(None)
        options = ReadOptions("text", field=None, has_quotes=True)
        documents = (document for file in files for document in read(Path(file), options))
        return _save(Path(output), encoder.encode(documents), "<u4")


def _answer(methods: _Methods, name: str, *arguments: Any) -> dict[str, Any]:
    try:
        return {"result": getattr(methods, name)(*arguments)}
    except ModuleNotFoundError as error:
        advice = "install the package with its extra: pip install 'gradwire[tokenize]'"
        return {"error": f"{error} in {sys.executable}; {advice}", "is_input": True}
    except (BadInput, OSError) as error:
        words = str(error).removeprefix("--tokenizer: ").encode(errors="replace").decode()
        return {"error": words, "is_input": isinstance(error, BadInput)}


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends the program too, with no traceback
    methods, answers = _Methods(), sys.stdout
    with contextlib.redirect_stdout(sys.stderr):  # a library may print
        for line in sys.stdin.buffer:
            print(json.dumps(_answer(methods, *json.loads(line))), file=answers, flush=True)
