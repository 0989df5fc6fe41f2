"""The modules' persistent buffers, through a step of several slots.

Every slot starts from the same values. The step then moves a normalisation's statistics by the mean
of the slots' changes, and gives any other buffer the value that slot 0 left. So it does not matter
which worker ran which slot, or in what order.
"""

import torch
from torch import Tensor, nn

from gradwire._connection import Error
from gradwire.torch import _sketch
from gradwire.torch._parts import Parts

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def is_statistic(name: str) -> bool:
    return name.rpartition(".")[2] in _STATISTICS


class Counters(nn.Module):
    """Its buffers move in a step that is not finite too, so it must keep them finite itself."""


class _Group:
    """The buffers of one type and device, as one flat tensor: a model may have hundreds."""

    size: int
    """How many fp32 values travel for them."""

    def __init__(self, parts: Parts, buffers: dict[str, Tensor]) -> None:
        self._names, self._found = list(buffers), list(buffers.values())
        self._homes = [parts.place_of(name) for name in buffers]
        self._shapes = [buffer.shape for buffer in self._found]
        self._before = self._found[0].new_empty(sum(shape.numel() for shape in self._shapes))
        self._befores = self._parts(self._before)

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

    def _flat(self) -> Tensor:
        return torch.cat([buffer.flatten() for buffer in self._now()]).to(self._before.dtype)

    def remember(self) -> None:
        self._found = self._now()
        torch._foreach_copy_(self._befores, self._found)

    def checksum(self) -> Tensor:
        return _sketch.column_sums(_sketch.as_rows(self._before))

    def restore(self) -> None:
        """A replacement may be a view of the program's data, so it is never written to."""
        for (home, key), buffer, before in zip(
            self._homes, self._found, self._befores, strict=True
        ):
            if buffer.shape != before.shape:
                buffer.resize_(before.shape)
            home[key] = buffer
        torch._foreach_copy_(self._found, self._befores)

    def measure(self, slot: int, out: Tensor) -> None:
        raise NotImplementedError

    def move(self, means: Tensor) -> None:
        raise NotImplementedError


class _Averaged(_Group):
    def __init__(self, parts: Parts, buffers: dict[str, Tensor]) -> None:
        super().__init__(parts, buffers)
        self.size = len(self._before)
        self._wide = torch.int64
        if self._before.is_floating_point():
            self._wide = torch.float64 if self._before.dtype == torch.float64 else torch.float32

    def _origin(self) -> Tensor:
        """No change could be measured from an infinity or a NaN."""
        return self._before.to(self._wide).nan_to_num(0, 0, 0)

    def measure(self, slot: int, out: Tensor) -> None:
        now = self._flat().to(self._wide)
        has_stayed = (now == self._before) | (now.isnan() & self._before.isnan())
        out.copy_(torch.where(has_stayed, 0, now - self._origin()))

    def move(self, means: Tensor) -> None:
        amount = means.to(self._before.device)
        amount = (amount if self._wide.is_floating_point else amount.round()).to(self._wide)
        moved = (self._origin() + amount).to(self._before.dtype)
        moved = torch.where(amount == 0, self._before, moved)
        torch._foreach_copy_(self._found, self._parts(moved))


class _FromFirstSlot(_Group):
    """The servers only take weighted means. So slot 0 sends a 1 and its bits as 16-bit integers,
    and the others send zeros. Dividing by the mean of that 1 gives the integers back exactly."""

    def __init__(self, parts: Parts, buffers: dict[str, Tensor]) -> None:
        super().__init__(parts, buffers)
        self.size = 1 + -(-self._before.nbytes // 2)

    def measure(self, slot: int, out: Tensor) -> None:
        now = self._flat().view(torch.uint8)
        out.zero_()
        if slot == 0:
            out[0] = 1
            out[1:].copy_(torch.nn.functional.pad(now, (0, len(now) % 2)).view(torch.int16))

    def move(self, means: Tensor) -> None:
        if means[0] > 0:  # or else slot 0 had the weight 0
            pieces = (means[1:] / means[0]).round().to(self._before.device, torch.int16)
            moved = pieces.view(torch.uint8)[: self._before.nbytes].view(self._before.dtype)
            torch._foreach_copy_(self._found, self._parts(moved))


class Buffers:
    def __init__(self, parts: Parts) -> None:
        counters = {id(m._buffers) for m in parts.modules.values() if isinstance(m, Counters)}
        alike: dict[tuple[bool, bool, torch.dtype, torch.device], dict[str, Tensor]] = {}
        for name, buffer in parts.buffers().items():
            if buffer.layout == torch.strided:
                is_counter = id(parts.place_of(name)[0]) in counters
                key = is_statistic(name), is_counter, buffer.dtype, buffer.device
                alike.setdefault(key, {})[name] = buffer
        self._groups = [
            (_Averaged if is_averaged else _FromFirstSlot)(parts, buffers)
            for (is_averaged, *_), buffers in alike.items()
        ]
        self._are_counters = [is_counter for _, is_counter, *_ in alike]
        self.size = sum(group.size for group in self._groups)

    def _shares(self, values: Tensor) -> list[tuple[_Group, Tensor]]:
        parts = values.split_with_sizes([group.size for group in self._groups])
        return list(zip(self._groups, parts, strict=True))

    @torch.no_grad()
    def remember(self) -> None:
        for group in self._groups:
            group.remember()

    def checksums(self) -> list[Tensor]:
        """Of the values that were last remembered."""
        return [group.checksum() for group in self._groups]

    @torch.no_grad()
    def measure(self, slot: int, out: Tensor) -> None:
        """Writes what the slot that has just run contributes."""
        for group, share in self._shares(out):
            group.measure(slot, share)

    @torch.no_grad()
    def restore(self) -> None:
        for group in self._groups:
            group.restore()

    @torch.no_grad()
    def move(self, means: Tensor, is_finite: bool) -> None:
        for (group, share), is_counter in zip(self._shares(means), self._are_counters, strict=True):
            if is_finite or is_counter:
                group.move(share)
