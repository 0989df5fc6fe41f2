"""Saves what changes in a Trainer's callbacks, data set and collator, which have no state_dict."""

import copy
import itertools
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
from torch import Tensor, nn
from transformers.trainer_callback import ExportableState

from gradwire._connection import Error
from gradwire.torch._plain import on_devices_of
from gradwire.transformers._events import is_reporter

_NUMBERS = (type(None), int, float, numpy.number)


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, dict | list | tuple | deque):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _is_array(value: object) -> bool:
    is_numeric = isinstance(value, numpy.ndarray) and value.dtype.kind in "biuf"
    return is_numeric or (isinstance(value, Tensor) and not value.requires_grad)


def _stored(value: object) -> object:
    """With lists in the place of deques."""
    if isinstance(value, dict):
        return {key: _stored(item) for key, item in value.items()}
    if isinstance(value, list | deque):
        return [_stored(item) for item in value]
    return value


def _is_stateful(value: object) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def named_callbacks(trainer: Any) -> dict[str, Any]:
    """The program's own, by their class and a number."""
    named, seen = {}, Counter[str]()
    for callback in itertools.filterfalse(is_reporter, trainer.callback_handler.callbacks):
        seen[name := type(callback).__name__] += 1
        named[f"{name} {seen[name]}"] = callback
    return named


def callback_parts(trainer: Any) -> dict[str, Any]:
    """What callbacks hold that has a state_dict and is not the trainer's, such as an average."""
    taken = {id(trainer.optimizer), id(trainer.optimizer.optimizer), id(trainer.lr_scheduler)}
    taken |= {id(each) for each in (*trainer.model.modules(), *trainer.model.parameters())}
    parts = {}
    for owner, callback in named_callbacks(trainer).items():
        for name, value in vars(callback).items():
            modules = value.modules() if isinstance(value, nn.Module) else [value]
            if _is_stateful(value) and taken.isdisjoint(map(id, modules)):
                parts[f"{name} of {owner}"] = value
                taken.add(id(value))
    return parts


def check_callback_parts(trainer: Any, known: Mapping[str, Any]) -> None:
    for name, part in callback_parts(trainer).items():
        if known.get(name) is not part:
            raise Error(
                f"the {name} was made during training, and no other worker could load it: make it"
                " in on_train_begin, and copy values into it"
            )


class Attributes:
    """Those that an object exports; or else those that hold only numbers and tensors.

    Numbers that have not changed are settings, which may be the worker's own or have been edited,
    so they are left out.
    """

    def __init__(self, owner: object, has_containers: bool) -> None:
        """The containers of a data set are its data."""
        self._owner, self._has_containers = owner, has_containers
        present = self._present().items()
        plain = {k: v for k, v in present if not any(map(_is_array, _leaves(v)))}
        self._first = copy.deepcopy(plain)

    def _can_hold(self, value: object) -> bool:
        if not self._has_containers:
            return isinstance(value, _NUMBERS)
        return all(isinstance(each, _NUMBERS) or _is_array(each) for each in _leaves(value))

    def _present(self) -> dict[str, Any]:
        if isinstance(self._owner, ExportableState):
            return dict(self._owner.state().get("attributes", {}))
        fields = getattr(self._owner, "__dict__", {})
        return {name: value for name, value in fields.items() if self._can_hold(value)}

    def save(self) -> dict[str, Any]:
        return {
            name: _stored(value)
            for name, value in self._present().items()
            if any(map(_is_array, _leaves(value))) or value != self._first.get(name, self)
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        """An attribute that now holds something else, such as an open file, is left alone."""
        present, wanted = self._present(), copy.deepcopy(self._first) | dict(saved)
        for name in present.keys() - wanted.keys():
            delattr(self._owner, name)
        for name, given in wanted.items():
            held = present.get(name)
            value = on_devices_of(held, given)
            if isinstance(held, dict) and isinstance(value, dict):
                held.clear()
                held.update(value)
            elif isinstance(held, list | deque) and isinstance(value, list | deque):
                held.clear()
                held.extend(value)
            elif name in present or name in saved or not hasattr(self._owner, name):
                setattr(self._owner, name, value)
