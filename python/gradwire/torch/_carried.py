"""What a round of local steps carries over of the optimizers' state.

No slot may keep anything to itself, or the result would depend on which workers died. So first
moments start every round at zero, and all else becomes the mean over the slots.
"""

import enum
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire._arguments import Entry
from gradwire._connection import Error
from gradwire.torch._parts import Parts

_FIRST_MOMENTS = {"exp_avg", "momentum_buffer"}
_SECOND_MOMENTS = {
    *("exp_avg_sq", "max_exp_avg_sq", "square_avg", "acc_delta", "sum", "exp_inf"),
    *("variance", "row_var", "col_var", "exp_avg_sq_row", "exp_avg_sq_col"),  # Adafactor's
}


class _Way(enum.Enum):
    CONSTANT = enum.auto()
    ZEROED = enum.auto()
    MAGNITUDE = enum.auto()
    """It travels whole, in the codec that keeps small values."""
    AVERAGED = enum.auto()
    """Its change travels uncompressed."""


def _way_of(name: str, key: object, value: object) -> _Way:
    if value is None or isinstance(value, str | bool):
        return _Way.CONSTANT
    if isinstance(value, int | float):
        return _Way.AVERAGED
    if isinstance(value, Tensor) and value.layout == torch.strided:
        if value.is_floating_point() and key in _FIRST_MOMENTS:
            return _Way.ZEROED
        if value.is_floating_point() and key in _SECOND_MOMENTS:
            return _Way.MAGNITUDE
        if value.is_floating_point() or key == "step":
            return _Way.AVERAGED
    kind = f"tensor of {value.dtype}" if isinstance(value, Tensor) else type(value).__name__
    raise Error(
        f"local_steps cannot carry {name} from one round to the next: it is a {kind}, and only"
        " numbers and floating-point tensors can be averaged. Use another optimizer"
    )


class _Item:
    """One key of one parameter's state, as a trial step has made it."""

    def __init__(self, name: str, key: object, value: Any) -> None:
        self.name, self.key, self.way = name, key, _way_of(name, key, value)
        is_tensor = isinstance(value, Tensor)
        self.shape = tuple(value.shape) if is_tensor else ()
        self._example = torch.empty_like(value, device="meta") if is_tensor else value
        self._device = value.device if is_tensor else None

    def put(self, state: dict[Any, Any], values: Tensor | None) -> None:
        """None stands for zeros. A tensor is written in place if it exists."""
        if values is not None and (self.key == "step" or isinstance(self._example, int)):
            values = values.round()
        if self.way is _Way.CONSTANT:
            state[self.key] = self._example
        elif self._device is None:
            state[self.key] = type(self._example)(0 if values is None else values.item())
        else:
            if not isinstance(state.get(self.key), Tensor):
                state[self.key] = torch.empty_like(self._example, device=self._device)
            state[self.key].zero_() if values is None else state[self.key].copy_(values)


@dataclass
class _Holder:
    """One parameter in one optimizer."""

    name: str
    optimizer: Optimizer
    parameter: Tensor
    items: list[_Item]
    held: dict[object, Tensor] | None = None
    """The replica's values, unless it has none yet."""

    @property
    def state(self) -> dict[Any, Any] | None:
        return self.optimizer.state.get(self.parameter) or None

    def put(self, values: Mapping[object, Tensor] | None) -> None:
        if values is None:
            self.optimizer.state.pop(self.parameter, None)
            return
        state = self.optimizer.state[self.parameter]
        for item in self.items:
            item.put(state, values.get(item.key))


def _check_can_be_carried(parts: Parts) -> None:
    for optimizer in parts.wrapped_optimizers:
        raise Error(
            f"local_steps cannot carry over the {type(optimizer).__name__} that lies within another"
            " object: give the optimizer itself, or put it in `state`"
        )
    for name, optimizer in parts.optimizers.items():
        extra = [key for key in optimizer.state if id(key) not in parts.names]
        for key in (*extra, *optimizer.state_dict().keys() - {"state", "param_groups"}):
            raise Error(
                f"local_steps cannot carry {name}'s {key!r:.80} from one round to the next, since"
                " it belongs to no parameter. Use another optimizer"
            )
    for name, part in parts.state.items():
        if isinstance(part, torch.amp.GradScaler) and part.is_enabled():
            raise Error(
                f"local_steps cannot carry over state[{name}], a GradScaler, since each slot would"
                " find its own scale. Use bf16, which needs none"
            )


