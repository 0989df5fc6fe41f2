"""Loads a checkpoint of a program that has since been edited, and keeps the edits.

A state_dict holds settings as well as progress, so loading it would bring the old settings back.
The library lets a checkpoint with another description through only for on_change="continue".
"""

import copy
import dataclasses
import functools
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from gradwire._connection import Error
from gradwire._traits import Kind, Trait, shorten
from gradwire.torch import _description, _state
from gradwire.torch._description import FROZEN_TRAIT, Description, text_of
from gradwire.torch._parts import MAIN_OPTIMIZER, Parts, is_picked_up, label, with_children
from gradwire.torch._state import Files, Saved, State

# The endings of the settings from which a scheduler starts, such as `max_lr` and `base_momentum`.
_SCHEDULED = ("lr", "_momentum")


def _epoch_of(scheduler: LRScheduler) -> int:
    """A ChainedScheduler does not count, but those within it do."""
    return int(next(s.last_epoch for s in with_children(scheduler) if hasattr(s, "last_epoch")))


def _replay(targets: Mapping[LRScheduler, int]) -> None:
    """Steps each scheduler up to its epoch, in turns, as the loop would have."""
    firsts = {scheduler: _epoch_of(scheduler) for scheduler in targets}
    rounds = max((targets[each] - firsts[each] for each in targets), default=0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the optimizer has not been stepped
        for done in range(1, rounds + 1):
            for scheduler, first in firsts.items():
                if _epoch_of(scheduler) < first + (targets[scheduler] - first) * done // rounds:
                    scheduler.step()


class Continuation:
    def __init__(
        self,
        parts: Parts,
        state: State,
        description: Description,
        start: Files,
        checkpoint: Files,
        continues: bool,
        traits: Sequence[Trait],
        steps: int,
    ) -> None:
        self._parts, self._state, self._description = parts, state, description
        self._start_files, self._saved = start, state.read(checkpoint)
        metadata = json.loads(bytes(checkpoint("checkpoint.json") or b"{}"))
        self._step: int = metadata["step"]
        stored = map(Trait.from_checkpoint, metadata.get("description", ()))
        self._stored = {(trait.name, trait.scope): trait for trait in stored}
        self._is_described = bool(self._stored)
        if not self._is_described:
            self._infer_settings(continues)
        self._changed = {
            trait.name
            for traits in description.of_parts.values()
            for trait in traits
            if self._differs(trait)
        }
        self._has_other_frozen = any(self._differs(t) for t in traits if t.name == FROZEN_TRAIT)
        has_more_steps = steps > int(metadata.get("settings", {}).get("train.steps", steps))
        is_edited = any(self._differs(trait) for trait in traits if trait.kind is Kind.SETTING)
        self._stays_stopped = self._saved.is_stopped and not (has_more_steps or is_edited)
        self._fresh: set[str] = set()  # the parts that nothing in the checkpoint fits

    @functools.cached_property
    def _start(self) -> Saved:
        return self._state.read(self._start_files)

    def _infer_settings(self, continues: bool) -> None:
        """A checkpoint of format 1 has no description. The loop may have changed any setting of its
        optimizer but `initial_lr`, so only that shows an edit, unless the user declares one."""
        own = {trait.name: trait for trait in self._description.of_parts[MAIN_OPTIMIZER]}
        for index, group in enumerate((self._saved.optimizer or {}).get("param_groups", ())):
            for key in group.keys() if continues else group.keys() & {"initial_lr"}:
                name = _description.setting_trait(key, MAIN_OPTIMIZER, index)
                stored = self._stored[name, ""] = Trait(name, _description.text_of(group[key]))
                if not continues and not stored.matches(own.get(name, stored)):
                    raise Error(
                        f"{name} was {stored.value}, and is {own[name].value}. Undo that, take"
                        ' another name, delete the job, or pass on_change="continue"'
                    )

    def _differs(self, trait: Trait) -> bool:
        stored = self._stored.get((trait.name, trait.scope))
        return stored is not None and not stored.matches(trait)

    def _has_changed(self, trait_name: str) -> bool:
        return shorten(trait_name, 95) in self._changed

    def _is_edited(self, name: str) -> bool:
        traits = self._description.of_parts[name]
        return name in self._fresh or any(trait.name in self._changed for trait in traits)

    def _is_another(self, name: str) -> bool:
        names = _description.class_trait(name), _description.layout_trait(name)
        return any(map(self._has_changed, names))

    def _merged(self, saved: Any, start: Any, name: str) -> Any:
        """The saved values, but for those that the program now starts differently."""
        if self._has_changed(name):
            return start
        if not (isinstance(saved, dict) and isinstance(start, dict)):
            return saved
        shared = saved.keys() & start.keys()
        return start | saved | {k: self._merged(saved[k], start[k], f"{name}.{k}") for k in shared}

    def _choose(self) -> Saved:
        """Takes each part from the checkpoint if it fits, and else from the program's start."""
        saved, others = self._saved, {}
        for key, part in self._parts.state.items():
            name = label(key)
            if key not in saved.others and not self._is_described and not is_picked_up(key):
                raise Error(f"the job's state has {list(saved.others)}, and this one also {key!r}")
            if key not in saved.others or self._is_another(name):
                self._fresh.add(name)
                others[key] = self._start.others[key]
            elif self._is_edited(name) and not isinstance(part, Optimizer):
                others[key] = self._merged(saved.others[key], self._start.others[key], name)
            else:
                others[key] = saved.others[key]
        optimizer = saved.optimizer
        if self._is_another(MAIN_OPTIMIZER):
            self._fresh.add(MAIN_OPTIMIZER)
            optimizer = self._start.optimizer
        for name in self._fresh:
            saved.structure.get("groups", {}).pop(name, None)
        return dataclasses.replace(
            saved, optimizer=optimizer, others=others, is_stopped=self._stays_stopped
        )

    def _first_groups(self, name: str) -> list[dict[str, Any]]:
        keys = {label(key): key for key in self._parts.state}
        first = self._start.optimizer if name == MAIN_OPTIMIZER else self._start.others[keys[name]]
        groups: list[dict[str, Any]] = (first or {})["param_groups"]
        return groups

    def _saved_epoch(self, key: str) -> int:
        """A scheduler that the checkpoint lacks is taken to have stepped at every step."""
        saved = self._saved.others.get(key, {})
        while "last_epoch" not in saved and saved.get("_schedulers"):
            saved = saved["_schedulers"][0]
        return int(saved.get("last_epoch", self._step))

    def _set_edited(self, name: str, optimizer: Optimizer) -> set[str]:
        """Gives each edited setting its new value, and returns their keys."""
        firsts, edited = self._first_groups(name), set()
        for index, (group, first) in enumerate(zip(optimizer.param_groups, firsts, strict=False)):
            for key in first:
                trait = _description.setting_trait(key, name, index)
                if not self._has_changed(trait):
                    continue
                edited.add(key)
                # A group that the loop has added follows the first, unless it has its own value.
                shared = self._stored[shorten(trait, 95), ""].value, text_of(group.get(key))
                for added in optimizer.param_groups[len(firsts) :] if index == 0 else ():
                    if text_of(added.get(key)) in shared:
                        added[key] = copy.deepcopy(first[key])
                group[key] = copy.deepcopy(first[key])
        return edited

    def _update_optimizer(self, name: str, optimizer: Optimizer) -> None:
        """The saved rate stays unless its schedule was edited: a replay knows only schedulers that
        step by whole epochs, and nothing of what a plateau or the loop's body has done."""
        schedulers = {
            key: part
            for key, part in self._parts.state.items()
            if isinstance(part, LRScheduler)
            and not isinstance(part, ReduceLROnPlateau)
            and part.optimizer.param_groups is optimizer.param_groups  # or a wrapper of it
        }
        keys = [label(key) for key in schedulers]
        scheduled = self._stored.get((_description.setting_trait("initial_lr", name, 0), ""))
        was_unscheduled = bool(scheduled) and "initial_lr" not in self._first_groups(name)[0]
        rates = [group["lr"] for group in optimizer.param_groups]
        is_rescheduled = (
            any(key.endswith(_SCHEDULED) for key in self._set_edited(name, optimizer))
            or name in self._fresh
            or any(map(self._is_edited, keys))
        )
        if not (was_unscheduled or (schedulers and is_rescheduled)):
            return
        for group, first in zip(optimizer.param_groups, self._first_groups(name), strict=False):
            group.update({key: first[key] for key in first.keys() - {"params", "param_names"}})
        for key, scheduler in schedulers.items():
            _state.load_part(scheduler, self._start.others[key])
        _replay({scheduler: self._saved_epoch(key) for key, scheduler in schedulers.items()})
        is_guessed = not (self._is_described or self._changed)
        if is_guessed and rates != [group["lr"] for group in optimizer.param_groups]:
            raise Error(
                f"a scheduler of {name} was not in `state` when step {self._step} was saved, and"
                " stepping it that often does not give the saved rate: delete the job, or"
                " take another name"
            )

    @torch.no_grad()
    def _update_constants(self, first: Mapping[str, torch.Tensor]) -> None:
        """A frozen parameter or a buffer keeps its edit, unless the earlier run had changed it."""
        tensors = self._parts.parameters | self._parts.buffers()
        for names, (trait, *_) in self._description.constants:
            stored = self._stored.get((trait.name, trait.scope))
            if stored and names[0] in first:
                loaded = _description.values_trait("", "", [tensors[name] for name in names], "")
                for name in names if loaded.matches(stored) else ():
                    tensors[name].copy_(first[name])

    def load(self) -> None:
        constants = self._description.constants
        edited = [name for names, ts in constants if any(map(self._differs, ts)) for name in names]
        tensors = self._parts.parameters | self._parts.buffers()
        if edited or self._has_other_frozen:
            self._state.restore(self._start)
        first = {name: tensors[name].detach().to("cpu", copy=True) for name in edited}
        self._state.restore(self._choose())
        self._update_constants(first)
        for name, optimizer in self._parts.optimizers.items():
            self._update_optimizer(name, optimizer)
