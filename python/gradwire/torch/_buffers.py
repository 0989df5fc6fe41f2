"""A model's persistent buffers, such as BatchNorm's statistics, through a step of several slots.

Every slot starts from the same values, and the step moves them by the mean of the slots' changes.
So it does not matter which worker ran which slot, or in what order.
"""

import torch
from torch import Tensor, nn


class Buffers:
    def __init__(self, model: nn.Module) -> None:
        persistent = model.state_dict().keys()
        self._model = model  # which may replace a buffer, so each is looked up by its name
        self._names = [name for name, _ in model.named_buffers() if name in persistent]
        self._before: list[Tensor] = []
        self._sizes = [buffer.numel() if _can_move(buffer) else 0 for buffer in self._now()]
        self.size = sum(self._sizes)

    def _now(self) -> list[Tensor]:
        return [self._model.get_buffer(name) for name in self._names]

    @torch.no_grad()
    def remember(self) -> None:
        self._before = [buffer.clone() for buffer in self._now()]

    @torch.no_grad()
    def measure(self, changes: Tensor) -> None:
        """Writes how each has changed since then. An infinity that has stayed has not."""
        places = changes.split_with_sizes(self._sizes)
        for buffer, before, place in zip(self._now(), self._before, places, strict=True):
            if place.numel() > 0:
                change = buffer.to(_wide_type(buffer)) - before
                place.copy_(torch.where(buffer == before, 0, change).flatten())

    @torch.no_grad()
    def restore(self) -> None:
        for buffer, before in zip(self._now(), self._before, strict=True):
            buffer.copy_(before)

    @torch.no_grad()
    def move(self, changes: Tensor) -> None:
        for buffer, change in zip(self._now(), changes.split_with_sizes(self._sizes), strict=True):
            if change.numel() > 0:
                amount = change.view(buffer.shape).to(buffer.device)
                amount = amount if buffer.is_floating_point() else amount.round()
                buffer.copy_(buffer + amount.to(_wide_type(buffer)))


def _wide_type(buffer: Tensor) -> torch.dtype:
    if buffer.is_floating_point():
        return torch.promote_types(buffer.dtype, torch.float32)
    return torch.int64


def _can_move(buffer: Tensor) -> bool:
    return buffer.dtype != torch.bool and not buffer.is_complex()
