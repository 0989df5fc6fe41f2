"""A program's description: the traits of its model, optimizers, state and configuration."""

import argparse
import dataclasses
import enum
import hashlib
import inspect
import linecache
import math
import os
import re
import sys
import traceback
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from types import FunctionType
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradwire._connection import Error
from gradwire._traits import Kind, Trait, digest
from gradwire.torch import _generators, _sketch
from gradwire.torch._buffers import is_statistic
from gradwire.torch._constants import constant_buffers
from gradwire.torch._parts import Parts, Undescribed, label, leaves, with_children
from gradwire.torch._structure import constants_of

FROZEN_TRAIT = "the list of frozen parameters"

_GROUPS = 32
_EPOCHS_IN_A_SPAN = 4096  # at which a schedule's function is called
_TRAITS_IN_ALL = 640  # of those that are not sketches; the library takes 1,024 with them

# These choose how an optimizer computes, and may follow the worker's device.
_IMPLEMENTATION = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}


def text_of(value: object) -> str:
    """The same on every worker for the same value. A float may have come from another libm."""
    if isinstance(value, Tensor | numpy.ndarray | numpy.generic):
        is_scalar = math.prod(value.shape) == 1
        return text_of(value.item()) if is_scalar else f"a tensor of {list(value.shape)}"
    if isinstance(value, float):
        return f"{value:.12g}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{k}: {text_of(v)}" for k, v in value.items())) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(text_of, value))}]"
    if value is None or isinstance(value, int | str):
        return repr(value)
    return f"a {type(value).__name__}"


