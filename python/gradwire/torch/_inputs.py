"""Follows expressions back through variables, conditions and calls, to all that they depend on."""

import ast
import re
from collections import deque
from collections.abc import Iterable, Iterator

from gradwire.torch._description import text_of
from gradwire.torch._places import Place
from gradwire.torch._source import Scope, Statement, name_of

# The names of values that may differ from worker to worker.
OF_THE_WORKER = re.compile(r"local_rank|device|gpu|cuda|(\b|_)(rank|pid|workers?)$", re.IGNORECASE)

_Root = tuple[Scope, ast.AST]


def guards_of(scope: Scope, statement: Statement) -> Iterator[_Root]:
    yield from ((scope, guard) for guard in statement.guards)
    if scope.caller:
        yield from guards_of(*scope.caller)


def all_of(scope: Scope, statement: Statement) -> Iterator[_Root]:
    if isinstance(statement.node, ast.AugAssign):
        yield scope, statement.node.op
    yield scope, statement.value
    yield from guards_of(scope, statement)


def result_of(scope: Scope) -> Iterator[_Root]:
    for statement in scope.statements:
        if isinstance(statement.node, ast.Return):
            yield from all_of(scope, statement)


def _sources(scope: Scope, node: ast.AST) -> Iterator[_Root]:
    """What the value of an expression comes from."""
    if node in scope.callees:
        yield from result_of(scope.callees[node])
    elif isinstance(node, ast.Call) and name_of(node) in ("to", "cuda"):
        yield scope, node.func  # the device is the worker's own affair
    else:
        yield from ((scope, child) for child in ast.iter_child_nodes(node))
    for statement in scope.reaching(node):
        yield from all_of(scope, statement)
    if isinstance(node, ast.Name) and scope.caller and node.id in scope.arguments:
        yield scope.caller[0], scope.arguments[node.id]


def _is_incidental(node: ast.AST) -> bool:
    is_keyword = isinstance(node, ast.keyword) and OF_THE_WORKER.search(node.arg or "")
    return bool(is_keyword) or isinstance(node, ast.JoinedStr)


def is_of_this_call(scope: Scope, nodes: Iterable[ast.AST]) -> bool:
    """Whether they use a parameter or a local variable, and so may depend on the step."""
    names = {n.id for node in nodes for n in ast.walk(node) if isinstance(n, ast.Name)}
    return bool(names & scope.private - {"self"})


class Inputs:
    """All that some expressions depend on."""

    def __init__(self) -> None:
        self.values: dict[str, list[object]] = {}
        self.places: dict[object, Place] = {}
        self.code: list[str] = []
        """Their operators, literals and the names of what they call, but not of variables."""
        self.literals: set[str] = set()
        self._seen: set[_Root] = set()

    def add(self, roots: Iterable[_Root]) -> None:
        pending = deque(roots)
        while pending:
            scope, node = root = pending.popleft()
            if isinstance(node, ast.operator | ast.cmpop | ast.boolop | ast.unaryop):
                self.code.append(type(node).__name__)
            elif root not in self._seen and not _is_incidental(node):
                self._seen.add(root)
                self._note(scope, node)
                pending += _sources(scope, node)

    def _note(self, scope: Scope, node: ast.AST) -> None:
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
            self.code.append(text_of(node.value))
            self.literals.add(text_of(node.value))
        if isinstance(node, ast.Call) and node not in scope.callees:
            self.code.append(name_of(node))
        if isinstance(node, ast.Compare):  # the only use of a string that is surely no path
            for operand in (node.left, *node.comparators):
                if isinstance(value := scope.look_up(operand), str):
                    self.values.setdefault(ast.unparse(operand), []).append(value)
        place = scope.place_of(node)
        if place and type(place.holder).__name__ == "Elastic":
            return  # its `loss` is that of the step
        if place:
            self.places.setdefault(place.identity, place)
        is_passed = isinstance(node, ast.Name) and node.id in scope.arguments
        value = None if is_passed or scope.definitions(node) else scope.look_up(node)
        if value is not None and not isinstance(value, str):
            self.values.setdefault(ast.unparse(node), []).append(value)
