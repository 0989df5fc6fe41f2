"""A program's state as files: its tensors in safetensors, and all the rest in JSON."""

import json
import math
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire._connection import Error
from gradwire.torch import _tensor_file
from gradwire.torch._frozen import Frozen
from gradwire.torch._parts import Stateful
from gradwire.torch._structure import Structure

FORMAT = 4
INDEX = "state.json"


Files = Callable[[str], bytes | memoryview | None]


def _view_of(tensor: Tensor) -> object:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class _Writer:
    """Turns nested values into JSON's, and collects the tensors among them."""

    def __init__(self, frozen: Mapping[str, Tensor]) -> None:
        """`frozen` has the parameters that are only named, since every worker has them."""
        self._frozen = {_view_of(each): name for name, each in frozen.items() if each.numel()}
        self.tensors: dict[str, Tensor] = {}
        self._names: dict[object, str] = {}  # by view, so that a tied tensor is stored once

    def _keep(self, tensor: Tensor, name: str) -> str:
        view = _view_of(tensor)
        if view in self._names and tensor.numel() > 0:
            return self._names[view]
        while name in self.tensors:
            name += "_"
        self.tensors[name] = tensor  # while it lives, no other can have its address
        self._names[view] = name
        return name

    def write(self, value: object, name: str) -> object:
        if isinstance(value, numpy.number | numpy.bool_):  # a float32 rounds as no float does
            return {"scalar": [value.dtype.name, self.write(value.item(), name)]}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, Tensor):
            if value.layout != torch.strided:
                raise Error(f"{name} is a sparse tensor, which safetensors cannot hold")
            if frozen := self._frozen.get(_view_of(value)):
                return {"frozen": frozen}
            kept = self._keep(value, name)
            if value.is_contiguous():
                return {"tensor": kept}
            # A fused optimizer takes its moments to lie like their parameter: channels last, say.
            order = sorted(range(value.dim()), key=value.stride().__getitem__, reverse=True)
            return {"permuted": [kept, order]}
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


class _Reader:
    """What was one tensor under two names is one again, or it would be saved differently."""

    def __init__(self, file: bytes | memoryview | None, frozen: Frozen) -> None:
        self._frozen = frozen
        self._stored = safetensors.torch.load(bytes(file)) if file else {}
        self._tensors: dict[str, Tensor] = {}

    def _tensor(self, name: str, order: Sequence[int] | None = None) -> Tensor:
        if name not in self._tensors:
            stored = self._stored.pop(name)
            layout = list(order or range(stored.dim()))
            own = torch.empty_permuted(stored.shape, layout, dtype=stored.dtype, device="cpu")
            self._tensors[name] = own.copy_(stored)
        return self._tensors[name]

    def read(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.read(item) for item in value]
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        content = self.read(content)
        match kind:
            case "float":
                return float(content)
            case "scalar":
                return numpy.dtype(content[0]).type(content[1])
            case "tensor":
                return self._tensor(content)
            case "frozen":
                return self._frozen.first_values(content)
            case "permuted":
                return self._tensor(*content)
            case "array":
                return self._tensor(content).numpy()
            case "tuple":
                return tuple(content)
            case "counter":
                return Counter(dict(content))
        return dict(content)


def load_part(target: Stateful, saved: Any) -> None:
    if isinstance(target, nn.Module) and isinstance(saved, dict):
        versions = getattr(target.state_dict(), "_metadata", None)
        saved = OrderedDict(saved)
        saved._metadata = versions  # without which a module takes it for an old format
    groups = target.param_groups if isinstance(target, Optimizer) else []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts")
        target.load_state_dict(saved)
    if isinstance(target, Optimizer):
        _undo_casts(target, saved)
        _keep_groups(target, groups)


def _keep_groups(optimizer: Optimizer, groups: list[dict[str, Any]]) -> None:
    """Loading makes new groups, but the program may set its rate through one that it holds."""
    is_wrapper = any(isinstance(member, Optimizer) for member in vars(optimizer).values())
    if optimizer.param_groups is not groups and not is_wrapper:  # which shares the inner one's
        for group, loaded in zip(groups, map(dict, optimizer.param_groups), strict=True):
            group.clear()
            group.update(loaded)
        optimizer.param_groups = groups


