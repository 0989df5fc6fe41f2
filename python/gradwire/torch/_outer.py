"""The weights that a round of local steps begins with, and the outer optimizer that moves them."""

from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire import _arguments
from gradwire._connection import Error

_STEP_LIMIT = 100_000


@dataclass(frozen=True)
class OuterSettings:
    local_steps: int
    lr: float
    momentum: float

    @classmethod
    def of(
        cls, local_steps: int, settings: Mapping[str, object], optimizers: Iterable[Optimizer]
    ) -> "OuterSettings | None":
        """None if every step is exchanged. The defaults are those of the built-in trainer."""
        if not 1 <= _arguments.count("local_steps", local_steps) <= _STEP_LIMIT:
            raise Error(f"local_steps must be from 1 to {_STEP_LIMIT}, and is {local_steps}")
        has_muon = any("Muon" in type(each).__name__ for each in optimizers)
        values = []
        for key, default in (("outer.lr", 0.7), ("outer.momentum", 0.8 if has_muon else 0.9)):
            try:
                values.append(float(str(settings.get(key, default))))
            except ValueError:
                raise Error(f"{key} must be a number, and is {settings[key]!r:.80}") from None
        return cls(local_steps, *values) if local_steps > 1 else None

    def as_job_keys(self) -> dict[str, object]:
        keys = "train.local_steps", "outer.lr", "outer.momentum"
        return dict(zip(keys, astuple(self), strict=True))


class Outer:
    """SGD with Nesterov momentum, whose gradient is how far the slots' weights have fallen."""

    def __init__(
        self, named: Mapping[str, Tensor], momentum: dict[str, Tensor], settings: OuterSettings
    ) -> None:
        """`momentum` is a part of the program's state, by name. What it lacks is 0."""
        self._named, self._momentum, self._settings = named, momentum, settings
        self._parameters = list(named.values())
        self._weights = [torch.empty_like(each) for each in self._parameters]

    @torch.no_grad()
    def remember(self) -> None:
        torch._foreach_copy_(self._weights, self._parameters)

    @torch.no_grad()
    def restore(self) -> None:
        torch._foreach_copy_(self._parameters, self._weights)

    @torch.no_grad()
    def measure(self, index: int, change: Tensor, has_changed: Tensor) -> None:
        change.copy_(self._weights[index]).sub_(self._parameters[index])
        has_changed.copy_(change.any())

    @torch.no_grad()
    def move(self, changes: list[Tensor], have_changed: Tensor) -> None:
        """A parameter that no slot has changed stays as it is, like one without a gradient.

        Every product is an operation of its own, since only some devices would fuse it with a sum.
        """
        moved = zip(self._named, self._weights, changes, have_changed.tolist(), strict=True)
        for name, weights, change, share in moved:
            if share <= 0:
                continue
            known = self._momentum.get(name)
            velocity = torch.zeros_like(change) if known is None else known.to(change.device)
            self._momentum[name] = velocity.mul_(self._settings.momentum).add_(change)
            change.add_(velocity * self._settings.momentum).mul_(-self._settings.lr)
            weights.copy_(change.add_(weights))
        self.restore()
