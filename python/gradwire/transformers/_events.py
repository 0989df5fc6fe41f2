"""Calls a Trainer's callbacks, and settles which worker writes the logs and files of each event."""

import copy
import functools
import itertools
import numbers
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import transformers
from torch import Tensor
from transformers.integrations.integration_utils import rewrite_logs
from transformers.trainer_callback import CallbackHandler, TrainerCallback, TrainerControl

from gradwire._connection import Error
from gradwire.torch._body import Body
from gradwire.transformers._replacing import replaced

# Each with the flag of TrainerControl that it clears.
_WRITING_EVENTS = {
    "on_log": "should_log",
    "on_evaluate": "should_evaluate",
    "on_save": "should_save",
}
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
        self.trainable: list[Tensor] = []
        """The parameters that were, before any callback could freeze some for a while."""
        self._has_reported = False
        self._depth = 0  # of the callbacks that are running

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as replacements:
            replacements.enter_context(replaced(self._handler, "call_event", self._take))
            for event in _WRITING_EVENTS:
                keeping = functools.partial(self._keep_flag, event, getattr(self._handler, event))
                replacements.enter_context(replaced(self._handler, event, keeping))
            yield

    def _keep_flag(
        self, event: str, call: Any, args: Any, state: Any, control: Any, *more: Any, **named: Any
    ) -> Any:
        """A callback may log or evaluate on one worker only, which must still do what is due."""
        flag = _WRITING_EVENTS[event]
        stays_due = self._depth > 0 and getattr(control, flag)
        control = call(args, state, control, *more, **named)
        setattr(control, flag, stays_due or getattr(control, flag))
        return control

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

    def _take(
        self, event: str, args: Any, state: Any, control: TrainerControl, **kwargs: Any
    ) -> Any:
        if event == "on_train_begin":
            self.trainable = [p for p in self._handler.model.parameters() if p.requires_grad]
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
            with replaced(self, "_depth", self._depth + 1):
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
