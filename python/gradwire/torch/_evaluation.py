"""Spreads an evaluation over the workers, with a result that does not depend on how many there are.

The batches are divided into fixed parts. A worker computes the parts of its own slots, and then any
that nobody has shared yet. So it never waits for another, and a lost worker needs no care.
"""

import itertools
import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader

from gradwire._connection import Error
from gradwire.torch import _generators
from gradwire.torch._batches import Batches, Request
from gradwire.torch._body import Body
from gradwire.torch._buffers import Buffers
from gradwire.torch._parts import Parts

_PART_LIMIT = 128

Measurement = Any
"""A number, a tensor of one value or a dict of those; alone, or in a pair with its weight."""
Measure = Callable[[Any, int], Any]
Fold = Callable[[list[Any]], Any]


def _only(samples: Sequence[Any]) -> Any:
    return samples[0]


def as_loader(data: DataLoader[Any] | Sequence[Any]) -> DataLoader[Any]:
    if isinstance(data, DataLoader):
        return data
    if not isinstance(data, Sequence):
        raise Error(
            f"evaluate takes a DataLoader or a list of batches, and not a {type(data).__name__}"
        )
    return DataLoader(data, collate_fn=_only)  # type: ignore[arg-type]


def _call_site() -> str:
    """Tells evaluations apart, even if some worker does one that the others do not."""
    return str([(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(None)])


@contextmanager
def _evaluating(parts: Parts) -> Iterator[None]:
    modes = [(module, module.training) for module in parts.modules.values()]
    try:
        for root in parts.roots.values():
            root.eval()
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode


class Spread:
    def __init__(
        self, batches: Batches, program: Parts, body: Body | None, device: torch.device
    ) -> None:
        """Outside the loop's body, this worker computes all parts."""
        self._batches, self._body, self._device = batches, body, device
        self._program = program
        self._order = self._batches.order("evaluation", 0)
        count = len(self._order)
        if count == 0:
            raise Error("there is no batch to evaluate")
        self._size = -(-count // _PART_LIMIT)
        self._parts = [range(i, min(i + self._size, count)) for i in range(0, count, self._size)]
        purpose = f"{_call_site()} {self._order.samples} {count}"
        self._key = body.new_key(purpose) if body else 0
        self._results: dict[int, Any] = {}

    def _is_known(self, part: int) -> bool:
        if self._body and part not in self._results:
            result = self._body.shared(self._key + part)
            self._results |= {} if result is None else {part: result}
        return part in self._results

    def _turns(self) -> list[int]:
        """Others' parts are taken from the end, which their own workers reach last."""
        parts = range(len(self._parts))
        if not self._body:
            return list(parts)
        step = self._body.step
        own = [part for part in parts if part % step.job_slots in step.slots]
        return [*own, *(part for part in reversed(parts) if part not in own)]

    def _requests(self) -> Iterator[Request]:
        for part in self._turns():
            for batch in self._parts[part]:
                if not self._is_known(part):
                    yield Request(batch, f"evaluation data {batch}", self._order[batch])

    def _compute(self, measure: Measure, fold: Fold) -> None:
        """A buffer that changes even in evaluation mode is put back, or replicas would differ."""
        measured: dict[int, list[Any]] = {}
        buffers = Buffers(self._program)
        buffers.remember()
        for number, batch in self._batches.stream(self._requests):
            part = number // self._size
            if self._is_known(part):
                continue
            with _generators.seeded(f"evaluation {number}", self._device):
                measured.setdefault(part, []).append(measure(batch, len(self._order[number])))
            buffers.restore()
            if self._body:
                self._body.worker.note_progress()
            if number == self._parts[part][-1]:
                self._results[part] = fold(measured.pop(part))
                if self._body:
                    self._body.share(self._key + part, self._results[part])

    def run(self, measure: Measure, fold: Fold) -> list[Any]:
        """Gives each part's result, which `fold` makes of what `measure(batch, samples)` gave."""
        with _evaluating(self._program):
            self._compute(measure, fold)
        parts = range(len(self._parts))
        agreed = (self._body.shared(self._key + part) if self._body else None for part in parts)
        return [self._results[i] if each is None else each for i, each in enumerate(agreed)]


def number_of(name: str, value: object) -> float:
    if not isinstance(value, str | bytes):
        try:
            return float(value.detach() if isinstance(value, torch.Tensor) else value)  # type: ignore[arg-type]
        except (TypeError, ValueError, RuntimeError):
            pass
    raise Error(f"{name} must be one number, and is {value!r:.80}")


def _sums_of(given: Measurement, samples: int) -> dict[str, list[float]]:
    """The weighted sum and the weight, by name. A bare number has the name ""."""
    values, weight = given if isinstance(given, tuple) and len(given) == 2 else (given, samples)
    weight = number_of("a batch's weight", weight)
    if not weight >= 0:
        raise Error(f"a batch's weight must not be negative, and is {weight}")
    named = values if isinstance(values, Mapping) else {"": values}
    numbers = {str(k): number_of(k or "what evaluate measures", v) for k, v in named.items()}
    return {name: [number * weight if weight else 0.0, weight] for name, number in numbers.items()}


def _added(sums: list[dict[str, list[float]]]) -> dict[str, list[float]]:
    total: dict[str, list[float]] = {}
    for name, (value, weight) in itertools.chain.from_iterable(map(dict.items, sums)):
        before = total.get(name, [0.0, 0.0])
        total[name] = [before[0] + value, before[1] + weight]
    return total


def mean(spread: Spread, measure: Callable[[Any], Measurement]) -> Any:
    total = _added(spread.run(lambda batch, samples: _sums_of(measure(batch), samples), _added))
    means = {k: value / weight if weight else math.nan for k, (value, weight) in total.items()}
    return means.get("", means)
