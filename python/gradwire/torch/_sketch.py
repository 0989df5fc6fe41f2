"""Small summaries of tensors: sketches that survive rounding, and checksums that do not.

Checkpoints store sketches, so the numbers that `sketch` and `noise` give must never change.
"""

import functools
import hashlib
from collections.abc import Iterable, Mapping

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

_SIZE = 16
_COLUMNS = 1021  # a prime, so that no layer's width lines up with it
_CHUNK = 1024 * _COLUMNS
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def noise(key: str, count: int) -> NDArray[numpy.float32]:
    """Uniform between -1 and 1, and the same with any version of any library."""
    bits = numpy.frombuffer(hashlib.shake_128(key.encode()).digest(2 * count), "<i2")
    return numpy.asarray(bits / 32768, numpy.float32)


def _factors(key: str, count: int) -> NDArray[numpy.float32]:
    """With a mean square of about 1, and none near 0."""
    values = noise(key, count)
    return values + numpy.copysign(numpy.float32(0.5), values)


@functools.cache
def _projection() -> NDArray[numpy.float32]:
    return _factors("projection", _SIZE * _COLUMNS).reshape(_SIZE, _COLUMNS)


@torch.no_grad()
def sketch(tensors: Iterable[Tensor | None]) -> tuple[float, ...]:
    """A random projection, which keeps distances and lengths roughly. None stands for zeros."""
    columns = numpy.zeros(_COLUMNS)
    for index, tensor in enumerate(tensors):
        if tensor is None or tensor.numel() == 0:
            continue
        flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
        for start in range(0, len(flat), _CHUNK):
            values = flat[start : start + _CHUNK].float()
            rows = torch.nn.functional.pad(values, (0, -len(values) % _COLUMNS)).view(-1, _COLUMNS)
            factors = torch.from_numpy(_factors(f"{index} {start}", len(rows))).to(rows.device)
            # A matrix product could be rounded to fewer bits, by the program's settings.
            columns += (rows * factors[:, None]).sum(0).cpu().numpy()
    with numpy.errstate(invalid="ignore"):
        return tuple((_projection() @ columns / _SIZE**0.5).tolist())


def in_groups(named: Mapping[str, Tensor], limit: int) -> dict[str, list[str]]:
    """Divides the names into at most `limit` runs, each under a title for messages."""
    names = list(named)
    size = max(-(-len(names) // limit), 1)
    runs = [names[start : start + size] for start in range(0, len(names), size)]
    return {run[0] if len(run) == 1 else f"{run[0]} or a tensor near it": run for run in runs}


def as_integers(tensor: Tensor) -> Tensor:
    """A view of its bits. Their sum is a checksum that does not depend on the order of adding."""
    tensor = tensor.detach()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if tensor.is_contiguous() and tensor.nbytes % 4 == 0 and tensor.data_ptr() % 4 == 0:
        return tensor.view(-1).view(torch.int32)
    return tensor.view(_INTEGERS[tensor.element_size()])


def as_rows(tensor: Tensor) -> Tensor:
    """A view of its bits, whose sums over the first dimension make a checksum.

    One sum of all values would miss a value that is rounded up beside one that is rounded down.
    Here the two hide each other only if they lie in the same one of up to 256 columns.
    """
    bits = as_integers(tensor)
    if not bits.is_contiguous():
        return bits
    return bits.view(-1, _columns_for(bits.numel()))


@functools.cache
def _columns_for(count: int) -> int:
    return next(columns for columns in range(256, 0, -1) if count % columns == 0)


def column_sums(rows: Tensor) -> Tensor:
    return rows.sum(0, dtype=torch.int32).reshape(-1)


def checksum(tensor: Tensor) -> int:
    return int(as_integers(tensor).sum(dtype=torch.int32))
