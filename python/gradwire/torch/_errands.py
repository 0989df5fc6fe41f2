"""Carries out a worker's errands, from one loop's body to the next."""

import signal
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gradwire._connection import Error
from gradwire._steps import Outcome
from gradwire._worker import Chore, Metric, Step, Worker
from gradwire.torch._gradients import CalledOff
from gradwire.torch._loader import Loaders
from gradwire.torch._preemption import Preemption
from gradwire.torch._program import Program


class Errands:
    def __init__(
        self, program: Program, worker: Worker, loaders: Loaders, loaded: Callable[[], None]
    ) -> None:
        """`loaded` is called after each load of the job's state."""
        self._program, self._worker, self._loaders, self._loaded = program, worker, loaders, loaded
        self.preemption = Preemption(worker)
        self._has_start = False  # the library has been given the first state
        self._moment, self._is_suspect = "at the start", False
        self._step = 0  # the last that was applied here, if no state has been loaded since
        self._is_leaving = self._is_dismissed = False
        program.rechecks.may_call_loss = lambda: not self.preemption.drops_step

    def next_step(self) -> tuple[Step, Outcome] | None:
        """Returns with a committed step's averages in `grad`, or with None at the end."""
        while True:
            errand = self._worker.next()
            if self._has_start and (self._is_suspect or errand in (Chore.SAVE, Chore.SHOW)):
                self._check_is_finite()
            self._is_suspect = False
            if errand is Chore.SAVE:
                self._save()
            elif errand is Chore.SHOW:
                self._worker.show(self._program.state.show())
            elif errand is Chore.LOAD:
                self._load()
            elif not isinstance(errand, Step):
                self._is_dismissed = errand is Chore.DISMISSED
                return None
            elif self._is_leaving:
                self._worker.drain()  # which lets it drop the step
            elif outcome := self._compute(errand):
                self._worker.set_metric(Metric.LEARNING_RATE, self._program.learning_rate())
                self._step, self._is_suspect = errand.number, not outcome.finite
                self._moment = f"after step {errand.number}"
                return errand, outcome

    def exit_if_drained(self) -> None:
        if self._is_dismissed or self.preemption.is_signalled:
            raise SystemExit(128 + signal.SIGTERM if self.preemption.is_signalled else 0)

    def leave(self) -> None:
        """For a loop that was left after a whole step. Python would ignore an exception here."""
        self._is_leaving = True
        try:
            if not self._program.state.is_stopped:
                self._worker.drain()
            self.next_step()
        except Error as error:
            warnings.warn(f"on leaving the loop: {error}", RuntimeWarning, stacklevel=3)

    def _save(self) -> None:
        program, worker = self._program, self._worker
        if not self._has_start:
            self._has_start = True
            worker.save(program.start)
            return
        if worker.is_last and 0 < self._step < self._loaders.steps:
            program.state.is_stopped = True  # by another worker's call, and all must save alike
        worker.save(program.save(worker.is_last))

    def _load(self) -> None:
        self._program.load(self._worker.file)
        self._loaded()
        if self._program.state.is_stopped:
            self._worker.stop()
        self._step, self._is_suspect = 0, True
        self._moment = "in the state that the job had saved"

    def _check_is_finite(self) -> None:
        if name := self._program.rules.first_non_finite():
            reason = (
                f"{name} is not finite {self._moment}; likely causes are too high a learning rate,"
                " a bad sample, or fp16 without a GradScaler"
            )
            self._worker.fail(reason)
            raise Error(f"{reason}. The job has failed, and keeps its earlier checkpoints")

    @contextmanager
    def _guard(self, step: Step) -> Iterator[None]:
        rules = self._program.rules
        with (
            self._loaders.computing(step),
            rules.failing_the_job(),
            rules.watching_forward() as checksums,
        ):
            yield
        self._worker.set_fingerprint(self._program.fingerprint(checksums))
        if self.preemption.drops_step:
            raise CalledOff

    def _compute(self, step: Step) -> Outcome | None:
        """None if the step was dropped, as by a worker that is leaving and cannot finish it."""
        program = self._program
        self.preemption.watch_loaders()
        if self.preemption.drops_step:
            return None
        try:
            return program.gradients.compute(
                step, lambda slot: program.seeded_loss(step.number, slot), self._guard(step)
            )
        except CalledOff:
            return None
        except Exception:
            if self.preemption.drops_step:
                return None
            raise
