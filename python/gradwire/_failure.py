"""Whether a program has failed, as far as can be seen at the moment when it leaves a job."""

import sys
import threading
from types import FrameType


def describe(error: BaseException | None) -> str | None:
    """In one line. None for the exceptions that stand for an orderly end."""
    if error is None or isinstance(error, GeneratorExit | StopIteration):
        return None
    if isinstance(error, SystemExit):
        if error.code in (None, 0):
            return None
        error = error.__context__ or error
    words = " ".join(str(error).split())[:200]
    return f"{type(error).__name__}: {words}" if words else type(error).__name__


class Witness:
    """Made when a job is opened, and asked when it is closed."""

    def __init__(self) -> None:
        self._earlier = sys.exc_info()[1]  # a whole job may run inside an `except` block
        self._bootstrap = _bootstrap_frame()

    def raising(self) -> str | None:
        """The exception for which this thread is in a `finally`, an `except` or an `__exit__`."""
        error = sys.exc_info()[1]
        return None if error is self._earlier else describe(error)

    def exiting(self) -> str | None:
        """Why the process is about to end, if that is a failure."""
        if not hasattr(sys, "ps1") and hasattr(sys, "last_value"):  # a prompt outlives its errors
            return describe(sys.last_value)
        code = self._bootstrap.f_locals.get("exitcode") if self._bootstrap else None
        return f"its process exits with {code}" if code else None


def _bootstrap_frame() -> FrameType | None:
    """Of a child of multiprocessing, which catches its exception. From Python 3.13 on, this
    frame's exit code is all that is left of that when the exit handlers run."""
    if sys.version_info < (3, 13):  # and 3.11 can crash while it walks another thread's frames
        return None
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and not (
        frame.f_code.co_name == "_bootstrap"
        and frame.f_globals.get("__name__") == "multiprocessing.process"
    ):
        frame = frame.f_back
    return frame