def _undo_casts(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    """Loading gives every tensor its parameter's type, which rounds fp32 state of a bf16 model."""
    live = optimizer.state_dict().get("state", {})  # whose values are the optimizer's own
    for index, entries in saved.get("state", {}).items():
        if isinstance(entries, dict) and index in live:
            for key, value in entries.items():
                cast = live[index].get(key)
                if torch.is_tensor(value) and torch.is_tensor(cast) and cast.dtype != value.dtype:
                    live[index][key] = value.to(cast.device)


@dataclass
class Saved:
    """The state_dicts that a state's files hold."""

    model: dict[str, Any]
    optimizer: dict[str, Any] | None  # which final/ lacks
    others: dict[str, Any]
    structure: dict[str, Any]
    is_stopped: bool
    outer_momentum: dict[str, Tensor]


class State:
    """The model, the optimizer and any other objects, each part with a file for its tensors."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Stateful,
        others: Mapping[str, Stateful],
        structure: Structure | None = None,
        frozen: Frozen | None = None,
    ) -> None:
        self._model, self._optimizer, self._others = model, optimizer, dict(others)
        self._structure, self._frozen = structure, frozen or Frozen({}, {})
        self.is_stopped = False
        """Whether the program has ended the job at this state."""
        self.outer_momentum: dict[str, Tensor] = {}
        """With local steps, by the parameter's name. It lies in the optimizer's file."""

    def save(self, has_whole_model: bool = False) -> dict[str, memoryview]:
        """The whole model has its frozen parameters too."""
        index, tensors = self._gather(has_whole_model)
        files = {name: _tensor_file.write(each) for name, each in tensors.items()}
        return {**files, INDEX: memoryview(bytearray(json.dumps(index).encode()))}

    def show(self) -> dict[str, list[memoryview]]:
        """The tensor files of `save` in parts, which are valid until the state changes."""
        return {name: _tensor_file.parts(each) for name, each in self._gather(False)[1].items()}

    def _gather(
        self, has_whole_model: bool
    ) -> tuple[dict[str, object], dict[str, dict[str, Tensor]]]:
        """The index, and the tensors of each file."""
        parts = {
            "model": self._model.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "state": {name: other.state_dict() for name, other in self._others.items()},
        }
        index: dict[str, object] = {"format": FORMAT}
        if self._structure:
            index["structure"] = self._structure.save()
        if self.is_stopped:
            index["stopped"] = True
        files, frozen = {}, self._frozen.unchanged()
        for part, content in parts.items():
            writer = _Writer({} if has_whole_model and part == "model" else frozen)
            index[part] = writer.write(content, "")
            if part == "optimizer" and self.outer_momentum:
                outer = dict(sorted(self.outer_momentum.items()))
                index["outer_momentum"] = writer.write(outer, "outer_momentum")
            if writer.tensors or part != "state":
                files[f"{part}.safetensors"] = writer.tensors
        return index, files

    def read(self, file: Files) -> Saved:
        index = json.loads(bytes(file(INDEX) or b"{}"))
        if index.get("format") not in range(1, FORMAT + 1):
            raise Error(f"the job's {INDEX} has format {index.get('format')}; this reads {FORMAT}")
        moments = file("optimizer.safetensors")
        of_optimizer = _Reader(moments, self._frozen)
        return Saved(
            _Reader(file("model.safetensors"), self._frozen).read(index["model"]),
            of_optimizer.read(index["optimizer"]) if moments else None,
            _Reader(file("state.safetensors"), self._frozen).read(index["state"]),
            index.get("structure", {}),  # format 1 has none
            index.get("stopped", False),
            of_optimizer.read(index.get("outer_momentum", {"dict": []})) if moments else {},
        )

    def load(self, file: Files) -> None:
        self.restore(self.read(file))

    def restore(self, saved: Saved) -> None:
        if saved.others.keys() != self._others.keys():
            raise Error(
                f"the job's state has {list(saved.others)}, and this one {list(self._others)}"
            )
        if self._structure:
            self._structure.load(saved.structure)
        self.is_stopped = saved.is_stopped
        self.outer_momentum.clear()
        self.outer_momentum.update(saved.outer_momentum)
        load_part(self._model, saved.model)
        if saved.optimizer is not None:
            load_part(self._optimizer, saved.optimizer)
        for name, other in self._others.items():
            load_part(other, saved.others[name])
