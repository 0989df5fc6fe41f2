"""What the loop's body may change beside values, and no state_dict holds.

That is which parameters are frozen, which modules are in training mode, the layers' own numbers,
and the optimizers' groups. Only what differs from the start is saved.
"""

from typing import Any

from torch import nn

from gradwire.torch._parts import Parts


def constants_of(module: nn.Module) -> dict[str, float]:
    """The fractions that one of PyTorch's layers was made with, such as a dropout's `p`."""
    values = vars(module)
    keys = getattr(module, "__constants__", ())
    return {key: values[key] for key in keys if isinstance(values.get(key), float)}


class Structure:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._start = self._now()

    def _now(self) -> dict[str, dict[str, Any]]:
        parts = self._parts
        return {
            "requires_grad": {name: p.requires_grad for name, p in parts.parameters.items()},
            "modules": {
                name: {"training": module.training, **constants_of(module)}
                for name, module in parts.modules.items()
            },
            "groups": {
                name: [[parts.names[id(p)] for p in group["params"]] for group in each.param_groups]
                for name, each in parts.optimizers.items()
            },
        }

    def save(self) -> dict[str, dict[str, Any]]:
        now = self._now()
        changed = {
            section: _changes(self._start[section], values) for section, values in now.items()
        }
        changed["modules"] = {
            name: _changes(self._start["modules"][name], values)
            for name, values in changed["modules"].items()
        }
        return changed

    def load(self, saved: dict[str, dict[str, Any]]) -> None:
        """Before the optimizers are loaded, which need as many groups as they were saved with."""
        parts = self._parts
        for name, flag in self._start["requires_grad"].items():
            parts.parameters[name].requires_grad_(saved.get("requires_grad", {}).get(name, flag))
        for name, values in self._start["modules"].items():
            vars(parts.modules[name]).update(values | saved.get("modules", {}).get(name, {}))
        present = self._now()["groups"]
        for name, first in self._start["groups"].items():
            groups, optimizer = saved.get("groups", {}).get(name, first), parts.optimizers[name]
            if groups != present[name]:
                optimizer.param_groups[:] = [
                    {**optimizer.defaults, "params": [parts.parameters[each] for each in group]}
                    for group in groups
                ]


def _changes(start: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in now.items() if value != start.get(name)}
