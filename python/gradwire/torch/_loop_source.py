"""What the source of the loop's body and of `loss_of` shows, and the probe cannot.

It finds the statements that change the training state, and follows them back through variables,
conditions and the program's own functions. What only prints or logs is never reached.
"""

import ast
import inspect
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

from gradwire._traits import Kind, Trait, digest
from gradwire.torch import _parameters
from gradwire.torch._description import values_trait
from gradwire.torch._inputs import (
    OF_THE_WORKER,
    Inputs,
    all_of,
    guards_of,
    is_of_this_call,
    result_of,
)
from gradwire.torch._leaving import Loop
from gradwire.torch._outside import Variables
from gradwire.torch._parts import Parts, leaves
from gradwire.torch._places import Place, attribute
from gradwire.torch._plain import holders_of
from gradwire.torch._source import Scope, Sources, Statement, find_loop, name_of, scope_of

_VALUES = 32  # of each kind, that become traits
_TABLE_LIMIT = 2**21
_ACCUMULATING = re.compile(r"update|update_parameters|(_foreach_)?(lerp|mul|add)_")
_CHANGING = re.compile(r"step|update|update_parameters|load_state_dict|add_param_group|\w*[^_]_")
_SETTING = re.compile(r"requires_grad_?|add_param_group")


def _origins(scope: Scope, node: ast.AST, depth: int = 0) -> Iterator[tuple[ast.AST, object]]:
    """The objects that an expression is a piece of, from the innermost, each with its source."""
    if depth > 12:
        return
    if (value := scope.look_up(node)) is not None:
        yield node, value
    if isinstance(node, ast.Attribute | ast.Subscript):
        yield from _origins(scope, node.value, depth + 1)
    elif isinstance(node, ast.IfExp):
        yield from _origins(scope, node.body, depth + 1)
    elif isinstance(node, ast.Name) and scope.caller and node.id in scope.arguments:
        yield from _origins(scope.caller[0], scope.arguments[node.id], depth + 1)
    settings = [each for each in scope.reaching(node) if each.sets_anew]
    for statement in settings[-1:] if isinstance(node, ast.Name) else ():
        source = statement.value
        if isinstance(statement.node, ast.For):
            source = _collection(source)
        yield from _origins(scope, source, depth + 1)


def _collection(node: ast.expr) -> ast.expr:
    """The `model` in `enumerate(model.parameters())`, and the `first` in `(first, second)`."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return _collection(node.func.value)
    members = getattr(node, "args", None) or getattr(node, "elts", None)
    return _collection(members[0]) if isinstance(members, list) else node


def _changes(scope: Scope, statement: Statement) -> Iterator[tuple[ast.expr, str, ast.expr]]:
    """What it may change, by which method or attribute, and with what."""
    target = statement.target
    if isinstance(target, ast.Attribute | ast.Subscript):
        yield target.value, getattr(target, "attr", ""), statement.value
    elif target and isinstance(statement.node, ast.AugAssign):
        is_item = any(isinstance(each.node, ast.For) for each in scope.assignments(target))
        if is_item:  # as in `parameter -= rate * parameter.grad`
            yield target, "", statement.value
    for call in ast.walk(statement.value):
        if not isinstance(call, ast.Call) or call in scope.callees:
            continue
        if isinstance(call.func, ast.Attribute) and _CHANGING.fullmatch(call.func.attr):
            is_function = call.args and inspect.ismodule(scope.look_up(call.func.value))
            yield _collection(call.args[0]) if is_function else call.func.value, name_of(call), call


def _is_clipping(call: ast.Call) -> bool:
    """With no limit, it only measures the norm for a log."""
    if not name_of(call).startswith("clip_grad_"):
        return False
    limits = [*call.args[1:], *(each.value for each in call.keywords if each.arg == "max_norm")]
    return not (limits and re.search(r"\binf\b", ast.unparse(limits[0])))


def _is_stop(scope: Scope, call: ast.AST) -> bool:
    is_named = isinstance(call, ast.Call) and name_of(call) == "stop"
    owner = getattr(getattr(call, "func", None), "value", None) if is_named else None
    return owner is not None and type(scope.look_up(owner)).__name__ == "Elastic"


def _is_counter(statement: Statement) -> bool:
    """Its target's new value depends on the old one, as that of a count or a record does."""
    ordering = ast.Lt | ast.Gt | ast.LtE | ast.GtE
    comparisons = [
        node
        for guard in statement.guards
        for node in ast.walk(guard)
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ordering)
    ]
    target = statement.target and ast.unparse(statement.target)
    return isinstance(statement.node, ast.AugAssign) or any(
        isinstance(node, type(statement.target)) and ast.unparse(node) == target
        for root in (statement.value, *comparisons)
        for node in ast.walk(root)
    )


