"""Tells the buffers that a program has computed from those that it may have drawn at random.

An unseeded program may start with other random buffers each time, but not with other constants.
Two programs are compared in a buffer only if both take it for a constant.
"""

import re

import torch
from torch import Tensor

from gradwire.torch._buffers import is_statistic
from gradwire.torch._parts import Parts

_NAMES = re.compile(r"(\b|_)(mean|std|class_weights?)$")
_LONG = 12  # so many random numbers are in order once in 200 million draws
_SAMPLE = 256


def _is_ordered(values: Tensor) -> bool:
    """As a schedule of noise, a range of positions or each row of a causal mask is."""
    if values.dim() == 0 or values.shape[-1] < 2 or values.numel() < _LONG:
        return False
    earlier, later = values[..., :-1], values[..., 1:]
    return bool((earlier <= later).all() or (earlier >= later).all())


def _is_typed(values: Tensor) -> bool:
    """Numbers of a few digits, other than those of a random mask, signs or indices."""
    if values.dtype not in (torch.float32, torch.float64):
        return False
    sample = values.flatten()[:_SAMPLE]
    numbers = sample.tolist()
    rounded = torch.tensor([float(f"{number:.4g}") for number in numbers], dtype=values.dtype)
    is_whole = all(number.is_integer() for number in numbers) and len(set(numbers)) > 1
    may_be_drawn = is_whole and (len(numbers) >= _LONG or set(numbers) <= {-1, 0, 1})
    return not may_be_drawn and torch.equal(rounded, sample.cpu())


def constant_buffers(parts: Parts) -> dict[str, Tensor]:
    def is_constant(name: str, buffer: Tensor) -> bool:
        owner = parts.modules[name.rpartition(".")[0] or "the model"]
        is_named = isinstance(owner, torch.nn.modules.loss._Loss) or bool(_NAMES.search(name))
        return is_named or _is_ordered(buffer) or _is_typed(buffer)

    return {
        name: buffer
        for name, buffer in parts.buffers().items()
        if buffer.layout == torch.strided and not (buffer.is_complex() or is_statistic(name))
        if is_constant(name, buffer)
    }


def is_permutation(buffer: Tensor) -> bool:
    if buffer.dtype not in (torch.int32, torch.int64) or buffer.dim() != 1 or len(buffer) < 2:
        return False
    return torch.equal(buffer.sort().values, torch.arange(len(buffer)).to(buffer))
