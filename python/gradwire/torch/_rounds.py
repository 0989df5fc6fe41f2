"""Local steps: each slot trains by itself for a round, and only its change is exchanged.

The loop's body runs for each local step of each slot, and all that it changes is undone when the
slot ends. After the commit it runs once more for each step, on every worker and with the update
left out. That is what moves the replica's schedulers and the rest of `state`.
"""

import dataclasses
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from gradwire import _library
from gradwire._arguments import Entry
from gradwire._steps import Outcome, Steps
from gradwire._worker import Step
from gradwire.torch import _parameters
from gradwire.torch._buffers import Buffers
from gradwire.torch._carried import Carried
from gradwire.torch._copy import Copy
from gradwire.torch._gradient_memory import GradientMemory
from gradwire.torch._gradients import CalledOff, exchanging
from gradwire.torch._outer import Outer
from gradwire.torch._parts import Parts
from gradwire.torch._step_figures import StepFigures
from gradwire.torch._writes import MARK_COUNT, Writes

_FIGURES, _BUFFERS, _CARRIED, _CHANGED, _MARKS, _FIRST_CHANGE = range(6)  # in the manifest

LossOf = Callable[[Step], tuple[Tensor, int]]
"""Takes one local step, with one slot. It raises CalledOff if the round is no longer wanted."""


@dataclass(frozen=True)
class LocalStep:
    number: int
    slot: int
    loss: float


@dataclass
class _Progress:
    """Of one slot in one round."""

    next_step: int
    figures: Tensor
    marks: Tensor
    weight: int = 0
    state: Copy | None = None
    """While a fault has interrupted it."""