def _plain(value: object, name: str) -> object:
    """A configuration as dicts, lists and scalars."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, argparse.Namespace):
        value = vars(value)
    if isinstance(value, Tensor | numpy.ndarray | numpy.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item, f"{name}.{key}") for key, item in value.items()}
    if isinstance(value, Set):
        return sorted((_plain(item, name) for item in value), key=text_of)
    if isinstance(value, list | tuple | range):
        return [_plain(item, name) for item in value]
    if isinstance(value, os.PathLike | enum.Enum | torch.dtype | torch.device):
        return str(value)
    if value is None or isinstance(value, int | float | str):
        return value
    raise Error(
        f"{name} is a {type(value).__name__}, which cannot be compared between runs: `config` takes"
        " numbers, strings, paths and None, in dicts, lists, dataclasses or a Namespace"
    )


def _values(value: object, name: str) -> Iterator[Trait]:
    if isinstance(value, Mapping) and value and all(isinstance(key, str) for key in value):
        for key, item in value.items():
            yield from _values(item, f"{name}.{key}")
    else:
        yield Trait(name, text_of(value))


def _configuration(config: object) -> list[Trait]:
    values = [] if config is None else list(_values(_plain(config, "config"), "config"))
    keys = sorted(trait.name.removeprefix("config.") for trait in values)
    return [*values, Trait("the list of config's keys", ", ".join(keys) or "empty")]


def class_trait(name: str) -> str:
    return f"the class of {name}"


def layout_trait(name: str) -> str:
    return f"the layout of {name}"


def setting_trait(key: str, name: str, group: int) -> str:
    return f"{key} of {name}" + (f"'s group {group + 1}" if group else "")


def _optimizer(name: str, optimizer: Optimizer, parts: Parts) -> Iterator[Trait]:
    groups = [[parts.names[id(p)] for p in group["params"]] for group in optimizer.param_groups]
    sizes = " + ".join(str(len(group)) for group in groups)
    yield Trait(class_trait(name), type(optimizer).__name__)
    yield Trait(layout_trait(name), f"{sizes} parameters (#{digest(str(groups))})")
    for index, group in enumerate(optimizer.param_groups):
        for key in sorted(
            group.keys() - _IMPLEMENTATION, key=lambda key: (key != "initial_lr", key)
        ):
            yield Trait(setting_trait(key, name, index), text_of(group[key]))


def _schedule(name: str, scheduler: LRScheduler, steps: int) -> Iterator[Trait]:
    """A state_dict leaves out the functions of a LambdaLR, so their values stand in.

    The spans of epochs do not depend on `steps`, so that a longer run can be compared.
    """
    children = list(with_children(scheduler))
    functions = [function for each in children for function in getattr(each, "lr_lambdas", ())]
    epoch = 1
    while functions and epoch <= steps:
        with suppress(Exception):  # it may be stepped less often, and know no such epoch
            factors = [f"{float(function(epoch)):.9g}" for function in functions]
            yield Trait(f"the factor of {name} at epoch {epoch}", ", ".join(dict.fromkeys(factors)))
        span = range(epoch, epoch + -(-epoch // 2), 1 + epoch // (2 * _EPOCHS_IN_A_SPAN))
        rows = []
        with suppress(Exception):
            for each in span:
                rows.append([float(function(each)) for function in functions])
        if len(rows) > 1:
            title = f"the schedule of {name} from epoch {epoch} to {span[len(rows) - 1]}"
            yield values_trait(title, "its function gives other factors", [torch.tensor(rows)], "")
        epoch = span.stop


def _closures(name: str, part: object) -> Iterator[Trait]:
    """The fractions within its functions, such as the decay of an AveragedModel."""
    for key, member in getattr(part, "__dict__", {}).items():
        if isinstance(member, FunctionType):
            with suppress(TypeError, ValueError):  # it wraps no function, or a cell is empty
                outer = inspect.getclosurevars(inspect.unwrap(member)).nonlocals
                for variable, value in outer.items():
                    if isinstance(value, float):
                        yield Trait(f"{variable} in {name}.{key}", text_of(value))


def _shapes(tensors: Mapping[str, Tensor]) -> str:
    return str([(name, list(tensor.shape)) for name, tensor in tensors.items()])


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return {name: t for name, t in module.state_dict().items() if isinstance(t, Tensor)}


def _model(model: nn.Module) -> Iterator[Trait]:
    tensors = _tensors_of(model)
    names = f"{len(tensors)} names (#{digest(str(sorted(tensors)))})"
    for title, run in _sketch.in_groups(tensors, 2 * _GROUPS).items():
        shapes = ", ".join(str(list(tensors[name].shape)) for name in run)
        yield Trait(f"the shape of {title}", shapes, Kind.MODEL, scope=names)
    yield Trait("the list of the model's tensors", names, Kind.MODEL)
    types = sorted({str(tensor.dtype) for tensor in tensors.values()})
    yield Trait("the type of the model's tensors", ", ".join(types))


def _layers(parts: Parts) -> Iterator[Trait]:
    """Such as a dropout's rate, or a norm's momentum, which no gradient shows."""
    found: dict[str, list[str]] = {}
    for module in parts.modules.values():
        for key, value in constants_of(module).items():
            found.setdefault(f"{type(module).__name__}.{key}", []).append(text_of(value))
    for name, values in found.items():
        yield Trait(name, ", ".join(dict.fromkeys(values)))


def _part(name: str, part: Any, parts: Parts, steps: int) -> Iterator[Trait]:
    if isinstance(part, Optimizer):
        yield from _optimizer(name, part, parts)
    elif isinstance(part, nn.Module):
        tensors = _tensors_of(part)
        yield Trait(layout_trait(name), f"{len(tensors)} tensors (#{digest(_shapes(tensors))})")
        yield from _closures(name, part)
    else:
        yield Trait(class_trait(name), type(part).__name__)
        yield from () if isinstance(part, Undescribed) else _values(part.state_dict(), name)
    if isinstance(part, LRScheduler):
        yield from _schedule(name, part, steps)


def bytes_digest(tensors: list[Tensor]) -> str:
    hasher = hashlib.sha256()
    for tensor in tensors:
        hasher.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:16]


def values_trait(name: str, meaning: str, tensors: list[Tensor], scope: str) -> Trait:
    """Another instruction set may round seeded random numbers differently."""
    sketch = _sketch.sketch(tensors)
    if not all(map(math.isfinite, sketch)):  # a mask has infinities
        sketch = _sketch.sketch(tensor.float().nan_to_num(0, 0, 0) for tensor in tensors)
    share = 2e-3 if any(t.is_floating_point() and t.element_size() < 4 for t in tensors) else 1e-5
    return Trait(name, meaning, scope=scope, sketch=sketch, tolerance=share * math.hypot(*sketch))


def _size_of_weights(tensors: list[Tensor]) -> Trait:
    """Weights that were drawn anew in the same way have about the same sum of squares."""
    squares = fourth_powers = 0.0
    for tensor in tensors:
        squared = tensor.detach().float().square()
        squares += squared.sum().item()
        fourth_powers += squared.square_().sum().item()
    meaning = "they come from another model, or are drawn in another way"
    tolerance = 8 * math.sqrt(fourth_powers) + 1e-3 * squares
    name = "the size of the first weights"
    return Trait(name, meaning, Kind.START, sketch=(squares,), tolerance=tolerance)


def _is_written(number: int) -> bool:
    """On the command line, or in the source of a function that is running."""
    files = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)}
    texts = [*sys.argv, *("".join(linecache.getlines(file)) for file in files)]
    return any(re.search(rf"\b{number}\b", text.replace("_", "")) for text in texts)


class Seeding:
    """How PyTorch's generator stands once the program has made its first weights."""

    def __init__(self, device: torch.device) -> None:
        seed = torch.initial_seed()
        fresh = torch.Generator().manual_seed(seed).get_state()
        self.is_unused = torch.equal(fresh, torch.get_rng_state())
        self.scope = "no random numbers" if self.is_unused else f"seed {seed}"
        """The same for programs whose first weights must be the same."""
        if _generators.has_drawn_on_gpu(device):
            self.scope = f"seed {seed} on {torch.cuda.get_device_name(device)}"
        # A seed that a person chose is small or written down, unlike one from the clock.
        is_chosen = (seed < 2**24 and seed != os.getpid()) or _is_written(seed)
        self.traits = [Trait("PyTorch's seed", str(seed), Kind.START)] if is_chosen else []


