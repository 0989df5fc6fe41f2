"""A summary of the settings that some objects and functions read, which changes when those do.

A loader's workers have copies of the data set and the collator, and so would miss such a change.
"""

import functools
import itertools
import sysconfig
from collections import deque
from collections.abc import Iterator, Mapping
from types import CellType, FunctionType, MethodType, ModuleType

import numpy
from torch import Tensor, nn
from torch.optim import Optimizer

_OBJECT_LIMIT = 1000  # the nearest come first
_ITEM_LIMIT = 32
_SCALARS = (type(None), int, float, str, numpy.number)
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


def _read_by(function: FunctionType) -> Iterator[object]:
    if not function.__code__.co_filename.startswith(_LIBRARIES):
        names = function.__code__.co_names
        yield from (function.__globals__[name] for name in names if name in function.__globals__)
    yield from function.__closure__ or ()


def _is_the_training(value: object) -> bool:
    """A model, an optimizer or a trainer changes in every step, and a collator may refer to one."""
    if isinstance(value, nn.Module):  # transforms are modules too
        return next(value.parameters(), None) is not None
    fields = getattr(value, "__dict__", ())
    return isinstance(value, Optimizer) or "callback_handler" in fields


def _members(value: object) -> Iterator[object]:
    if isinstance(value, Mapping):
        yield from itertools.islice(value.values(), _ITEM_LIMIT) if isinstance(value, dict) else ()
    elif isinstance(value, list | tuple | deque):
        yield from itertools.islice(value, _ITEM_LIMIT)
    elif isinstance(value, FunctionType):
        yield from _read_by(value)
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, CellType):
        yield value.cell_contents if value != CellType() else None
    elif type(value).__name__ == "Elastic":
        yield vars(value)["state"]
    elif not isinstance(value, type | ModuleType | Tensor) and not _is_the_training(value):
        yield from getattr(value, "__dict__", {}).values()
        yield from (getattr(type(value), name, None) for name in ("__getitem__", "__call__"))


def _mark(value: object) -> object:
    if isinstance(value, Tensor | numpy.ndarray):
        is_small = isinstance(value, numpy.ndarray) and value.size <= _ITEM_LIMIT
        return id(value), value.tobytes() if is_small else getattr(value, "_version", 0)  # type: ignore[union-attr]
    return len(value) if isinstance(value, list | dict | set | deque) else type(value)


def summary(*roots: object) -> list[object]:
    marks: list[object] = []
    pending, seen = deque(roots), set[int]()
    while pending and len(seen) < _OBJECT_LIMIT:
        value = pending.popleft()
        if isinstance(value, _SCALARS):
            marks.append(value)
        elif id(value) not in seen:
            seen.add(id(value))
            marks.append(_mark(value))
            pending.extend(_members(value))
    return marks
