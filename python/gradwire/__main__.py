"""`gradwire` and `python -m gradwire`: this process becomes the program."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from gradwire import _paths, _system

_CANNOT_RUN = 127  # as from a shell or the loader; the program's own codes are 0 to 3


def _first_environment() -> dict[bytes, bytes]:
    """As this process was given it. Python adds an LC_CTYPE where the locale is C."""
    entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    pairs = (entry.partition(b"=") for entry in entries)
    return {name: value for name, _, value in pairs if name}


def main() -> NoReturn:
    # Undoes what Python does at its start: a signal that is ignored stays so across an exec.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        program = _paths.program()
        if missing := _system.what_is_missing(program):
            raise OSError(missing)
        # The program comes back to this Python for tokenizers and the hub.
        environment = _first_environment() | {b"GRADWIRE_PYTHON": os.fsencode(sys.executable)}
        os.execve(program, [str(program), *sys.argv[1:]], environment)
    except OSError as error:
        print(f"gradwire: {error}", file=sys.stderr)
        sys.exit(_CANNOT_RUN)


if __name__ == "__main__":
    main()
