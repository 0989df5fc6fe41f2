"""The elastic job of a Trainer: its settings, and what tells it from an edited one."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader
from transformers.trainer_callback import ExportableState

from gradwire._connection import Error
from gradwire._worker import Step
from gradwire.torch import Elastic, Loader
from gradwire.torch._body import Body
from gradwire.torch._description import Seeding
from gradwire.torch._evaluation import Spread
from gradwire.transformers import _files

# The arguments that bear on the result, and that neither the optimizer nor the probe need show.
_COMPARED = (
    *("max_grad_norm", "bf16", "fp16", "label_smoothing_factor", "neftune_noise_alpha"),
    *("load_best_model_at_end", "metric_for_best_model", "greater_is_better"),
)
_COMPARED_WITH_A_METRIC = ("eval_strategy", "eval_steps", "eval_delay")


def _configuration(trainer: Any, own: object) -> dict[str, object]:
    args = trainer.args
    names = _COMPARED + (_COMPARED_WITH_A_METRIC if args.metric_for_best_model else ())
    values = {name: getattr(args, name) for name in names}
    config: dict[str, object] = {k: getattr(v, "value", v) for k, v in values.items()}
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, ExportableState):
            settings = callback.state().get("args", {}).items()
            config[type(callback).__name__] = {
                k: v for k, v in settings if isinstance(v, int | float)
            }
    return config if own is None else config | {"own": own}


def _settings(trainer: Any, steps_per_epoch: int) -> dict[str, object]:
    """The job saves whenever the Trainer does, so that a restart loses no more than it would."""
    every = {"steps": trainer.state.save_steps, "epoch": steps_per_epoch}
    steps = int(every.get(trainer.args.save_strategy.value, 0))
    return {"checkpoint.every": steps} if steps > 0 else {}


class Job(Elastic):
    """The loop and `loss_of` are ours, so there is no source to read."""

    def __init__(
        self,
        trainer: Any,
        batches: DataLoader[Any],
        state: dict[str, Any],
        seeding: Seeding,
        options: Mapping[str, Any],
        loaded: Callable[[], None],
    ) -> None:
        args, slots = trainer.args, trainer.args.gradient_accumulation_steps
        settings = _settings(trainer, -(-len(batches) // slots)) | dict(
            options.get("settings") or {}
        )
        config = _configuration(trainer, options.get("config"))
        super().__init__(
            _files.job_name(args),
            trainer.model,
            trainer.optimizer.optimizer,  # within accelerate's wrapper
            steps=trainer.state.max_steps,
            slots=slots,
            state=state,
            seed=args.seed,
            **{**options, "settings": settings, "config": config},
        )
        companions = [trainer.processing_class] if trainer.processing_class is not None else []
        self._options = dataclasses.replace(
            self._options,
            seeding=seeding,
            companions=companions,
            loss_functions=[trainer.compute_loss_func or trainer.compute_loss],
        )
        self.batches: Loader = self._loaders.add(batches)
        self._on_load = loaded
        is_restarted = options.get("on_change") == "restart"
        self._first_save = (
            math.inf if is_restarted else int(str(settings.get("checkpoint.every", 0)))
        )

    def check_is_not_forgotten(self, resumed_step: int) -> None:
        """At step 1. Only the job's first checkpoint may rightly have been lost on its way."""
        if resumed_step > self._first_save:
            raise Error(
                f"resume_from_checkpoint is at step {resumed_step}, but this coordinator has no"
                f" checkpoint of job {self._name}, and only its own can be resumed. Use the"
                " coordinator's earlier state, or leave resume_from_checkpoint out to train anew"
            )

    def _loop_frame(self) -> FrameType | None:
        return None

    def _loaded(self) -> None:
        self._on_load()

    @property
    def body(self) -> Body | None:
        return self._body

    @property
    def present_step(self) -> Step | None:
        """The one whose slots are being computed. A probe has none."""
        return self._loaders.step

    @property
    def is_stopped(self) -> bool:
        return bool(self._program and self._program.state.is_stopped)

    def end_update(self) -> None:
        """What the body writes to the weights from now on, no local step has written."""
        if self._rounds:
            self._rounds.writes.note_look()

    def spread(self, batches: DataLoader[Any]) -> Spread:
        return self._spread(batches)
