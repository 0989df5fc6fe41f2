"""A program's state as files: its tensors in safetensors, and all the rest in JSON."""

import json
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy
import safetensors.torch
import torch
from torch import Tensor, nn

from gradwire._connection import Error

FORMAT = 1
INDEX = "state.json"


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> object: ...


class _Writer:
    """Turns nested values into JSON's, and collects the tensors among them."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._names: dict[object, str] = {}  # by view, so that a tied tensor is stored once
        self._addresses: set[int] = set()
        self._sources: list[Tensor] = []  # while they live, no other can have their address

    def _keep(self, tensor: Tensor, name: str) -> str:
        if tensor.layout != torch.strided:
            raise Error(f"{name} is a sparse tensor, which safetensors cannot hold")
        view = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if view in self._names and tensor.numel() > 0:
            return self._names[view]
        while name in self.tensors:
            name += "_"
        own = tensor.detach().cpu().contiguous()
        is_part = own.untyped_storage().nbytes() != own.nbytes
        self.tensors[name] = own.clone() if is_part or own.data_ptr() in self._addresses else own
        self._addresses.add(own.data_ptr())
        self._sources.append(tensor)
        self._names[view] = name
        return name

    def write(self, value: object, name: str) -> object:
        if isinstance(value, numpy.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, Tensor):
            return {"tensor": self._keep(value, name)}
        if isinstance(value, numpy.ndarray):
            return {
                "array": self._keep(torch.from_numpy(numpy.require(value, None, ["C", "W"])), name)
            }
        prefix = f"{name}." if name else ""
        if isinstance(value, list | tuple):
            items = [self.write(item, f"{prefix}{index}") for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, Mapping):
            pairs = [[self.write(k, name), self.write(v, f"{prefix}{k}")] for k, v in value.items()]
            return {"counter" if isinstance(value, Counter) else "dict": pairs}
        raise Error(
            f"{name} is a {type(value).__name__}, which only a pickle could hold: a state_dict may"
            " have tensors, arrays, numbers, strings, None, lists, tuples and dicts"
        )


def _read(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_read(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "float":
        return float(content)
    if kind in ("tensor", "array"):
        tensor = tensors[content].clone()
        return tensor if kind == "tensor" else tensor.numpy()
    items = _read(content, tensors)
    if kind == "tuple":
        return tuple(items)
    return Counter(dict(items)) if kind == "counter" else dict(items)


class State:
    """The model, the optimizer and any other objects, each part with a file for its tensors."""

    def __init__(
        self, model: nn.Module, optimizer: Stateful, others: Mapping[str, Stateful]
    ) -> None:
        for name, other in others.items():
            if not (hasattr(other, "state_dict") and hasattr(other, "load_state_dict")):
                raise Error(f"state[{name!r}] needs state_dict() and load_state_dict()")
        self._model, self._optimizer, self._others = model, optimizer, dict(others)

    def save(self) -> dict[str, bytes]:
        parts = {
            "model": self._model.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "state": {name: other.state_dict() for name, other in self._others.items()},
        }
        index: dict[str, object] = {"format": FORMAT}
        files = {}
        for part, content in parts.items():
            writer = _Writer()
            index[part] = writer.write(content, "")
            if writer.tensors or part != "state":
                files[f"{part}.safetensors"] = safetensors.torch.save(
                    writer.tensors, {"format": "pt"}
                )
        return {**files, INDEX: json.dumps(index).encode()}

    def load(self, file: Callable[[str], bytes | None]) -> None:
        index = json.loads(file(INDEX) or "{}")
        if index.get("format") != FORMAT:
            raise Error(f"the job's {INDEX} has format {index.get('format')}; this reads {FORMAT}")

        def part(name: str, content: bytes | None) -> Any:
            return _read(index[name], safetensors.torch.load(content) if content else {})

        others = part("state", file("state.safetensors"))
        if others.keys() != self._others.keys():
            raise Error(f"the job's state has {list(others)}, and this one {list(self._others)}")
        weights = self._model.state_dict()  # for the modules' versions, which it carries
        weights.clear()
        weights.update(part("model", file("model.safetensors")))
        self._model.load_state_dict(weights)
        if moments := file("optimizer.safetensors"):  # which final/ lacks
            self._optimizer.load_state_dict(part("optimizer", moments))
        for name, other in self._others.items():
            other.load_state_dict(others[name])
