"""The loss, the gradient's norm and any counters of each local step, as means over the slots."""

import math

import torch
from torch import Tensor

from gradwire.torch._buffers import Counters
from gradwire.torch._parts import Parts

_WEIGHT, _FINITE_WEIGHT, _LOSS, _NORM, _COUNTERS = range(5)  # the columns


class StepFigures:
    """A table has a row for each step of a round, and each figure times the slot's weight there."""

    def __init__(self, parts: Parts, steps: int, device: torch.device) -> None:
        self._counters = [m for m in parts.modules.values() if isinstance(m, Counters)]
        self._device = device
        self.shape = steps, _COUNTERS + sum(each.numel() for each in self._buffers())

    def _buffers(self) -> list[Tensor]:
        return [buffer for module in self._counters for buffer in module.buffers()]

    def new_table(self) -> Tensor:
        return torch.zeros(self.shape, dtype=torch.float32, device=self._device)

    @torch.no_grad()
    def note(self, row: Tensor, loss: Tensor, weight: int, gradients: list[Tensor]) -> None:
        """A step that is not finite is left out, since the loop's body may well skip it."""
        row[_LOSS] = loss.reshape(())
        if gradients:
            norms = torch._foreach_norm(gradients, 2, torch.float32)
            row[_NORM] = torch.linalg.vector_norm(torch.stack(norms))
        row[_FINITE_WEIGHT] = row[_LOSS : _NORM + 1].isfinite().all()
        row[_LOSS : _NORM + 1].nan_to_num_(0, 0, 0).mul_(row[_FINITE_WEIGHT])
        row[_WEIGHT] = 1
        if buffers := self._buffers():
            row[_COUNTERS:] = torch.cat([each.flatten() for each in buffers])
            torch._foreach_zero_(buffers)
        row.mul_(weight)

    @staticmethod
    def mean_loss(table: Tensor) -> float:
        total, weight = (table[:, column].sum().item() for column in (_LOSS, _FINITE_WEIGHT))
        return total / weight if weight else math.nan

    @torch.no_grad()
    def deliver(self, row: Tensor) -> tuple[float, float]:
        """Sets the counters from a row of the slots' mean table. Returns the loss and the norm."""
        weight, finite_weight, loss, norm = row[:_COUNTERS].tolist()
        buffers = self._buffers()
        parts = row[_COUNTERS:].split_with_sizes([each.numel() for each in buffers])
        for buffer, part in zip(buffers, parts, strict=True):
            buffer.copy_(part.view(buffer.shape) * (1 / weight if weight else 0))
        return (loss / finite_weight, norm / finite_weight) if finite_weight else (math.nan, 0.0)
