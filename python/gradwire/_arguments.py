"""Python's values as the library's, refused where ctypes would quietly wrap or cut them."""

import ctypes
import math
import operator
import os
from collections.abc import Sequence
from typing import NamedTuple

from gradwire import _library
from gradwire._connection import Error

Path = str | os.PathLike[str]


class Entry(NamedTuple):
    """A tensor of the manifest."""

    name: str
    shape: Sequence[int]
    dtype: str = "float32"
    is_exact: bool = False
    is_magnitude: bool = False
    """Both only for float32."""


def count(name: str, value: int, bits: int = 64) -> int:
    try:
        whole = operator.index(value)
    except TypeError:
        whole = -1
    if not 0 <= whole < 1 << bits:
        raise Error(f"{name} must be a whole number from 0 to 2^{bits} - 1, not {value!r}")
    return whole


def milliseconds(name: str, seconds: float) -> int:
    if not (isinstance(seconds, int | float) and 0 < seconds < 1e9):
        raise Error(f"{name} must be a positive number of seconds, not {seconds!r}")
    return math.ceil(seconds * 1000)


def share(name: str, value: float) -> float:
    if not (isinstance(value, int | float) and 0 < value <= 1):
        raise Error(f"{name} must be a number above 0 and at most 1, not {value!r}")
    return value


def text(name: str, value: Path | None) -> bytes | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or "\0" in os.fspath(value):
        raise Error(f"{name} must be text without a NUL, not {value!r}")
    return os.fsencode(value)


def manifest(entries: Sequence[Entry]) -> "ctypes.Array[_library.Tensor]":
    tensors = (_library.Tensor * len(entries))()
    for tensor, entry in zip(tensors, entries, strict=True):
        shape = [count(f"each size of {entry.name}", size) for size in entry.shape]
        if len(shape) > _library.DIMENSION_LIMIT:
            shape = [count(f"the size of {entry.name}", math.prod(shape))]
        tensor.name = text("a tensor's name", entry.name)
        tensor.type = _library.ELEMENT_TYPES[entry.dtype]
        if entry.is_exact or entry.is_magnitude:
            tensor.type = _library.FLOAT32_EXACT if entry.is_exact else _library.FLOAT32_MAGNITUDE
        tensor.dimensions = len(shape)
        tensor.shape[: len(shape)] = shape
    return tensors
