"""The life of something that the library has opened: its errors, Ctrl-C, threads, fork and exit."""

import atexit
import ctypes
import functools
import multiprocessing
import multiprocessing.util
import os
import threading
import weakref
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from typing import Literal, TypeVar

from gradwire import _failure, _library

Status = Literal["invalid", "unreachable", "timeout", "exhausted", "failed"]
_STATUSES: dict[int, Status] = {1: "invalid", 2: "unreachable", 3: "timeout", 4: "exhausted"}
_Result = TypeVar("_Result")


class Error(RuntimeError):
    """Whatever goes wrong. With the `status` "invalid", trying again will not help."""

    __module__ = "gradwire"

    def __init__(self, message: str, status: Status = "invalid") -> None:
        super().__init__(message)
        self.status = status


class _Watch:
    """Answers the library's `should_stop`, which is also when Python runs its signal handlers."""

    def __init__(self) -> None:
        self.is_closing = False
        self.interruption: BaseException | None = None

    def answers(self) -> Generator[bool, object, None]:
        """A function would take Ctrl-C before its `try`, and ctypes would then swallow that."""
        try:
            yield False
            while True:
                yield self.is_closing
        except GeneratorExit:
            return
        except BaseException as interruption:
            self.interruption = interruption
        while True:
            yield True


class Connection:
    """Any thread may use it, and close it. One call runs at a time.

    If the program has failed by then, `abort` is called with the reason instead of `release`.
    """

    def __init__(
        self,
        release: Callable[[ctypes.c_void_p], object],
        abort: Callable[[ctypes.c_void_p, bytes], object] | None = None,
    ) -> None:
        self.pointer = ctypes.c_void_p()
        self.memory: dict[object, object] = {}  # that the library may touch until it is closed
        self.library = _library.load()
        self._fault = _library.Fault()
        self._release = release
        self._abort = abort
        self._witness = _failure.Witness()
        self._failure: str | None = None
        self._refusal = "the job has been closed in this process"
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._depth = 0  # of the uses under way
        self._watch = _Watch()
        answers = self._watch.answers()
        next(answers)
        self.should_stop = _library.ShouldStop(answers.send)
        if _has_inherited_grpc:
            raise Error(
                "this process was forked while its parent had a job open, and gRPC does not survive"
                " that: start it with multiprocessing's `spawn` instead"
            )
        _open.add(self)
        _close_when_a_child_ends(self._process)

    @property
    def is_open(self) -> bool:
        return self._process == os.getpid() and not self._watch.is_closing

    def _check(self) -> None:
        if self._process != os.getpid():
            raise Error("the job was opened by this process's parent: a forked child cannot use it")
        if self._watch.is_closing:
            raise Error(self._refusal)

    def turn(self) -> AbstractContextManager[object]:
        """Keeps other threads out for a block of several calls."""
        self._check()  # a child may have inherited the lock as taken
        return self._lock

    def use(self, work: Callable[..., _Result], *arguments: object) -> _Result:
        """Keeps it open for `work`. Ctrl-C could get around a context manager written in Python."""
        with self.turn():
            self._depth += 1
            try:
                self._check()
                return work(*arguments)
            finally:
                self._depth -= 1
                if self._watch.is_closing:
                    self._close(None)

    def call(self, function: str, *arguments: object) -> None:
        """Of a function that may fail. An interrupted wait closes the connection."""
        self.use(self._call, function, arguments)

    def _call(self, function: str, arguments: tuple[object, ...]) -> None:
        status = getattr(self.library, function)(*arguments, self._fault)
        interruption, self._watch.interruption = self._watch.interruption, None
        if interruption is not None:
            self._close(_failure.describe(interruption))
            raise interruption
        if self._watch.is_closing:
            self._check()
        if status != 0:
            message = self._fault.message.decode(errors="replace")
            raise Error(message, _STATUSES.get(status, "failed"))

    def close(self) -> None:
        """While an exception is on its way, as in a `finally`, that is the program's failure."""
        self._close(self._witness.raising() or self._witness.exiting())

    def close_if_idle(self, refusal: str) -> None:
        """Unless a call is under way. Whoever uses it afterwards gets `refusal` as an error."""
        if self.is_open and self._depth == 0:
            self._refusal = refusal
            self.close()

    def _close(self, failure: str | None) -> None:
        if self._process != os.getpid():
            return
        if not self._watch.is_closing:
            self._failure = failure
        self._watch.is_closing = True
        with self._lock:
            if self._depth > 0:  # the call that this has interrupted will finish the job
                return
            pointer = ctypes.c_void_p(self.pointer.value)
            self.pointer.value = None
            if pointer and self._abort and self._failure:
                self._abort(pointer, self._failure.encode(errors="replace"))
            elif pointer:
                self._release(pointer)
            self.memory.clear()

    def __del__(self) -> None:
        """The collector may run while any exception is being handled, so that means nothing."""
        if self.pointer:
            self._close(self._witness.exiting())


_open: "weakref.WeakSet[Connection]" = weakref.WeakSet()
_has_inherited_grpc = False


@atexit.register
def close_all() -> None:
    for connection in list(_open):
        connection.close()


def _close_unless_threads_go_on() -> None:
    if all(each.daemon or each is threading.main_thread() for each in threading.enumerate()):
        close_all()


@functools.cache
def _close_when_a_child_ends(process: int) -> None:
    """Once in each process. A forked child of multiprocessing ends without `atexit`."""
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, _close_unless_threads_go_on, exitpriority=0)


def _note_fork() -> None:
    global _has_inherited_grpc
    _has_inherited_grpc |= any(each.pointer for each in _open)


os.register_at_fork(after_in_child=_note_fork)
