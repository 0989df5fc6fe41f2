"""Tells whether a loop that has been left had made all of its step's changes.

Only then is the state that of a step, and fit to be compared and saved.
"""

import ast
import dis
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, FrameType

# The instructions that drop a loop's iterator at a `break`, at a `return`, or at the loop's end.
_EXITS = {"POP_TOP", "POP_ITER", "FOR_ITER", "END_FOR"}


def loop_frame(frame: FrameType | None) -> FrameType | None:
    """The frame that runs the loop, perhaps through generators such as a progress bar's."""
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame


def _is_print(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and ast.unparse(node).startswith("print(")


def _lines_before_exits(block: list[ast.stmt]) -> Iterator[int]:
    """A `break` within an inner loop does not leave this one."""
    statements = [each for each in block if not _is_print(each)]
    for statement, following in itertools.pairwise(statements):
        if isinstance(statement, ast.Expr) and isinstance(following, ast.Break | ast.Return):
            yield statement.lineno
    for statement in block:
        if isinstance(statement, ast.If | ast.With):
            yield from _lines_before_exits(statement.body)
            yield from _lines_before_exits(getattr(statement, "orelse", []))


class Loop:
    """What the source shows of the loop over the steps."""

    def __init__(self, code: CodeType, node: ast.For) -> None:
        self._code = code
        self._head = range(node.lineno, (node.iter.end_lineno or 0) + 1)
        self._end_line = node.body[-1].end_lineno or 0
        self._last_update_line = self._head.stop - 1
        self._last_lines = set(_lines_before_exits(node.body))

    def is_left_next(self, frame: FrameType) -> bool:
        """Whether only prints stand between the frame's present statement and an exit."""
        return frame.f_code is self._code and frame.f_lineno in self._last_lines

    def note_update(self, node: ast.expr) -> None:
        self._last_update_line = max(self._last_update_line, node.end_lineno or 0)

    def has_passed_updates(self, frame: FrameType) -> bool:
        line = frame.f_lineno
        is_after = line in self._head or self._last_update_line < line <= self._end_line
        return frame.f_code is self._code and is_after


def is_on_purpose(frame: FrameType) -> bool:
    """Whether the frame that is closing the loop is not unwinding from an exception."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in _EXITS