def _take_trial_step(parts: Parts, averaged: Mapping[str, Tensor]) -> None:
    """An optimizer makes its state at its first step."""
    for parameter in averaged.values():
        parameter.grad = torch.zeros_like(parameter, dtype=getattr(parameter, "grad_dtype", None))
    try:
        for name, optimizer in parts.optimizers.items():
            try:
                optimizer.step()
            except Exception as error:
                raise Error(
                    f"local_steps takes a trial step to see what {name} keeps, and that failed:"
                    f" {type(error).__name__}: {error}"
                ) from error
    finally:
        for parameter in averaged.values():
            parameter.grad = None


class Carried:
    """Making one steps the optimizers, so the program's state must be put back afterwards."""

    def __init__(self, parts: Parts, averaged: Mapping[str, Tensor], device: torch.device) -> None:
        _check_can_be_carried(parts)
        _take_trial_step(parts, averaged)
        _check_can_be_carried(parts)
        self._parts, self._device = parts, device
        self._holders = [
            _Holder(
                f"{owner}'s state for {name}",
                optimizer,
                parameter,
                [_Item(f"{owner}'s {k} for {name}", k, v) for k, v in state.items()],
            )
            for owner, optimizer in parts.optimizers.items()
            for name, parameter in averaged.items()
            if (state := optimizer.state.get(parameter))
        ]
        self._sizes = [math.prod(item.shape) for _, item in self._items(_Way.AVERAGED)]
        self.exact_size = len(self._holders) + sum(self._sizes)
        """The values that travel uncompressed: which holders have a state, and the changes."""
        self.magnitudes = [
            Entry(f"({number}) {item.name}"[:200], item.shape, is_magnitude=True)
            for number, (_, item) in enumerate(self._items(_Way.MAGNITUDE))
        ]

    def _items(self, way: _Way) -> Iterator[tuple[_Holder, _Item]]:
        return ((each, item) for each in self._holders for item in each.items if item.way is way)

    def _places(
        self, exact: Tensor, magnitudes: list[Tensor]
    ) -> Iterator[tuple[_Holder, _Item, Tensor]]:
        changes = exact[len(self._holders) :].split_with_sizes(self._sizes)
        for way, places in ((_Way.AVERAGED, changes), (_Way.MAGNITUDE, magnitudes)):
            for (holder, item), place in zip(self._items(way), places, strict=True):
                yield holder, item, place.view(item.shape)

    def remember(self) -> None:
        """Takes the optimizers' present state for the replica's."""
        ways = _Way.AVERAGED, _Way.MAGNITUDE
        for holder in self._holders:
            state, holder.held = holder.state, None
            if state:
                keys = (item.key for item in holder.items if item.way in ways)
                holder.held = {key: torch.as_tensor(state[key]).detach().clone() for key in keys}

    def restore(self) -> None:
        for holder in self._holders:
            holder.put(holder.held)

    def _check_is_known(self) -> None:
        known = {(id(h.optimizer), id(h.parameter)): h for h in self._holders}
        for owner, optimizer in self._parts.optimizers.items():
            for parameter, state in optimizer.state.items():
                holder = known.get((id(optimizer), id(parameter)))
                keys = {item.key for item in holder.items} if holder else set()
                for key in state.keys() ^ keys if state else ():
                    raise Error(
                        f"local_steps cannot carry {owner}'s {key} for"
                        f" {self._parts.names.get(id(parameter))} from one round to the next, since"
                        " a first step makes other state. Give the optimizer all its parameters"
                        " before the loop, or use another one"
                    )

    def measure(self, exact: Tensor, magnitudes: list[Tensor]) -> None:
        """Writes what the slot that has just run contributes."""
        self._check_is_known()
        flags = [float(holder.state is not None) for holder in self._holders]
        exact[: len(flags)] = torch.tensor(flags, device="cpu")
        for holder, item, place in self._places(exact, magnitudes):
            state = holder.state
            place.copy_(torch.as_tensor(state[item.key])) if state else place.zero_()
            if state and holder.held and item.way is _Way.AVERAGED:
                place.sub_(holder.held[item.key].to(self._device))

    def move(self, exact: Tensor, magnitudes: list[Tensor]) -> None:
        """Takes the means, over those slots that had a state. It overwrites them."""
        shares = dict(
            zip(map(id, self._holders), exact[: len(self._holders)].tolist(), strict=True)
        )
        means: dict[int, dict[object, Tensor]] = {id(h): {} for h in self._holders}
        for holder, item, place in self._places(exact, magnitudes):
            if 0 < shares[id(holder)] != 1:
                place.mul_(1 / shares[id(holder)])
            if holder.held and item.way is _Way.AVERAGED:
                place.add_(holder.held[item.key].to(self._device))
            means[id(holder)][item.key] = place
        for holder in self._holders:
            holder.put(means[id(holder)] if shares[id(holder)] > 0 else holder.held)
        self.remember()
