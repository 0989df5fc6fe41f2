"""What an elastic program consists of: its modules, optimizers and schedulers, each by a name."""

import gc
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradwire._connection import Error
from gradwire.torch import _parameters

MAIN_OPTIMIZER = "the optimizer"

_Found = TypeVar("_Found")


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> object: ...


class Undescribed:
    """The base of a part whose starting values may differ between workers of one program."""


def label(name: str) -> str:
    """What an entry of `state` is called in messages."""
    if is_picked_up(name):
        return "the scheduler" if name == "(scheduler 1)" else f"the {name.strip('()')}"
    return f"state[{name}]"


def live_objects(kind: type[_Found]) -> list[_Found]:
    """All in this process. It goes by their types, since isinstance would run a proxy's code."""
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def _schedulers_of(optimizers: list[Optimizer]) -> list[LRScheduler]:
    """An optimizer does not know its schedulers. Each refers to it, itself or by its `__dict__`."""
    holders = gc.get_referrers(*optimizers)
    fields = [h for h in holders if type(h) is dict and h.keys() & {"last_epoch", "_schedulers"}]
    holders += gc.get_referrers(*fields) if fields else []
    found = {id(each): each for each in holders if issubclass(type(each), LRScheduler)}
    return [each for each in found.values() if getattr(each, "optimizer", None) in optimizers]


def with_children(scheduler: LRScheduler) -> Iterator[LRScheduler]:
    """A SequentialLR or a ChainedScheduler steps and saves the schedulers within it."""
    yield scheduler
    for child in getattr(scheduler, "_schedulers", ()):
        yield from with_children(child)


def leaves(value: object) -> Iterator[object]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    else:
        yield value


def is_picked_up(name: str) -> bool:
    return name.startswith("(scheduler ")


class Parts:
    """A tensor that has several names stands once, under the first."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, state: Mapping[str, Stateful]
    ) -> None:
        self.model, self.optimizer, self.state = model, optimizer, dict(state)
        self.roots: dict[str, nn.Module] = {"": model}
        """The outermost modules, by the prefix of the names within them."""
        self.optimizers = {MAIN_OPTIMIZER: optimizer}
        self.wrapped_optimizers: list[Optimizer] = []
        """Those that another object steps and saves."""
        loose: dict[str, Tensor] = {}
        for name, part in self.state.items():
            if isinstance(part, nn.Module):
                self.roots[f"{label(name)}."] = _parameters.uncompiled(part)
            elif isinstance(part, Optimizer):
                self.optimizers[label(name)] = part
            elif not isinstance(part, LRScheduler):
                loose |= self._look_inside(label(name), part)
        for known in self.optimizers.values():
            self.wrapped_optimizers += [v for v in vars(known).values() if isinstance(v, Optimizer)]
        self.modules = _unique(
            (f"{prefix}{name}".rstrip(".") or "the model", module)
            for prefix, root in self.roots.items()
            for name, module in root.named_modules()
        )
        named = [
            (prefix + name, parameter)
            for prefix, root in self.roots.items()
            for name, parameter in root.named_parameters()
        ]
        self.parameters: dict[str, Tensor] = _unique(iter([*named, *loose.items()]))
        self.names = {id(parameter): name for name, parameter in self.parameters.items()}
        self.check_optimizers()

    def _look_inside(self, owner: str, part: Stateful) -> dict[str, Tensor]:
        """Adds the modules that one of the program's own objects saves. Gives its parameters."""
        saved = {leaf.data_ptr() for leaf in leaves(part.state_dict()) if isinstance(leaf, Tensor)}
        loose = {}
        for key, member in getattr(part, "__dict__", {}).items():
            if isinstance(member, Optimizer):
                self.wrapped_optimizers.append(member)
            elif isinstance(member, nn.Module):
                if all(parameter.data_ptr() in saved for parameter in member.parameters()):
                    self.roots[f"{owner}.{key}."] = _parameters.uncompiled(member)
            elif isinstance(member, Tensor) and member.requires_grad and member.data_ptr() in saved:
                loose[f"{owner}.{key}"] = member
        return loose

    def check_optimizers(self) -> None:
        for name, optimizer in self.optimizers.items():
            for parameter in parameters_of(optimizer):
                if id(parameter) not in self.names:
                    raise Error(
                        f"{name} has a parameter that is not the model's, of the shape"
                        f" {list(parameter.shape)}: put a module that holds it in `state`"
                    )

    def pick_up_schedulers(self) -> None:
        """Adds those that drive one of the optimizers, but were left out of `state`."""
        optimizers = [*self.optimizers.values(), *self.wrapped_optimizers]
        attached = _schedulers_of(optimizers)
        covered = {id(part) for part in self.state.values()}
        covered |= {id(child) for each in attached for child in list(with_children(each))[1:]}

        def order(scheduler: LRScheduler) -> tuple[int, str, str]:
            """The same on every worker, which the order of objects in memory is not."""
            values = [v for v in leaves(scheduler.state_dict()) if isinstance(v, int | float | str)]
            return optimizers.index(scheduler.optimizer), type(scheduler).__name__, str(values)

        left_out = sorted((each for each in attached if id(each) not in covered), key=order)
        for number, scheduler in enumerate(left_out, 1):
            self.state[f"(scheduler {number})"] = scheduler

    def buffers(self) -> dict[str, Tensor]:
        """The persistent ones, as they are now."""
        return _unique(
            (name if owner == "the model" else f"{owner}.{name}", buffer)
            for owner, module in self.modules.items()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        )

    def place_of(self, buffer_name: str) -> tuple[dict[str, Tensor | None], str]:
        """The dictionary that holds a buffer, and its key there."""
        owner, _, key = buffer_name.rpartition(".")
        return self.modules[owner or "the model"]._buffers, key


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _unique(named: Iterator[tuple[str, _Found]]) -> dict[str, _Found]:
    first: dict[int, tuple[str, _Found]] = {}
    for name, value in named:
        first.setdefault(id(value), (name, value))
    return dict(first.values())
