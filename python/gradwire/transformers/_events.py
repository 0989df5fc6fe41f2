"""Calls a Trainer's callbacks, and settles which worker writes the logs and files of each event."""

import copy
import itertools
import numbers
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import transformers
from transformers.integrations.integration_utils import rewrite_logs
from transformers.trainer_callback import CallbackHandler, TrainerCallback, TrainerControl

from gradwire._connection import Error
from gradwire.torch._body import Body

_WRITING_EVENTS = {"on_log", "on_evaluate", "on_save"}
_NOT_REPORTERS = {
    TrainerCallback,
    transformers.trainer_callback.ExportableState,
    transformers.DefaultFlowCallback,
    transformers.EarlyStoppingCallback,
}


def is_reporter(callback: TrainerCallback) -> bool:
    """The progress bar, or an integration such as TensorBoard's, or a subclass of one."""
    kinds = set(type(callback).__mro__) - _NOT_REPORTERS
    return any(kind.__module__.startswith("transformers.") for kind in kinds)


def _call_path() -> str:
    """Tells the loop's own events from those that a callback causes, perhaps on one worker only."""
    names = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    return str(list(itertools.takewhile("_run_epoch".__ne__, names)))


class Events:
    """Every worker calls the program's own callbacks, since those may change the training.

    Only the writer calls the reporters. They get `on_train_begin` when their worker first writes,
    so that a worker which never does starts no run of its own.
    """

    def __init__(self, handler: CallbackHandler) -> None:
        self._handler = handler
        self.is_writer = True
        self.body: Body | None = None
        self.is_under_way = False
        """Whether the worker has joined its job."""
        self._has_reported = False

    @contextmanager
    def once(self, purpose: str, values: dict[str, float] | None = None) -> Iterator[bool]:
        """Says whether this worker is to do a task, and waits if another does it.

        The other workers get the `values` that it had.
        """
        body, was_writer = self.body, self.is_writer
        if not body:
            yield self.is_writer
            return
        key = body.new_key(f"{purpose} {_call_path()}")
        self.is_writer = is_mine = body.worker.claim(key)
        if values is not None and not is_mine:
            values.update(body.shared(key) or {})
        try:
            yield is_mine
        finally:
            self.is_writer = was_writer
        if is_mine and not body.share(key, values or {}):
            body.share(key, {})

    def call(
        self, event: str, args: Any, state: Any, control: TrainerControl, **kwargs: Any
    ) -> Any:
        if self.body and event == "on_prediction_step":
            self.body.worker.note_progress()
        if event not in _WRITING_EVENTS:
            return self._call(event, args, state, control, **kwargs)
        logs = kwargs.get("logs") or {}
        values = {k: float(v) for k, v in logs.items() if isinstance(v, numbers.Real)}
        with self.once(event, values):
            if self.body and logs:
                self._record(self.body, values, logs, state.log_history)
            return self._call(event, args, state, control, **kwargs)

    def _record(
        self, body: Body, values: dict[str, float], logs: dict[str, Any], history: list[Any]
    ) -> None:
        """The writer's figures count on all workers, also for the best model and early stopping."""
        for entry in (logs, *history[-1:]):
            entry.update({k: v for k, v in values.items() if k in entry and entry[k] != v})
        for name, value in rewrite_logs(values).items():  # type: ignore[no-untyped-call]
            with suppress(Error):  # a name that the job cannot take still reaches the callbacks
                body.worker.log(name, value)

    def _call(
        self, event: str, args: Any, state: Any, control: TrainerControl, **kwargs: Any
    ) -> TrainerControl:
        def send(event: str, callback: TrainerCallback, as_writer: bool, **kwargs: Any) -> Any:
            state.is_world_process_zero = state.is_local_process_zero = as_writer
            alone = copy.copy(self._handler)
            alone.callbacks = [callback]
            return CallbackHandler.call_event(alone, event, args, state, control, **kwargs)  # type: ignore[no-untyped-call]

        reports = self.is_writer and self.is_under_way
        if reports and not self._has_reported:
            self._has_reported = True
            for callback in filter(is_reporter, self._handler.callbacks):
                send("on_train_begin", callback, True)
        reports |= self._has_reported and event == "on_train_end"
        for callback in list(self._handler.callbacks):
            if not is_reporter(callback):
                control = send(event, callback, self.is_writer, **kwargs)
            elif reports:
                control = send(event, callback, True, **kwargs)
        state.is_world_process_zero = state.is_local_process_zero = self.is_writer
        return control
