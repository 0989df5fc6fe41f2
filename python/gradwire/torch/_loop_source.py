"""Traits of the loop's body, from its source: the probe cannot run the body."""

import ast
import inspect
import linecache
from collections.abc import Iterator, Mapping
from types import FrameType, FunctionType

from gradwire._traits import Kind, Trait, digest


def _parse(filename: str) -> ast.AST:
    """An empty tree if there is no source, as for `python -c`."""
    linecache.checkcache(filename)
    try:
        return ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):  # it is being edited, or is a notebook's cell with magics
        return ast.Module([], [])


def _assignments(loop: ast.For) -> Iterator[tuple[ast.expr, ast.expr]]:
    for node in ast.walk(loop):
        if isinstance(node, ast.Assign):
            yield from ((target, node.value) for target in node.targets)
        elif isinstance(node, ast.AugAssign):
            yield node.target, node.value


def _update_settings(loop: ast.For) -> Iterator[ast.AST]:
    """The expressions with which the body clips the gradient, or sets a learning rate."""
    for node in ast.walk(loop):
        if isinstance(node, ast.Call) and "clip_grad_" in ast.unparse(node.func):
            yield from (*node.args[1:], *(keyword.value for keyword in node.keywords))
    for target, value in _assignments(loop):
        if isinstance(target, ast.Subscript) and ast.unparse(target.slice) == "'lr'":
            yield value


def _look_up(node: ast.AST, names: Mapping[str, object]) -> object:
    """The value of `clip`, `args.clip` or `config["clip"]`, without running any code. Or None."""
    if isinstance(node, ast.Name):
        return names.get(node.id)
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_look_up(node.value, names), node.attr, None)
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        owner = _look_up(node.value, names)
        return owner.get(node.slice.value) if isinstance(owner, dict) else None
    return None


def _numbers(tree: ast.AST, loop: ast.For, frame: FrameType) -> dict[str, object]:
    """Follows those expressions through the body's variables and the file's own functions."""
    assigned = {
        n.id for n in ast.walk(loop) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
    }
    names = {k: v for k, v in {**frame.f_globals, **frame.f_locals}.items() if k not in assigned}
    pending = [(node, names) for node in _update_settings(loop)]
    found: dict[str, object] = {}
    followed: set[object] = set()
    while pending:
        root, scope = pending.pop()
        for node in ast.walk(root):
            value = _look_up(node, scope)
            if isinstance(value, int | float):
                found[ast.unparse(node)] = value
            elif isinstance(value, FunctionType) and value not in followed:
                followed.add(value)
                for definition in _definitions(tree, value, frame.f_code.co_filename):
                    found[f"the code of {value.__name__}"] = digest(ast.unparse(definition))
                    outer = inspect.getclosurevars(value)
                    pending.append((definition, {**outer.globals, **outer.nonlocals}))
            elif isinstance(node, ast.Name) and scope is names and node.id in assigned - followed:
                followed.add(node.id)
                pending += [(v, names) for t, v in _assignments(loop) if ast.unparse(t) == node.id]
    return found


def _definitions(tree: ast.AST, function: FunctionType, filename: str) -> Iterator[ast.AST]:
    code = function.__code__
    for node in ast.walk(tree) if code.co_filename == filename else ():
        if isinstance(node, ast.FunctionDef | ast.Lambda) and node.lineno == code.co_firstlineno:
            yield node


def describe_loop(frame: FrameType | None) -> list[Trait]:
    """`frame` asks for the next step, perhaps through generators such as a progress bar's."""
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    if frame is None:
        return []
    tree = _parse(frame.f_code.co_filename)
    for loop in ast.walk(tree):
        if isinstance(loop, ast.For) and loop.lineno <= frame.f_lineno <= (
            loop.iter.end_lineno or 0
        ):
            numbers = sorted(_numbers(tree, loop, frame).items())
            body = digest("\n".join(map(ast.unparse, loop.body)))
            return [
                *(
                    Trait(f"{name}, which the loop uses,", str(value))
                    for name, value in numbers[:32]
                ),
                Trait("the digest of the code in the loop's body", body, Kind.RESULT),
            ]
    return []
