"""A slot's loss, from the Trainer's own `training_step`."""

from typing import Any

import torch
from torch import Tensor

from gradwire._worker import Step
from gradwire.transformers._job import Job
from gradwire.transformers._replacing import replaced
from gradwire.transformers._tallies import Tallies


def _ends_with_backward(trainer: Any) -> bool:
    """Another `training_step` may look at the gradients, or need its backward pass in a context."""
    authors = {
        kind.__module__.partition(".")[0]
        for kind in type(trainer).__mro__
        if "training_step" in vars(kind)
    }
    is_offloaded = getattr(trainer.args, "activation_offloading", False)
    is_patched = "training_step" in vars(trainer)
    return authors <= {"transformers", "trl"} and not (is_offloaded or is_patched)


class Slots:
    """Trainer adds up its batches' losses, and the job takes their mean, so each is scaled up."""

    def __init__(self, trainer: Any, model: Any, job: Job, tallies: Tallies) -> None:
        self._trainer, self._model, self._job, self._tallies = trainer, model, job, tallies
        self._defers_backward = _ends_with_backward(trainer)
        self._counts_items = self._count([job.batches(1, 0)])[1] is not None
        self._loaded: tuple[Step | None, list[Any], Any] = None, [], None
        self._logs: dict[tuple[int, int], list[dict[str, Any]]] = {}  # by step and slot

    def take_logs(self, step: int) -> list[dict[str, Any]]:
        """What `training_step` has logged for this worker's first batch. The leader's is slot 0."""
        logs, self._logs = self._logs, {k: v for k, v in self._logs.items() if k[0] > step}
        return logs.get(min((key for key in logs if key[0] == step), default=(0, 0)), [])

    def _count(self, batches: list[Any]) -> Any:
        trainer = self._trainer
        return trainer.get_batch_samples(iter(batches), len(batches), trainer.args.device)

    def _inputs(self, step: int, slot: int) -> tuple[Any, Any]:
        """A loss that is divided by the step's tokens needs the labels of all its batches."""
        if not self._counts_items:
            return self._job.batches(step, slot), None
        present = self._job.present_step
        if present is None or present is not self._loaded[0]:
            batches, items = self._count(self._job.batches.whole_step(step))
            self._loaded = present, batches, items
        return self._loaded[1][slot], self._loaded[2]

    def loss_of(self, step: int, slot: int) -> tuple[Tensor, int]:
        trainer, accelerator = self._trainer, self._trainer.accelerator
        batches = trainer.current_gradient_accumulation_steps = self._job.batches.batches_in(step)
        if slot >= batches:
            return torch.zeros(()), 0
        batch, items = self._inputs(step, slot)
        deferred: list[Tensor] = []
        logs: list[dict[str, Any]] = []
        backward = accelerator.backward

        def scaled_backward(loss: Tensor, **options: Any) -> None:
            if (
                self._defers_backward
            ):  # to the job, which sends each gradient as soon as it is ready
                deferred.append(loss / accelerator.gradient_accumulation_steps)
            else:
                backward(loss * batches, **options)

        with (
            self._tallies.measuring(trainer, batch),
            replaced(accelerator, "backward", scaled_backward),
            replaced(trainer, "log", lambda entry, *_, **__: logs.append(dict(entry))),
        ):
            loss = trainer.training_step(self._model, batch, items)
        self._tallies.note_loss(slot, loss.detach())
        if self._job.present_step:
            self._logs[step, slot] = logs
        # It has the value that the Trainer logs, and the gradient of what it has passed backward.
        zeros = (each - each.detach() for each in deferred)
        loss = sum(zeros, loss.detach().requires_grad_(not deferred)) * batches
        return accelerator.scaler.scale(loss) if accelerator.scaler else loss, 1