class Reading:
    """Of the program before its first step. `loss_of` counts only if it must be reproducible."""

    def __init__(
        self, frame: FrameType | None, loss_of: object, parts: Parts, is_reproducible: bool
    ) -> None:
        """`frame` asks for the next step."""
        self._parts = parts
        groups = [group for each in parts.optimizers.values() for group in each.param_groups]
        self._setters = {id(each) for each in (*groups, *parts.wrapped_optimizers)}
        self._owned = self._setters | {
            id(each)
            for table in (parts.modules, parts.parameters, parts.optimizers, parts.state)
            for each in table.values()
        }
        self._owned |= {id(held) for each in parts.state.values() for held in holders_of(each)}
        self._settings, self._updates, self._loss = Inputs(), Inputs(), Inputs()
        self._stopping = Inputs()
        self.loop: Loop | None = None
        self._stores: dict[object, tuple[Place, bool]] = {}  # each with whether it counts on
        self._modules: dict[int, tuple[Place, bool]] = {}  # each with whether it accumulates
        self._assigned: set[str] = set()
        self.variables = Variables()
        sources = Sources(frame.f_code.co_filename if frame else "")
        scope, found = scope_of(loss_of, sources), frame and find_loop(frame, sources)
        self._has_loss, self._has_body = bool(scope), bool(found)
        if scope:
            self._read(scope, is_body=False)
            if is_reproducible:
                self._loss.add(result_of(scope))
                self._find_caches(scope)
        if frame and found:
            self.loop = Loop(frame.f_code, found[0])
            self._read_body(*found)
        self._find_carried()

    def _read_body(self, loop: ast.For, scope: Scope) -> None:
        self._assigned = {s.target.id for s in scope.statements if isinstance(s.target, ast.Name)}
        is_counted = name_of(loop.iter) == "enumerate"  # which starts anew on each worker
        if is_counted and (index := scope.place_of(scope.statements[0].target)):
            self._stores[index.identity] = index, True
        self._read(scope, is_body=True)

    def _read(self, root: Scope, is_body: bool) -> None:
        root.follow_calls()
        for scope, statement in root.walk():
            if place := scope.place_of(statement.target):
                counts = _is_counter(statement) and not self._is_deep_in_state(
                    scope, statement, place
                )
                self._stores.setdefault(place.identity, (place, counts))
            for call in ast.walk(statement.value):
                if isinstance(call, ast.Call) and _is_clipping(call):
                    self._settings.add((scope, each) for each in (*call.args[1:], *call.keywords))
                    self._settings.add(guards_of(scope, statement))
                elif name_of(call) == "backward" and is_body:
                    self._updates.add([(scope, call)])
                elif name_of(call) in ("train", "eval") and is_body:
                    self._note_update(scope, statement)
                elif is_body and _is_stop(scope, call):
                    self._stopping.add(guards_of(scope, statement))
            for changed, how, value in _changes(scope, statement):
                self._read_change(scope, statement, changed, how, value, is_body)

    def _note_update(self, scope: Scope, statement: Statement) -> None:
        while scope.caller:
            scope, statement = scope.caller
        if self.loop:
            self.loop.note_update(statement.value)

    def _is_deep_in_state(self, scope: Scope, statement: Statement, place: Place) -> bool:
        """Loading may replace what holds it, and the old holder would then seem not to be saved."""
        if place.is_variable or not statement.target or id(place.holder) in self._owned:
            return id(place.holder) in self._setters
        owners = [each for _, each in _origins(scope, statement.target) if id(each) in self._owned]
        return bool(owners) and not isinstance(owners[0], nn.Module)

    def _read_change(
        self,
        scope: Scope,
        statement: Statement,
        changed: ast.expr,
        how: str,
        value: ast.expr,
        is_body: bool,
    ) -> None:
        origins = [
            (node, _parameters.uncompiled(each) if isinstance(each, nn.Module) else each)
            for node, each in _origins(scope, changed)
        ]
        owner = next((each for _, each in origins if id(each) in self._owned), None)
        if owner is None:
            modules = [pair for pair in origins if isinstance(pair[1], nn.Module)]
            if modules and is_body:
                node, module = modules[-1]
                place = Place(ast.unparse(node), {"": module}, "")
                self._modules.setdefault(id(module), (place, bool(_ACCUMULATING.fullmatch(how))))
            return
        if is_body:
            self._note_update(scope, statement)
        is_setting = bool(_SETTING.fullmatch(how)) or (
            how != "step"
            if isinstance(owner, Optimizer) or id(owner) in self._setters
            else isinstance(owner, LRScheduler)
        )
        if how.startswith("clip_grad_") or not (is_setting or is_body):
            return
        inputs = self._settings if is_setting else self._updates
        own = scope.place_of(statement.target)
        is_unread = own and own.identity not in inputs.places
        is_whole = value is statement.value
        inputs.add(
            all_of(scope, statement) if is_whole else [(scope, value), *guards_of(scope, statement)]
        )
        if own and is_unread:  # a tally that only feeds itself does no harm
            inputs.places.pop(own.identity, None)

    def _find_caches(self, root: Scope) -> None:
        """What `loss_of` keeps from call to call, if it fills some of that only at some steps."""
        places, is_conditional = {}, False
        for scope, statement in root.walk():
            if place := scope.place_of(statement.subject):
                places[place.identity] = place
                is_conditional |= any(
                    is_of_this_call(outer, [guard]) for outer, guard in guards_of(scope, statement)
                )
            for call in ast.walk(statement.value):
                if isinstance(call, ast.Call) and is_of_this_call(scope, call.args):
                    function = scope.look_up(call.func) if call in scope.callees else None
                    if attribute(function, "cache_clear"):
                        self.variables.memoized[ast.unparse(call.func)] = function
            if isinstance(statement.node, ast.While):
                return  # it may be reading ahead to its step, which gives the same on any worker
        self.variables.caches = list(places.values()) if is_conditional else []

    def _find_carried(self) -> None:
        read = self._settings.places | self._updates.places | self._loss.places
        read |= self._stopping.places
        read_by_loss = {id(each) for values in self._loss.values.values() for each in values}
        self.variables.carried = [
            *(place for key, (place, counts) in self._stores.items() if counts and key in read),
            *(place for key, (place, sums) in self._modules.items() if sums or key in read_by_loss),
        ]
        self.variables.read = [
            *(
                place
                for key, place in self._loss.places.items()
                if key in self._stores or not isinstance(place.read(), int | float)
            ),
            *(p for p, _ in self._stores.values() if isinstance(p.holder, nn.Module)),
        ]

    def _values(self, inputs: Inputs, kind: Kind, user: str) -> list[Trait]:
        traits = []
        for name, values in sorted(inputs.values.items()):
            if name in self._assigned or OF_THE_WORKER.search(name):
                continue
            title, value = f"{name}, which {user} uses,", values[0]
            if inputs is self._loss and isinstance(value, bool | str):
                continue  # such as whether this worker's device has bf16
            if inputs is self._stopping and isinstance(value, int | float) and abs(value) > 1e9:
                continue  # such as the time at which this worker began
            if isinstance(value, float | numpy.floating) and _may_be_rounded(float(value)):
                if inputs is self._stopping:
                    continue  # likewise, by another clock
                tolerance = 1e-4 * abs(float(value)) + (1e-6 if inputs is self._loss else 0)
                traits.append(
                    Trait(title, f"about {value:.5g}", kind, "", (float(value),), tolerance)
                )
            elif isinstance(value, int | float | str | numpy.number):
                traits.append(Trait(title, ", ".join(dict.fromkeys(map(str, values))), kind))
            elif id(value) in self._owned:
                continue
            elif inputs is self._settings and (table := _table(value)) is not None:
                traits.append(values_trait(title, "it holds other numbers", [table], ""))
            elif inputs is self._loss and (size := _size(value)):
                traits.append(Trait(f"the size of {title}", size, kind))
        return traits[:_VALUES]

    def traits(self) -> list[Trait]:
        """What sets a rate, clips or freezes always counts, and the rest for a finished job."""
        setting, updating = (digest(str(each.code)) for each in (self._settings, self._updates))
        numbers = ", ".join(sorted(self._loss.literals)) or "empty"
        of_body = [
            Trait("the digest of the code that sets a rate, clips or freezes", setting),
            Trait("the digest of the code that updates the state", updating, Kind.RESULT),
        ]
        if self._stopping.code:
            stopping = digest(str(self._stopping.code))
            of_body.append(Trait("the digest of the code that stops", stopping, Kind.RESULT))
        of_loss = [Trait("the list of numbers in the code of loss_of", numbers, Kind.RESULT)]
        return [
            *self._values(self._settings, Kind.SETTING, "the loop"),
            *self._values(self._updates, Kind.RESULT, "the loop's update"),
            *self._values(self._stopping, Kind.RESULT, "the loop's stop"),
            *self._values(self._loss, Kind.RESULT, "loss_of"),
            *(of_body if self._has_body else ()),
            *(of_loss if self._has_loss else ()),
        ]


def _may_be_rounded(number: float) -> bool:
    """One of many digits was computed, and other hardware may give other last ones."""
    return math.isfinite(number) and float(f"{number:.6g}") != number


def _table(value: object) -> Tensor | None:
    """The numbers of a schedule or of a list of milestones. An array of integers may be data."""
    if isinstance(value, Tensor | numpy.ndarray) and value.ndim == 1:
        limit = _TABLE_LIMIT if "float" in str(value.dtype) else _VALUES
        value = value.tolist() if len(value) <= limit else None
    if not isinstance(value, dict | set | list | tuple | range) or len(value) > _TABLE_LIMIT:
        return None
    rows = list(value.items() if isinstance(value, dict) else value)
    if not all(isinstance(number, int | float | numpy.number) for number in leaves(rows)):
        return None
    numbers = list(leaves(sorted(rows) if isinstance(value, set) else rows))
    return torch.tensor(numbers, dtype=torch.float64)


def _size(value: object) -> str | None:
    if isinstance(value, Tensor | numpy.ndarray):
        return str(list(value.shape))
    if isinstance(value, list | tuple | range | Dataset):
        with suppress(Exception):  # a stream has no length
            return str(len(value))  # type: ignore[arg-type]
    return None
