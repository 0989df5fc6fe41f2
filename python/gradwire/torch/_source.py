"""A program's own code as flat lists of statements, with what their names stand for."""

import ast
import functools
import inspect
import linecache
import os
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType, MethodType

from torch import nn

from gradwire.torch._places import Place, attribute, item

_DEPTH = 6  # of the calls and aliases that are followed
_MUTATORS = {"append", "extend", "insert", "add", "update", "setdefault", "pop"}
_LIBRARIES = (sysconfig.get_path("stdlib"), os.path.dirname(os.path.dirname(__file__)))


@dataclass(eq=False)
class Statement:
    """One that assigns has a target. A `for` assigns its items, and an `if` only evaluates."""

    node: ast.AST
    target: ast.expr | None
    value: ast.expr
    guards: tuple[ast.expr, ...]
    """What decides whether it runs, and how often."""

    @functools.cached_property
    def subject(self) -> ast.expr | None:
        """What it assigns, or the container that it changes."""
        subject, called = self.target, getattr(self.value, "func", None)
        if subject is None and isinstance(called, ast.Attribute):
            is_changed = called.attr in _MUTATORS or called.attr.endswith("_")
            subject = called.value if is_changed else None
        while isinstance(subject, ast.Subscript) and not isinstance(_key(subject), str):
            subject = subject.value
        return subject

    @property
    def sets_anew(self) -> bool:
        return self.target is self.subject and not isinstance(self.node, ast.AugAssign)


def _key(node: ast.Subscript) -> object:
    return node.slice.value if isinstance(node.slice, ast.Constant) else None


def name_of(call: ast.AST) -> str:
    """The last part of the name of what is called, or nothing if it is no call."""
    called = getattr(call, "func", None)
    return getattr(called, "attr", "") or getattr(called, "id", "")


