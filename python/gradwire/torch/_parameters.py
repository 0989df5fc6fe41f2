"""Which parameters of a model have gradients that can travel, and where those lie."""

from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor, nn

from gradwire._arguments import Entry
from gradwire._connection import Error
from gradwire._steps import Steps

_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def uncompiled(model: nn.Module) -> nn.Module:
    """Without the wrapper of torch.compile, which would put `_orig_mod.` before every name."""
    return getattr(model, "_orig_mod", model)


def trainable(model: nn.Module, ignored: Collection[str] = ()) -> dict[str, nn.Parameter]:
    """In the model's order. A tied one comes once, under its first name."""
    found = {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and name not in ignored
    }
    check_can_travel(found, model.modules())
    return found


def check_can_travel(found: Mapping[str, Tensor], modules: Iterable[nn.Module]) -> None:
    if not found:
        raise Error("the model has no parameter that requires a gradient")
    sparse = {
        id(module.weight)
        for module in modules
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
    }
    for name, parameter in found.items():
        if nn.parameter.is_lazy(parameter):
            raise Error(f"parameter {name} has no shape yet: run the model once first")
        if id(parameter) in sparse or parameter.layout != torch.strided:
            raise sparse_error(name)
        if parameter.dtype not in _TYPES:
            raise Error(
                f"parameter {name} is of {parameter.dtype}: only float32, bfloat16 and float16 can"
                " be averaged"
            )


def entry(name: str, parameter: Tensor, dtype: torch.dtype) -> Entry:
    return Entry(name, parameter.shape, str(dtype).removeprefix("torch."))


def sparse_error(name: str) -> Error:
    return Error(
        f"the gradient of {name} is sparse, and only dense ones can be averaged: give its embedding"
        " sparse=False"
    )


def device_of(parameters: Mapping[str, Tensor]) -> torch.device:
    first, *others = {parameter.device for parameter in parameters.values()}
    if others:
        raise Error(f"the model lies on both {first} and {others[0]}, and must be on one device")
    if first.type not in ("cpu", "cuda"):
        raise Error(f"the model lies on {first}, and must be on the CPU or a CUDA device")
    return first


def follow_stream(exchange: Steps, device: torch.device) -> None:
    """It runs for each gradient, and torch.cuda.current_stream would take longer than the push."""
    if device.type == "cuda":
        exchange.follow(torch._C._cuda_getCurrentRawStream(device.index))
