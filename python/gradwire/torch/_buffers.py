"""A model's persistent buffers, such as BatchNorm's statistics, through a step of several slots.

Every slot starts from the same values, and the step moves them by the mean of the slots' changes.
So it does not matter which worker ran which slot, or in what order.
"""

import torch
from torch import Tensor, nn

from gradwire._connection import Error


class _Group:
    """The buffers of one type and device, as one flat tensor: a model may have hundreds."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        self._names = names
        paths = [name.rpartition(".") for name in names]
        self._homes = [(model.get_submodule(path)._buffers, key) for path, _, key in paths]
        self._found = [model.get_buffer(name) for name in names]
        self._shapes = [buffer.shape for buffer in self._found]
        first = self._found[0]
        self._before = first.new_empty(sum(shape.numel() for shape in self._shapes))
        self._befores = self._parts(self._before)
        self._wide = torch.int64
        if first.is_floating_point():
            self._wide = torch.float64 if first.dtype == torch.float64 else torch.float32
        self.size = 0 if first.dtype == torch.bool or first.is_complex() else len(self._before)

    def _parts(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split_with_sizes([shape.numel() for shape in self._shapes])
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def _now(self) -> list[Tensor]:
        """A module may have put another tensor in a buffer's place."""
        buffers = []
        for name, (home, key), shape in zip(self._names, self._homes, self._shapes, strict=True):
            buffer = home.get(key)
            if buffer is None or buffer.shape != shape:
                raise Error(
                    f"buffer {name} no longer has the shape {list(shape)}: run the model once"
                    " first, or register it with persistent=False"
                )
            buffers.append(buffer)
        return buffers

    def _origin(self) -> Tensor:
        """An observer's range begins as infinities, from which no change could be measured."""
        return self._before.to(self._wide).nan_to_num(0, 0, 0)

    def remember(self) -> None:
        self._found = self._now()
        torch._foreach_copy_(self._befores, self._found)

    def measure(self, changes: Tensor) -> None:
        now = torch.cat([buffer.flatten() for buffer in self._now()]).to(self._wide)
        has_stayed = (now == self._before) | (now.isnan() & self._before.isnan())
        changes.copy_(torch.where(has_stayed, 0, now - self._origin()))

    def restore(self) -> None:
        """A replacement may be a view of the program's data, so it is never written to."""
        for (home, key), buffer, before in zip(
            self._homes, self._found, self._befores, strict=True
        ):
            if buffer.shape != before.shape:
                buffer.resize_(before.shape)
            home[key] = buffer
        torch._foreach_copy_(self._found, self._befores)

    def move(self, changes: Tensor) -> None:
        amount = changes.to(self._before.device)
        amount = (amount if self._wide.is_floating_point else amount.round()).to(self._wide)
        moved = (self._origin() + amount).to(self._before.dtype)
        moved = torch.where(amount == 0, self._before, moved)
        torch._foreach_copy_(self._found, self._parts(moved))


class Buffers:
    def __init__(self, model: nn.Module) -> None:
        persistent = model.state_dict().keys()
        names: dict[tuple[torch.dtype, torch.device], list[str]] = {}
        for name, buffer in model.named_buffers():
            if name in persistent and buffer.layout == torch.strided:
                names.setdefault((buffer.dtype, buffer.device), []).append(name)
        self._groups = [_Group(model, each) for each in names.values()]
        self.size = sum(group.size for group in self._groups)

    def _shares(self, changes: Tensor) -> list[tuple[_Group, Tensor]]:
        moving = [group for group in self._groups if group.size > 0]
        parts = changes.split_with_sizes([group.size for group in moving])
        return list(zip(moving, parts, strict=True))

    @torch.no_grad()
    def remember(self) -> None:
        for group in self._groups:
            group.remember()

    @torch.no_grad()
    def measure(self, changes: Tensor) -> None:
        """Writes how each has changed since then."""
        for group, share in self._shares(changes):
            group.measure(share)

    @torch.no_grad()
    def restore(self) -> None:
        for group in self._groups:
            group.restore()

    @torch.no_grad()
    def move(self, changes: Tensor) -> None:
        for group, share in self._shares(changes):
            group.move(share)