def _pairs(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Takes apart `a, b = c, d` and `for a, b in zip(c, d)`."""
    if not isinstance(target, ast.Tuple | ast.List):
        yield target, value
        return
    values = value.args if isinstance(value, ast.Call) and name_of(value) == "zip" else []
    values = value.elts if isinstance(value, ast.Tuple) else values
    for index, each in enumerate(target.elts):
        yield from _pairs(each, values[index] if len(values) == len(target.elts) else value)


def _parts_of(node: ast.stmt) -> Sequence[tuple[ast.expr | None, ast.expr | None]]:
    """The targets and values of a statement, without those of the statements within it."""
    match node:
        case ast.Assign():
            return [pair for target in node.targets for pair in _pairs(target, node.value)]
        case ast.AugAssign() | ast.AnnAssign():
            return [(node.target, node.value)]
        case ast.For():
            return list(_pairs(node.target, node.iter))
        case ast.With():
            return [(each.optional_vars, each.context_expr) for each in node.items]
        case ast.If() | ast.While():
            return [(None, node.test)]
        case ast.Match():
            return [(None, node.subject)]
        case ast.Expr() | ast.Return():
            return [(None, node.value)]
    return []


def flatten(block: Sequence[ast.AST], guards: tuple[ast.expr, ...] = ()) -> Iterator[Statement]:
    for node in block:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            continue
        parts = _parts_of(node) if isinstance(node, ast.stmt) else []
        own = [Statement(node, target, value, guards) for target, value in parts if value]
        for statement in own:
            for named in ast.walk(statement.value):
                if isinstance(named, ast.NamedExpr):
                    yield Statement(named, named.target, named.value, guards)
            yield statement
        tests = () if isinstance(node, ast.With) else tuple(each.value for each in own)
        kinds = ast.stmt | ast.ExceptHandler | ast.match_case
        within = [each for each in ast.iter_child_nodes(node) if isinstance(each, kinds)]
        yield from flatten(within, guards + tests)
        if isinstance(node, ast.If) and any(
            isinstance(each, ast.Continue | ast.Return) for each in within
        ):
            guards += tests  # all that follows depends on it too


class Sources:
    """The files that have been parsed. One without source, as for `python -c`, is empty."""

    def __init__(self, main: str) -> None:
        self._main = main
        self._nodes: dict[str, list[ast.AST]] = {}

    def nodes(self, filename: str) -> list[ast.AST]:
        if filename not in self._nodes:
            linecache.checkcache(filename)
            try:
                self._nodes[filename] = list(
                    ast.walk(ast.parse("".join(linecache.getlines(filename))))
                )
            except (SyntaxError, ValueError):  # it is being edited, or is a cell with magics
                self._nodes[filename] = []
        return self._nodes[filename]

    def definition(self, code: CodeType) -> ast.FunctionDef | ast.Lambda | None:
        """Only of a function that is the program's own, and not a library's."""
        file = code.co_filename
        is_installed = file.startswith(_LIBRARIES) or "-packages" + os.sep in file
        if is_installed and os.path.dirname(file) != os.path.dirname(self._main):
            return None
        found = [
            node
            for node in self.nodes(file)
            if isinstance(node, ast.FunctionDef | ast.Lambda)
            and min(n.lineno for n in (node, *getattr(node, "decorator_list", ())))
            == code.co_firstlineno
            and getattr(node, "name", "<lambda>") == code.co_name
        ]
        return found[0] if len(found) == 1 else None


class Scope:
    """The loop's body, or one call of a function."""

    def __init__(
        self, sources: Sources, statements: list[Statement], owner: CodeType | FunctionType
    ) -> None:
        self.sources, self.statements, self._owner = sources, statements, owner
        self.caller: tuple[Scope, Statement] | None = None
        self.arguments: dict[str, ast.expr] = {}
        """The caller's expressions, by the names of the parameters."""
        self.callees: dict[ast.AST, Scope] = {}
        self._given: dict[str, object] = {}  # `self`, defaults, and what a partial has bound
        self._definitions: dict[str, list[Statement]] = {}
        self.private: set[str] = set()
        """The names that do not outlive the call."""
        if isinstance(owner, FunctionType):
            self.private = {*owner.__code__.co_varnames, *owner.__code__.co_cellvars}
        for statement in statements:
            if statement.subject:
                self._definitions.setdefault(ast.unparse(statement.subject), []).append(statement)
            for node in ast.walk(statement.value):
                if isinstance(node, ast.comprehension):
                    self.private |= {n.id for n in ast.walk(node.target) if isinstance(n, ast.Name)}
                elif isinstance(node, ast.arg):
                    self.private.add(node.arg)

    def definitions(self, node: ast.AST) -> list[Statement]:
        is_named = isinstance(node, ast.Name | ast.Attribute | ast.Subscript)
        return self._definitions.get(ast.unparse(node), []) if is_named else []

    def reaching(self, node: ast.AST) -> list[Statement]:
        """The definitions that it may get its value from: no later ones, if an earlier sets it."""
        found, line = self.definitions(node), getattr(node, "lineno", 0)
        earlier = [each for each in found if getattr(each.node, "lineno", 0) <= line]
        is_set = any(each.sets_anew and getattr(each.node, "lineno", 0) < line for each in earlier)
        return earlier if is_set else found

    def assignments(self, node: ast.AST) -> list[Statement]:
        """Those that put another object in its place."""
        return [each for each in self.definitions(node) if each.target is each.subject]

    def place_of(self, node: ast.AST | None, depth: int = 0) -> Place | None:
        if isinstance(node, ast.Name) and node.id not in self.private:
            holder: object = self._owner
            if isinstance(holder, FunctionType):
                cells = zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True)
                holder = dict(cells).get(node.id, holder.__globals__)
            return Place(node.id, holder, node.id, is_variable=True)
        if isinstance(node, ast.Attribute | ast.Subscript):
            key = node.attr if isinstance(node, ast.Attribute) else _key(node)
            if isinstance(key, str) and (holder := self.look_up(node.value, depth)) is not None:
                return Place(ast.unparse(node), holder, key)
        return None

    def look_up(self, node: ast.AST, depth: int = 0) -> object:
        """The value of `clip`, `args.clip` or `config["clip"]` before the loop, or None."""
        match node:
            case ast.Name() if assignments := self.assignments(node):
                first, *others = assignments
                is_alias = not others and isinstance(first.node, ast.Assign) and depth < _DEPTH
                return self.look_up(first.value, depth + 1) if is_alias else None
            case ast.Name() if self.caller and node.id in self.arguments:
                return self.caller[0].look_up(self.arguments[node.id], depth)
            case ast.Name() if node.id in self.private:
                return self._given.get(node.id)
            case ast.Name():
                return (place := self.place_of(node)) and place.read()
            case ast.Attribute():
                owner = self.look_up(node.value, depth)
                return None if owner is None else attribute(owner, node.attr)
            case ast.Subscript():
                return item(self.look_up(node.value, depth), _key(node))
            case ast.Call(ast.Attribute(container, "get"), [ast.Constant(key), *_]):
                return item(self.look_up(container, depth), key)
        return None

    def follow_calls(self, depth: int = 0) -> None:
        for statement in self.statements if depth < _DEPTH else ():
            for call in ast.walk(statement.value):
                if isinstance(call, ast.Call) and call not in self.callees:
                    callee = scope_of(self.look_up(call.func), self.sources, call)
                    if callee and not any(callee._owner is each._owner for each in self._stack()):
                        callee.caller, self.callees[call] = (self, statement), callee
                        callee.follow_calls(depth + 1)

    def _stack(self) -> list["Scope"]:
        return [self, *(self.caller[0]._stack() if self.caller else ())]

    def walk(self) -> Iterator[tuple["Scope", Statement]]:
        """Its statements and those of the functions that it calls, in about the order they run."""
        pending = dict(self.callees)
        for statement in self.statements:
            for node in ast.walk(statement.value):
                if node in pending:
                    yield from pending.pop(node).walk()
            yield self, statement


