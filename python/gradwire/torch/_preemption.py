"""Turns SIGTERM into a handover, also when it is sent to the workers of a DataLoader too.

Those die of a SIGTERM from anyone but their parent, and PyTorch then raises in the main thread. So
their death is ignored, and a step that has not been committed is dropped. The loop's body cannot be
dropped, so they are also moved out of the process group, where they go on serving it.
"""

import ctypes
import multiprocessing
import multiprocessing.util
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from gradwire._worker import Worker
from gradwire.torch._parts import live_objects

_SET_PARENT_DEATH_SIGNAL = 1
_SIGNAL_DELAY_SECONDS = 1.0  # a supervisor that signals one process after another may come late


def _is_a_loaders(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("torch.utils.data")


def _is_on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Preemption:
    """It does nothing if the program has a handler of its own for SIGTERM."""

    def __init__(self, worker: Worker) -> None:
        self.is_signalled = False
        self._worker = worker
        self._is_active = False
        self._main_thread = threading.main_thread().ident
        self._loader_handler: Any = None

    @property
    def drops_step(self) -> bool:
        return self.is_signalled and self._loader_handler is not None

    def _terminated(self, number: int, _: FrameType | None) -> None:
        if self.is_signalled or not self._worker.connection.is_open:  # again, or in a forked child
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self.is_signalled = True
        self.watch_loaders()
        self._worker.drain()

    def _child_ended(self, number: int, frame: FrameType | None) -> None:
        try:
            self._loader_handler(number, frame)
        except RuntimeError:
            deadline = time.monotonic() + _SIGNAL_DELAY_SECONDS
            while not self.is_signalled and time.monotonic() < deadline:
                time.sleep(0.01)
            if not self.is_signalled:
                raise

    def watch_loaders(self) -> None:
        """Call it at every step: PyTorch installs its handler when the first loader starts."""
        if self._is_active and _is_on_main_thread():
            handler = signal.getsignal(signal.SIGCHLD)
            if self._loader_handler is None and _is_a_loaders(handler):
                self._loader_handler = handler
                signal.signal(signal.SIGCHLD, self._child_ended)

    def _leave_group(self) -> None:
        """In a new child. A loader's worker holds its parent's connections open, so it must die
        with it. The kernel goes by the thread that has forked, and only the main one lasts."""
        if self._is_active and _is_a_loaders(
            getattr(multiprocessing.current_process(), "_target", 0)
        ):
            os.setpgid(0, 0)
            if threading.get_ident() == self._main_thread:
                ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))

    def _shield_loaders(self) -> None:
        multiprocessing.util.register_after_fork(self, Preemption._leave_group)
        has_children = multiprocessing.active_children()
        for loader in live_objects(_MultiProcessingDataLoaderIter) if has_children else ():
            for process in getattr(loader, "_workers", ()):
                with suppress(OSError):  # it has ended, or was not started by a fork
                    os.setpgid(process.pid, 0)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._is_active = (
            _is_on_main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        )
        if self._is_active:
            signal.signal(signal.SIGTERM, self._terminated)
            self._shield_loaders()
            self.watch_loaders()
        try:
            yield
        finally:
            self._is_active = False
            if _is_on_main_thread() and signal.getsignal(signal.SIGTERM) == self._terminated:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            is_ours = _is_on_main_thread() and signal.getsignal(signal.SIGCHLD) == self._child_ended
            if is_ours and not self.is_signalled:  # more of them may die on the way out
                signal.signal(signal.SIGCHLD, self._loader_handler)