class Rounds:
    def __init__(
        self,
        parts: Parts,
        named: Mapping[str, Tensor],
        frozen: Mapping[str, Tensor],
        buffers: Buffers,
        carried: Carried,
        outer: Outer,
        figures: StepFigures,
    ) -> None:
        """`named` has the parameters that are trained, and `frozen` those that cannot change."""
        self._parts, self._parameters = parts, list(named.values())
        self._frozen = set(map(id, frozen.values()))
        self._buffers, self._carried, self._outer, self._figures = buffers, carried, outer, figures
        self._device = _parameters.device_of(named)
        self.entries = [
            Entry("(the steps' losses)", figures.shape, is_exact=True),
            Entry("(buffers)", (buffers.size,), is_exact=True),
            Entry("(the optimizer's averaged state)", (carried.exact_size,), is_exact=True),
            Entry("(parameters in use)", (len(named),), is_exact=True),
            Entry("(writes by hand)", (MARK_COUNT,), is_exact=True),
            *(Entry(name, each.shape) for name, each in named.items()),
            *carried.magnitudes,
        ]
        self._memory = GradientMemory(self.entries, self._device)
        self._losses: dict[int, float] = {}  # of each slot, when it was last computed here
        self._suspended: dict[int, _Progress] = {}  # by slot
        self.writes = Writes(parts, named, outer)
        self._marks: list[float] = []  # the slots' mean, in the round that was committed last

    @property
    def _places(self) -> list[Tensor]:
        """Each slot leaves from these, and the means arrive in them."""
        return self._memory.averages

    @property
    def _changes(self) -> list[Tensor]:
        return self._places[_FIRST_CHANGE:][: len(self._parameters)]

    @property
    def _magnitudes(self) -> list[Tensor]:
        return self._places[_FIRST_CHANGE + len(self._parameters) :]

    def forget(self) -> None:
        """For a load, after which no unfinished slot is of any use."""
        self._suspended.clear()

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _take_steps(
        self, step: Step, slot: int, progress: _Progress, loss_of: LossOf
    ) -> Iterator[LocalStep]:
        for number in range(progress.next_step, step.number + 1):
            self._clear_gradients()
            with torch.enable_grad():
                loss, weight = loss_of(dataclasses.replace(step, number=number, slots=[slot]))
                if weight > 0:
                    loss.backward()  # type: ignore[no-untyped-call]
                else:
                    self._give_constant_gradients(0, [None] * len(self._parameters))
            gradients = [each.grad for each in self._parameters if each.grad is not None]
            row = progress.figures[number - step.first_number]
            self._figures.note(row, loss.detach(), weight, gradients)
            with self.writes.watching(progress.marks, is_empty=weight == 0):
                yield LocalStep(number, slot, loss.item() if weight else 0.0)
            progress.next_step, progress.weight = number + 1, progress.weight + weight

    def _send(self, exchange: Steps, slot: int, progress: _Progress) -> _library.Handle:
        def push(first: int, count: int = 1) -> None:
            _parameters.follow_stream(exchange, self._device)
            for index in reversed(range(first, first + count)):
                with exchanging():
                    exchange.push(index, self._places[index].data_ptr())

        with exchanging():
            exchange.begin(slot, progress.weight)
        places, count = self._places, len(self._parameters)
        self._losses[slot] = self._figures.mean_loss(progress.figures)
        self._carried.measure(places[_CARRIED], self._magnitudes)
        push(_FIRST_CHANGE + count, len(self._carried.magnitudes))
        for index in reversed(range(count)):
            self._outer.measure(index, places[_FIRST_CHANGE + index], places[_CHANGED][index])
            push(_FIRST_CHANGE + index)
        torch.mul(progress.figures, 1 / max(progress.weight, 1), out=places[_FIGURES])
        self._buffers.measure(slot, places[_BUFFERS])
        places[_MARKS].copy_(progress.marks)
        push(0, _FIRST_CHANGE)
        with exchanging():
            return exchange.flush()

    @contextmanager
    def _undone(self, replica: Copy) -> Iterator[None]:
        try:
            yield
        finally:
            self._clear_gradients()
            replica.restore()
            self._buffers.restore()
            self._carried.restore()
            self._outer.restore()

    def _run_slot(
        self, step: Step, slot: int, loss_of: LossOf, flush: _library.Handle | None
    ) -> Generator[LocalStep, None, _library.Handle]:
        """`flush` is that of the slot before, whose memory this one needs at its end."""
        marks = torch.zeros(MARK_COUNT, dtype=torch.bool, device=self._device)
        fresh = _Progress(step.first_number, self._figures.new_table(), marks)
        progress = self._suspended.pop(slot, fresh)
        if progress.state:
            progress.state.restore()
        try:
            yield from self._take_steps(step, slot, progress, loss_of)
            if flush:
                with exchanging():
                    step.exchange.wait(flush)
            return self._send(step.exchange, slot, progress)
        except CalledOff:
            if progress.next_step > step.first_number:
                self._clear_gradients()
                progress.state = Copy(self._parts, self._frozen, is_whole=True)
                self._suspended[slot] = progress
                step.exchange.suspend(slot)
            raise

    def contribute(self, step: Step, loss_of: LossOf) -> Generator[LocalStep, None, None]:
        """Yields with a slot's gradients in `grad`. However it ends, it leaves the replica."""
        exchange, flush = step.exchange, None
        exchange.connection.memory["gradients"] = self._memory
        with exchanging():
            _parameters.follow_stream(exchange, self._device)
            for index, place in enumerate(self._places):
                exchange.bind(index, place.data_ptr())
        self._suspended = {k: v for k, v in self._suspended.items() if k in step.slots}
        replica = Copy(self._parts, self._frozen | set(map(id, self._parameters)), is_whole=False)
        self._buffers.remember()
        self._carried.remember()
        self._outer.remember()
        self._carried.restore()  # a checkpoint of a run without local steps has first moments
        for slot in step.slots:
            with exchanging():
                is_reused = exchange.reuse(slot)
            if not is_reused:
                with self._undone(replica):
                    flush = yield from self._run_slot(step, slot, loss_of, flush)
            with exchanging():
                exchange.set_loss(slot, self._losses[slot])
        if not flush:  # the loop's body may rely on what `loss_of` has set
            with self._undone(replica), torch.enable_grad():
                loss_of(dataclasses.replace(step, slots=[]))

    @torch.no_grad()
    def commit(self, step: Step) -> Outcome:
        with exchanging():
            outcome = step.exchange.commit()
        self.forget()
        places = self._places
        self._outer.move(self._changes, places[_CHANGED])
        self._carried.move(places[_CARRIED], self._magnitudes)
        self._buffers.move(places[_BUFFERS], outcome.finite)
        self._marks = places[_MARKS].tolist()
        return outcome

    def _give_constant_gradients(self, norm: float, places: Sequence[Tensor | None]) -> None:
        """In the `places`, where there are some that fit."""
        trained = [
            each for each in zip(self._parameters, places, strict=True) if each[0].requires_grad
        ]
        value = norm / math.sqrt(max(sum(parameter.numel() for parameter, _ in trained), 1))
        self._clear_gradients()
        for parameter, place in trained:
            dtype = getattr(parameter, "grad_dtype", parameter.dtype) or torch.float32
            if place is not None and (dtype, parameter.stride()) == (place.dtype, place.stride()):
                parameter.grad = place.fill_(value)
            else:
                parameter.grad = torch.full_like(parameter, value, dtype=dtype)

    @contextmanager
    def repeating(self, index: int) -> Iterator[float]:
        """Around the body for one of the committed round's steps. Gives that step's mean loss."""
        loss, norm = self._figures.deliver(self._places[_FIGURES][index])
        self._give_constant_gradients(norm, self._changes)
        with self.writes.repeating(self._marks):
            yield loss

    def settle(self) -> None:
        """After the last body, or within one that is being left. Later changes stay."""
        self.writes.account()
        self.writes.end()
        self._carried.restore()
        self._clear_gradients()
