"""Writes a safetensors file tensor by tensor, straight into its one buffer.

`safetensors.torch.save` gives the same bytes, but holds two copies of them, and a third of tensors
that are on a GPU.
"""

import json
import struct
from collections.abc import Mapping
from typing import Any

import numpy
import safetensors.torch
import torch
from torch import Tensor

_LENGTH = struct.Struct("<Q")


def _lay_out(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The library orders and names the types, for stand-ins that have no values."""
    hollow = {
        name: torch.empty((0, *tensor.shape), dtype=tensor.dtype, device="cpu")
        for name, tensor in tensors.items()
    }
    header: dict[str, Any] = json.loads(
        safetensors.torch.save(hollow, {"format": "pt"})[_LENGTH.size :]
    )
    end = 0
    for name, entry in header.items():
        if name in tensors:
            start, end = end, end + tensors[name].nbytes
            entry.update(shape=entry["shape"][1:], data_offsets=[start, end])
    return header


def _head(header: Mapping[str, Any]) -> bytes:
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % _LENGTH.size)
    return _LENGTH.pack(len(text)) + text


def _bytes_of(tensor: Tensor) -> memoryview:
    is_plain = type(tensor) is Tensor and not (tensor.is_conj() or tensor.is_neg())
    if not (is_plain and tensor.is_cpu and tensor.is_contiguous()):
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def parts(tensors: Mapping[str, Tensor]) -> list[memoryview]:
    """The bytes of `write`, without a copy of the tensors that lie in order in host memory."""
    header = _lay_out(tensors)
    ordered = (tensors[name].detach() for name in header if name in tensors)
    return [memoryview(bytearray(_head(header))), *(_bytes_of(t) for t in ordered if t.numel())]


def write(tensors: Mapping[str, Tensor]) -> memoryview:
    header = _lay_out(tensors)
    head = _head(header)
    file = numpy.empty(len(head) + sum(each.nbytes for each in tensors.values()), numpy.uint8)
    file.data[: len(head)] = head
    values = torch.from_numpy(file)[len(head) :]
    for name, tensor in tensors.items():
        start, end = header[name]["data_offsets"]
        if end > start:
            values[start:end].view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
    return file.data