def _function_of(value: object) -> tuple[object, tuple[object, ...], dict[str, object]]:
    """The function behind a callable, and the arguments that are bound to it."""
    if isinstance(value, functools.partial):
        function, first, keywords = _function_of(value.func)
        return function, first + value.args, keywords | value.keywords
    if isinstance(value, MethodType):
        return _function_of(value.__func__)[0], (value.__self__,), {}
    if wrapped := inspect.getattr_static(value, "__wrapped__", None):
        return _function_of(wrapped)
    call = None if isinstance(value, nn.Module | type) else attribute(value, "__call__")
    return _function_of(call) if isinstance(call, MethodType) else (value, (), {})


def scope_of(callee: object, sources: Sources, call: ast.Call | None = None) -> Scope | None:
    function, first, keywords = _function_of(callee)
    if not isinstance(function, FunctionType):
        return None
    if not (definition := sources.definition(function.__code__)):
        return None
    body = [ast.Return(definition.body)] if isinstance(definition, ast.Lambda) else definition.body
    scope = Scope(sources, list(flatten(body)), function)
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    defaults = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    scope._given = dict(defaults) | (function.__kwdefaults__ or {})
    scope._given |= dict(zip(names, first, strict=False)) | keywords
    if call:
        scope.arguments = dict(zip(names[len(first) :], call.args, strict=False))
        scope.arguments |= {each.arg: each.value for each in call.keywords if each.arg}
    return scope


def find_loop(frame: FrameType, sources: Sources) -> tuple[ast.For, Scope] | None:
    """The `for` in which that frame is asking for the next item."""
    for loop in sources.nodes(frame.f_code.co_filename):
        if isinstance(loop, ast.For) and loop.lineno <= frame.f_lineno <= (
            loop.iter.end_lineno or 0
        ):
            # What the loop assigns has no value before it, whatever an earlier loop has left.
            unknown = ast.Constant(None)
            heads = [Statement(loop, *pair, ()) for pair in _pairs(loop.target, unknown)]
            return loop, Scope(sources, [*heads, *flatten(loop.body)], frame.f_code)
    return None
