"""A program's variables and attributes, read without running any of its code."""

import inspect
import traceback
from collections import namedtuple
from contextlib import suppress
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType

from torch import nn

_FIELDS = (MemberDescriptorType, type(namedtuple("Pair", "first").first))  # type: ignore[attr-defined]


def attribute(owner: object, name: str) -> object:
    """None if there is none, or if only a property or `__getattr__` could tell."""
    fields = getattr(owner, "__dict__", {}) if isinstance(owner, nn.Module) else {}
    for table in ("_modules", "_parameters", "_buffers"):
        if name in fields.get(table, ()):
            return fields[table][name]
    value = inspect.getattr_static(owner, name, None)
    if isinstance(value, staticmethod):
        return value.__func__
    if isinstance(value, _FIELDS):
        return getattr(owner, name, None)
    if isinstance(value, FunctionType) and value is inspect.getattr_static(type(owner), name, None):
        return MethodType(value, owner)
    return item(owner, name) if value is None else value  # a configuration may allow both forms


def item(owner: object, key: object) -> object:
    if isinstance(owner, nn.Sequential | nn.ModuleList):
        owner = list(owner._modules.values())
    if isinstance(owner, list | tuple) and isinstance(key, int):
        return owner[key] if -len(owner) <= key < len(owner) else None
    if isinstance(owner, nn.ModuleDict):
        owner = owner._modules
    return dict.get(owner, key) if isinstance(owner, dict) else None


@dataclass(eq=False)
class Place:
    """Where a value stays from one step to the next."""

    name: str
    """As the source has it."""
    holder: object
    """An object, a dict, a closure's cell, or the code of the function that runs the loop."""
    key: str
    is_variable: bool = False

    @property
    def identity(self) -> object:
        """A variable is the same in the function that has it and in those within that."""
        return self.key if self.is_variable else (id(self.holder), self.key)

    def read(self) -> object:
        if isinstance(self.holder, CellType):
            with suppress(ValueError):  # it is empty
                return self.holder.cell_contents
            return None
        if isinstance(self.holder, CodeType):
            return _variable(self.holder, self.key)
        if isinstance(self.holder, dict):
            return item(self.holder, self.key)
        return attribute(self.holder, self.key)


def _variable(code: CodeType, name: str) -> object:
    """The frame is sought each time. Holding it would keep alive a loop that has been left."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is code:
            return frame.f_locals.get(name, frame.f_globals.get(name))
    return None
