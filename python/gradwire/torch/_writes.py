"""With local steps: which of the loop's body's writes to the weights count after a commit.

A write by hand, such as a decay, is in the round's result if the local steps have made it, and must
not count twice. One that only the later bodies make, such as a return to the best weights, stays.
Up to its first look at `is_local`, a body does the same in both cases. So that part and the rest
are judged apart, each by whether any local step has changed the weights in it.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from gradwire._connection import Error
from gradwire.torch._checksums import Checksums
from gradwire.torch._outer import Outer
from gradwire.torch._parts import Parts

_BEFORE_LOOK, _AFTER_LOOK, _STEPPED = range(3)
MARK_COUNT = 3
"""A slot's marks say in which parts its bodies have written, and whether an optimizer stepped."""


class Writes:
    def __init__(self, parts: Parts, named: Mapping[str, Tensor], outer: Outer) -> None:
        self._parts, self._outer = parts, outer
        self._parameters, self._checksums = list(named.values()), Checksums(named)
        self._part = _BEFORE_LOOK
        self._hides_gradients = self._has_stepped = self._is_stopping = False
        self._hidden: list[Tensor | None] = []
        self._sums = torch.empty(0)
        self._changes: list[Tensor] = []  # of the checksums in each part, within a local step
        self._marks: list[float] = []  # the slots' mean, within a body after the commit

    def _take_sums(self) -> Tensor:
        before, self._sums = self._sums, torch.cat(self._checksums.take())
        return before

    def account(self) -> None:
        """For what has been written by hand since the last call."""
        if self._changes:
            before = self._take_sums()
            self._changes[self._part] += self._sums - before
        elif self._marks and self._marks[self._part] > 0:
            self._outer.restore()
        elif self._marks:
            self._outer.remember()

    def note_look(self) -> None:
        if self._part == _BEFORE_LOOK:
            self.account()
            self._part = _AFTER_LOOK

    def note_stop(self) -> None:
        """What a local step writes as it stops the job is meant for the job's result."""
        self._is_stopping = True

    def _before_step(self, *_: object) -> None:
        if self._marks and self._part == _AFTER_LOOK and self._marks[_STEPPED] == 0:
            raise Error(
                "the optimizer steps only where job.is_local is false, and there it does nothing."
                " The local steps are the ones that train: step the optimizer in those too"
            )
        self.account()
        self._has_stepped = True
        if self._hides_gradients:
            self._hidden = [each.grad for each in self._parameters]
            for parameter in self._parameters:
                parameter.grad = None

    def _after_step(self, *_: object) -> None:
        if self._changes:
            self._take_sums()
        elif self._marks:
            self._outer.restore()
        for parameter, gradient in zip(self._parameters, self._hidden, strict=False):
            parameter.grad = gradient
        self._hidden = []

    @contextmanager
    def _body(self, hides_gradients: bool) -> Iterator[None]:
        self._part, self._hides_gradients = _BEFORE_LOOK, hides_gradients
        self._has_stepped = self._is_stopping = False
        with ExitStack() as hooks:
            hooks.callback(self.end)
            for optimizer in self._parts.optimizers.values():
                hooks.callback(optimizer.register_step_pre_hook(self._before_step).remove)
                hooks.callback(optimizer.register_step_post_hook(self._after_step).remove)
            yield
            self.account()

    def end(self) -> None:
        """Whatever is written from now on stays."""
        self._changes, self._marks, self._hides_gradients = [], [], False

    @contextmanager
    def watching(self, marks: Tensor, is_empty: bool) -> Iterator[None]:
        """Around a local step's body. Without samples, the optimizers see no gradients."""
        self._take_sums()
        self._changes = changes = [torch.zeros_like(self._sums) for _ in range(2)]
        with self._body(is_empty):
            yield
        marks[_STEPPED] |= self._has_stepped
        if not self._is_stopping:
            lasts = (changes[0] + changes[1]).any()  # unlike a swap for an evaluation
            marks[:_STEPPED] |= torch.stack(changes).any(1) & lasts

    @contextmanager
    def repeating(self, marks: list[float]) -> Iterator[None]:
        """Around a body after the commit, in which the optimizers see no gradients."""
        self._marks = marks
        with self._body(hides_gradients=True):
            yield
