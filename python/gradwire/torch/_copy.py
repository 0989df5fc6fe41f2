"""A copy of a program's state on its own device, to which local steps go back."""

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire.torch._parts import Parts
from gradwire.torch._structure import Structure


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return copy.deepcopy({key: value for key, value in group.items() if key != "params"})


class Copy:
    """`skipped` has the ids of parameters that it leaves out.

    Unless it `is_whole`, it also leaves out the buffers, and the optimizers' state for each
    parameter.
    """

    def __init__(self, parts: Parts, skipped: Collection[int], is_whole: bool) -> None:
        self._parts, self._structure = parts, Structure(parts)
        optimizers = parts.optimizers.values()
        kept = [each for each in parts.parameters.values() if id(each) not in skipped]
        self._parameters = [(each, each.detach().clone()) for each in kept]
        self._groups = [[_settings_of(group) for group in each.param_groups] for each in optimizers]
        self._others = [
            (part, copy.deepcopy(part.state_dict()))
            for part in parts.state.values()
            if not isinstance(part, nn.Module | Optimizer)
        ]
        self._buffers: dict[str, Tensor] = {}
        self._states: list[tuple[Optimizer, dict[Tensor, Any]]] = []
        if is_whole:
            self._buffers = {name: each.detach().clone() for name, each in parts.buffers().items()}
            for each in optimizers:
                self._states.append((each, {p: copy.deepcopy(v) for p, v in each.state.items()}))

    @torch.no_grad()
    def restore(self) -> None:
        """A whole copy gives its tensors away, and can be restored only once."""
        self._structure.load({})
        for part, saved in self._others:
            part.load_state_dict(copy.deepcopy(saved))
        for parameter, values in self._parameters:
            parameter.copy_(values)
        for optimizer, groups in zip(self._parts.optimizers.values(), self._groups, strict=True):
            for group, settings in zip(optimizer.param_groups, groups, strict=True):
                for key in group.keys() - settings.keys() - {"params"}:
                    del group[key]
                for key, value in settings.items():
                    if isinstance(value, Tensor) and isinstance(group.get(key), Tensor):
                        group[key].copy_(value)
                    else:
                        group[key] = copy.deepcopy(value)
        for name, buffer in self._parts.buffers().items() if self._buffers else ():
            buffer.copy_(self._buffers[name])
        for optimizer, states in self._states:
            optimizer.state.clear()
            optimizer.state.update(states)