class Description:
    """Of the program as it stands before its first step."""

    def __init__(self, parts: Parts, steps: int, seeding: Seeding, device: torch.device) -> None:
        self.of_parts = {
            name: list(_part(name, part, parts, steps))
            for name, part in [
                *parts.optimizers.items(),
                *((label(k), v) for k, v in parts.state.items()),
            ]
        }
        """The traits of the optimizer, and of each entry of `state`."""
        trained = {name: p for name, p in parts.parameters.items() if p.requires_grad}
        frozen = _without_copies(parts.parameters, trained)
        self.frozen = frozen
        """The parameters that the description identifies by their values."""
        self.variable = {name: p for name, p in parts.parameters.items() if name not in frozen}
        """The parameters that a program may leave unseeded."""
        self.constants: list[tuple[list[str], list[Trait]]] = []
        """Runs of frozen parameters and of buffers, each with the traits of its values."""
        self._describe_frozen(frozen, _generators.kind_of(device))
        self._describe_buffers(parts, seeding.scope)
        saved = sorted(self.of_parts)
        self._structure = [
            *_model(parts.model),
            Trait("the list of what is saved beside the model", ", ".join(saved)),
            Trait(FROZEN_TRAIT, f"{len(frozen)} names (#{digest(str(list(frozen)))})"),
            *_layers(parts),
        ]
        weights = list(self.variable.values())
        others = [
            leaf
            for part in parts.state.values()
            if not isinstance(part, nn.Module | Optimizer)
            for leaf in leaves(part.state_dict())
            if isinstance(leaf, Tensor) and leaf.is_floating_point()
        ]
        meaning = "they are loaded or drawn in another way, or PyTorch is seeded only afterwards"
        self._start = [
            *seeding.traits,
            values_trait("the set of first weights", meaning, weights + others, seeding.scope),
            _size_of_weights(weights),
        ]

    def _describe_frozen(self, frozen: Mapping[str, Tensor], kind: str) -> None:
        meaning = "it comes from another model, or is random and PyTorch was not seeded"
        for title, run in _sketch.in_groups(frozen, _GROUPS).items():
            tensors = [frozen[name] for name in run]
            name = f"the frozen parameter {title}"
            exact = Trait(f"the digest of {name}", bytes_digest(tensors), scope=kind)
            self.constants.append((run, [values_trait(name, meaning, tensors, ""), exact]))

    def _describe_buffers(self, parts: Parts, scope: str) -> None:
        buffers = {name: b for name, b in parts.buffers().items() if not is_statistic(name)}
        meaning = "it starts with other values"
        for title, run in _sketch.in_groups(buffers, _GROUPS).items():
            tensors = [buffers[name] for name in run]
            trait = values_trait(f"the buffer {title}", meaning, tensors, scope)
            self.constants.append((run, [trait]))
        constants = constant_buffers(parts)
        for title, run in _sketch.in_groups(constants, _GROUPS).items():
            tensors, scope = [constants[name] for name in run], f"constants {digest(str(run))}"
            trait = values_trait(f"the buffer {title}", meaning, tensors, scope)
            self.constants.append((run, [trait]))

    def traits(self, options: list[Trait], config: object, probe: list[Trait]) -> list[Trait]:
        """Those that name a cause come before those that only show an effect."""
        texts = [
            *options,
            *_configuration(config),
            *self._structure,
            *(trait for traits in self.of_parts.values() for trait in traits),
        ]
        kept = [t for i, t in enumerate(texts) if i < _TRAITS_IN_ALL or t.kind is not Kind.SETTING]
        if rest := [(t.name, t.value) for t in texts[_TRAITS_IN_ALL:] if t.kind is Kind.SETTING]:
            kept.append(Trait("the digest of the remaining settings", digest(str(sorted(rest)))))
        constants = [trait for _, traits in self.constants for trait in traits]
        return [trait for trait in (*kept, *constants, *self._start, *probe) if trait.is_finite]


def _without_copies(
    parameters: Mapping[str, Tensor], trained: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The frozen parameters, less those that begin as a copy of a trained one, as averages do."""
    frozen = {name: p for name, p in parameters.items() if name not in trained}
    shapes = {p.shape for p in frozen.values()} & {p.shape for p in trained.values()}
    sums = {(p.shape, _sketch.checksum(p)) for p in trained.values() if p.shape in shapes}
    return {
        name: p
        for name, p in frozen.items()
        if p.shape not in shapes or (p.shape, _sketch.checksum(p)) not in sums
    }
