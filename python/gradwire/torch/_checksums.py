"""The checksums of a model's tensors, which are taken twice in each step."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from gradwire.torch import _sketch

# On a GPU, tensors of one shape are stacked up to this size, since a copy takes less time there
# than launching a sum for each.
_STACK_BYTES = {"cuda": 64 * 2**20}


def _stacks(views: Mapping[str, Tensor], limit_bytes: int) -> Iterator[dict[str, Tensor]]:
    """Their order does not depend on the limit, so that all kinds of device agree."""
    alike: dict[object, list[str]] = {}
    for name, view in views.items():
        alike.setdefault((view.shape, view.dtype), []).append(name)
    for names in alike.values():
        count = max(limit_bytes // max(views[names[0]].nbytes, 1), 1)
        for start in range(0, len(names), count):
            yield {name: views[name] for name in names[start : start + count]}


def _sums(stack: Mapping[str, Tensor]) -> Tensor:
    """The column sums of one view after another."""
    views = list(stack.values())
    if len(views) == 1:
        return _sketch.column_sums(views[0])
    return _sketch.column_sums(torch.stack(views).transpose(0, 1))


class Checksums:
    """Of the values, since a write through `.data` leaves a tensor's version as it is."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._addresses: list[int] = []
        self._stacks: list[list[dict[str, Tensor]]] = []  # for each device
        self.last: list[Tensor] = []

    def _arrange(self) -> None:
        views: dict[torch.device, dict[str, Tensor]] = {}
        for name, tensor in self._tensors.items():
            views.setdefault(tensor.device, {})[name] = _sketch.as_rows(tensor)
        self._stacks = [
            list(_stacks(each, _STACK_BYTES.get(device.type, 0))) for device, each in views.items()
        ]

    def take(self) -> list[Tensor]:
        """Does not wait for a GPU."""
        addresses = list(map(Tensor.data_ptr, self._tensors.values()))
        if addresses != self._addresses:
            self._addresses = addresses
            self._arrange()
        self.last = [torch.cat(list(map(_sums, stacks))) for stacks in self._stacks]
        return self.last

    def first_change(self, before: list[Tensor]) -> str | None:
        for new, old, stacks in zip(self.take(), before, self._stacks, strict=True):
            if not torch.equal(old, new):
                views = {name: view for stack in stacks for name, view in stack.items()}
                sizes = [math.prod(view.shape[1:]) for view in views.values()]
                parts = zip(views, (old != new).cpu().split_with_sizes(sizes), strict=True)
                changed = {name for name, part in parts if part.any()}
                return next(name for name in self._tensors if name in changed)
        return None
