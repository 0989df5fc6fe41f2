"""A Trainer's loop over its steps, with the events in the order that the stock loop has."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch.utils.data import DataLoader

from gradwire._connection import Error
from gradwire._worker import Metric
from gradwire.torch._body import Body
from gradwire.torch._description import Seeding
from gradwire.transformers._attributes import callback_parts, check_callback_parts
from gradwire.transformers._events import Events
from gradwire.transformers._job import Job
from gradwire.transformers._progress import Progress
from gradwire.transformers._slots import Slots
from gradwire.transformers._tallies import Tallies

# These are stepped by an evaluation.
_METRIC_SCHEDULERS = (
    torch.optim.lr_scheduler.ReduceLROnPlateau,
    getattr(transformers.optimization, "GreedyLR", ()),
)

_CHECK_STEPS = 16
_TASKS = "should_evaluate", "should_save"  # in TrainerControl


@contextmanager
def _unfrozen(parameters: list[torch.Tensor]) -> Iterator[None]:
    frozen = [each for each in parameters if not each.requires_grad]
    for each in frozen:
        each.requires_grad_(True)
    try:
        yield
    finally:
        for each in frozen:
            each.requires_grad_(False)


class Run:
    """A step's `on_step_begin` comes at the end of the body before it. So what a callback changes
    there is part of the state that workers save and compare."""

    def __init__(
        self,
        trainer: Any,
        model: Any,
        batches: DataLoader[Any],
        events: Events,
        seeding: Seeding,
        options: dict[str, Any],
    ) -> None:
        """`model` is the trainer's, perhaps compiled."""
        self._trainer, self._model, self._events = trainer, model, events
        trainer.accelerator.gradient_state._set_sync_gradients(True)
        self._begin_step()
        self.progress = Progress(trainer, events.trainable)
        self._tallies = Tallies(trainer.args.gradient_accumulation_steps, trainer.args.device)
        self._parts = callback_parts(trainer)
        state = {"scheduler": trainer.lr_scheduler, "trainer": self.progress, **self._parts}
        state["tallies"] = self._tallies
        state |= {"scaler": trainer.accelerator.scaler} if trainer.accelerator.scaler else {}
        with _unfrozen(events.trainable):
            self.job = Job(trainer, batches, state, seeding, options, self._reopen_if_extended)
        self._slots = Slots(trainer, model, self.job, self._tallies)
        self._tasks: dict[str, bool] = {}  # that are due in this round, and whether each is done

    def train(
        self, ignored_keys: list[str] | None, start_time: float, resumed_step: int
    ) -> str | None:
        """Returns the job's digest. `resumed_step` is that of `resume_from_checkpoint`, or 0."""
        job, events = self.job, self._events
        events.is_under_way, events.is_writer = True, False
        try:
            for step in job.run(self._slots.loss_of):
                if not job.body:  # a slot's own step
                    self._update()
                    self._trainer.state.global_step = step
                    continue
                if step == 1:
                    job.check_is_not_forgotten(resumed_step)
                events.body, events.is_writer = job.body, job.is_leader
                self._apply(step, job.body, ignored_keys, start_time)
                events.body, events.is_writer = None, False
        finally:
            events.body = None
        events.is_writer = job.is_leader
        return job.digest

    def _call(self, event: str) -> None:
        trainer = self._trainer
        call = getattr(trainer.callback_handler, event)
        trainer.control = call(trainer.args, trainer.state, trainer.control)

    def _begin_step(self) -> None:
        """Some optimizers change the weights when they leave evaluation mode, and no slot may."""
        self._call("on_step_begin")
        if not self._model.training or not self._trainer.model.training:
            self._model.train()
        self._trainer.optimizer.train()

    def _begin_next(self, step: int) -> None:
        if self.job.batches.ends_epoch(step):
            self._call("on_epoch_begin")
        self._begin_step()

    def _reopen_if_extended(self) -> None:
        state = self._trainer.state
        has_steps_left = state.global_step < state.max_steps and not self.job.is_stopped
        if self.progress.is_closed and has_steps_left:
            self.progress.set_closed(False)
            self._trainer.control.should_training_stop = False
            self._begin_next(state.global_step)

    def _add_losses(self, body: Body, batches: int) -> None:
        """As in the stock loop, one that is not finite counts as the mean of those before it."""
        trainer, losses = self._trainer, self._tallies.losses(batches)
        if trainer.accelerator.scaler:  # the job knows only the scaled loss
            body.worker.log("loss", sum(losses))
        total = trainer._tr_loss.item()
        steps = 1 + trainer.state.global_step - trainer._globalstep_last_logged
        for loss in losses:
            is_filtered = math.isnan(loss) and trainer.args.logging_nan_inf_filter
            total += total / steps if is_filtered else loss
        trainer._tr_loss.fill_(total)

    def _update(self) -> tuple[Any, float]:
        """Returns the gradient's norm, and the rate that was used."""
        trainer, model = self._trainer, self._model
        norm = trainer._clip_grad_norm(model) if trainer.args.max_grad_norm > 0 else None
        norm = trainer._get_grad_norm(model, grad_norm=norm)
        self._call("on_pre_optimizer_step")
        trainer.optimizer.step()
        self._call("on_optimizer_step")
        rate = trainer._get_learning_rate()
        is_skipped = trainer.accelerator.optimizer_step_was_skipped
        if not is_skipped and not isinstance(trainer.lr_scheduler, _METRIC_SCHEDULERS):
            trainer.lr_scheduler.step()
        model.zero_grad()
        return norm, rate

    def _put_off_tasks(self, is_round_over: bool) -> None:
        """All steps of a round see its last weights, so those are evaluated and saved once."""
        control = self._trainer.control
        for task in _TASKS:
            if getattr(control, task):
                self._tasks.setdefault(task, False)
            setattr(control, task, is_round_over and not self._tasks.get(task, True))
            if getattr(control, task):
                self._tasks[task] = True

    def _apply(self, step: int, body: Body, ignored_keys: list[str] | None, began: float) -> None:
        trainer, loader = self._trainer, self.job.batches
        state, epoch, batches = trainer.state, loader.epoch_of(step), loader.batches_in(step)
        if step == 1 and trainer.args.eval_on_start:
            trainer._evaluate(None, ignored_keys, skip_scheduler=True)
            self._model.train()
            trainer.optimizer.train()
        for entry in self._slots.take_logs(step):
            trainer.log(entry)
        self._add_losses(body, batches)
        self._tallies.collect(trainer, batches)
        for _ in range(batches - 1):
            self._call("on_substep_end")
        norm, rate = self._update()
        self.job.end_update()
        is_round_over = step == body.step.number
        if step == body.step.first_number:
            self._tasks.clear()
        state.global_step, state.epoch = step, loader.epochs_after(step)
        body.worker.set_metric(Metric.EPOCH, state.epoch)
        body.worker.set_metric(Metric.GRADIENT_NORM, math.nan if norm is None else float(norm))

        def end(event: str) -> None:
            self._call(event)
            if body.step.first_number < body.step.number:
                self._put_off_tasks(is_round_over)
            trainer._maybe_log_save_evaluate(
                trainer._tr_loss, norm, self._model, None, epoch, ignored_keys, began, rate
            )

        def is_stopping() -> bool:
            return is_round_over and trainer.control.should_training_stop

        end("on_step_end")
        is_last = is_stopping() or step == state.max_steps
        if is_last or loader.ends_epoch(step):
            end("on_epoch_end")
        elif trainer.control.should_epoch_stop:
            raise Error(
                "a callback has set should_epoch_stop, which cannot work in an elastic job: a"
                " step's samples follow from its number alone"
            )
        if not (is_last := is_last or is_stopping()):
            self._begin_next(step)
            if is_last := is_stopping():
                end("on_epoch_end")
        if step == 1 or is_last or loader.ends_epoch(step) or step % _CHECK_STEPS == 0:
            check_callback_parts(trainer, self._parts)
        if is_last:
            self.progress.set_closed(True)
            if step < state.max_steps:
                self.job.stop()
