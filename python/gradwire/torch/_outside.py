"""Notices values that change from step to step, bear on the result, and are in no checkpoint."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from types import CellType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from gradwire._connection import Error
from gradwire.torch._parts import Parts
from gradwire.torch._places import Place

_SAMPLE = 16  # values of an array, which a shuffle or an average is sure to change
_ABSENT = object()

# Puts the start's state in place for a while.
AtStart = Callable[[], AbstractContextManager[None]]


@dataclass
class Variables:
    """What the program's source shows of its variables."""

    carried: list[Place] = field(default_factory=list)
    """Those whose past bears on the result, such as a count from which the rate is computed."""
    read: list[Place] = field(default_factory=list)
    """Those that `loss_of` may depend on."""
    caches: list[Place] = field(default_factory=list)
    """Those that `loss_of` fills at some steps, and reads at others."""
    memoized: dict[str, Any] = field(default_factory=dict)
    """The functions with a `cache_clear` that it calls."""


def _fingerprint(value: object) -> str | None:
    """It need not show every change: the probe is repeated anyway. None if it can show none."""
    if isinstance(value, nn.Module):
        parameters = list(value.parameters())
        ends = parameters[:1] + parameters[-2:]
        return str([_fingerprint(each) for each in ends])
    if isinstance(value, Tensor) and (
        value.layout != torch.strided or value.is_meta or value.is_nested or value.is_quantized
    ):
        return None
    if isinstance(value, Tensor | numpy.ndarray):
        if value.ndim > 0 and 0 not in value.shape:
            value = value[(0,) * (value.ndim - 1)][:_SAMPLE]
        return str(value.tolist())
    if isinstance(value, list | tuple):
        return str([each for each in value[:_SAMPLE] if isinstance(each, int | float | str)])
    return str(value) if value is None or isinstance(value, int | float | numpy.number) else None


class Watch:
    """Made before the probe."""

    def __init__(self, variables: Variables, parts: Parts, at_start: AtStart) -> None:
        tables = parts.modules, parts.parameters, parts.buffers()
        owned = {id(each) for table in tables for each in table.values()}

        def take(places: list[Place]) -> dict[Place, str]:
            values = ((place, place.read()) for place in places)
            prints = {
                place: _fingerprint(value) for place, value in values if id(value) not in owned
            }
            return {place: text for place, text in prints.items() if text is not None}

        self._at_start = at_start
        self._carried, self._first = take(variables.carried), take(variables.read)
        self._unchanged = {p: text for p, text in self._first.items() if p.read() is not None}

    def check(self) -> None:
        """A value that comes back when the start's state is loaded is part of that state."""
        if changed := _changed(self._carried):
            with self._at_start():
                lost = _changed({place: self._carried.pop(place) for place in changed})
            if lost:
                raise Error(
                    f"{lost[0].name} changes from step to step and bears on the result, but no"
                    " checkpoint holds it, so a restart or another worker would begin it anew:"
                    " compute it from `step`, or put it in `state` and use it through `job.state`"
                )

    def has_news(self) -> bool:
        """Whether something that `loss_of` reads has changed for the first time."""
        changed = _changed(self._unchanged)
        for place in changed:
            del self._unchanged[place]
        return bool(changed)

    def suspects(self) -> list[str]:
        """With the start's state in place: what `loss_of` reads, and is not as it was then."""
        return list(dict.fromkeys(place.name for place in _changed(self._first)))


def _changed(prints: dict[Place, str]) -> list[Place]:
    return [place for place, text in prints.items() if _fingerprint(place.read()) != text]


class Caches:
    """Made before `loss_of` is first called, to take it back to what a new worker would have."""

    def __init__(self, variables: Variables) -> None:
        self._places = variables.caches if all(map(_can_be_set, variables.caches)) else []
        self._memoized = variables.memoized
        self.names = [*(place.name for place in self._places), *self._memoized]
        self._first = self._take()

    def _take(self) -> list[tuple[object, Any]]:
        values = (
            p.read() if isinstance(p.holder, CellType) else _fields(p).get(p.key, _ABSENT)
            for p in self._places
        )
        return [(v, copy.copy(v) if isinstance(v, dict | list) else None) for v in values]

    def _put(self, taken: list[tuple[object, Any]]) -> None:
        for place, (value, contents) in zip(self._places, taken, strict=True):
            if isinstance(place.holder, CellType):
                place.holder.cell_contents = value
            elif value is _ABSENT:
                _fields(place).pop(place.key, None)
            else:
                _fields(place)[place.key] = value
            if contents is not None and isinstance(value, dict | list):
                value.clear()
                value.update(contents) if isinstance(value, dict) else value.extend(contents)

    @contextmanager
    def emptied(self) -> Iterator[None]:
        """If `loss_of` then fails, it keeps more than its source has shown, and gets all back."""
        present = self._take()
        self._put(self._first)
        for function in self._memoized.values():
            function.cache_clear()
        try:
            yield
        except Exception:
            self._put(present)


def _can_be_set(place: Place) -> bool:
    fields = getattr(place.holder, "__dict__", None)
    return isinstance(place.holder, CellType | dict) or isinstance(fields, dict)


def _fields(place: Place) -> dict[str, object]:
    holder = place.holder
    return holder if isinstance(holder, dict) else vars(holder)
