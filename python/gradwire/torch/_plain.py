"""Lets `state` hold plain values, such as the best loss so far."""

import argparse
import dataclasses
import itertools
from collections import deque
from collections.abc import Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import numpy
from torch import Tensor

from gradwire._connection import Error
from gradwire.torch._parts import Stateful

_VALUES = (type(None), int, float, str, numpy.number, tuple, list, dict)


def _is_record(value: object) -> bool:
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    is_known = is_dataclass or isinstance(value, SimpleNamespace | argparse.Namespace)
    return is_known and hasattr(value, "__dict__")


def on_devices_of(present: object, loaded: Any) -> Any:
    """Loaded tensors are on the CPU. Each goes where the one is whose place it takes."""
    if isinstance(present, Tensor) and isinstance(loaded, Tensor):
        return loaded.to(present.device)
    if isinstance(present, dict) and type(loaded) is dict:
        return {key: on_devices_of(present.get(key), item) for key, item in loaded.items()}
    if isinstance(present, list | tuple | deque) and type(loaded) in (list, tuple) and present:
        models = itertools.chain(present, itertools.repeat(present[-1]))  # it may have grown
        return type(loaded)(map(on_devices_of, models, loaded))
    return loaded


class Value:
    """An entry of `state`. A container is loaded in place, since the program may refer to it."""

    def __init__(self, state: MutableMapping[str, Any], name: str) -> None:
        self.state, self._name = state, name

    @property
    def present(self) -> Any:
        return self.state[self._name]

    def state_dict(self) -> dict[str, Any]:
        return {"value": vars(self.present) if _is_record(self.present) else self.present}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        present, value = self.state_dict()["value"], saved["value"]
        value = on_devices_of(present, value)
        if isinstance(present, dict) and isinstance(value, dict):
            present.clear()
            present.update(value)
        elif isinstance(present, list) and isinstance(value, list):
            present[:] = value
        else:
            self.state[self._name] = value


def parts_of(state: MutableMapping[str, Any]) -> dict[str, Stateful]:
    parts: dict[str, Stateful] = {}
    for name, value in state.items():
        if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
            parts[name] = value
        elif isinstance(value, _VALUES) or _is_record(value):
            parts[name] = Value(state, name)
        else:
            raise Error(
                f"state[{name!r}] needs state_dict() and load_state_dict(), unless it is a number,"
                " a string, a list, a dict, a dataclass or a namespace"
            )
    return parts


def holders_of(part: Stateful) -> list[object]:
    """The objects through which a program changes a plain value."""
    if not isinstance(part, Value):
        return []
    is_container = isinstance(part.present, list | dict) or _is_record(part.present)
    return [part.state, part.present] if is_container else [part.state]
