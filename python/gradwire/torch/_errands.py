"""Carries out a worker's errands, from one loop's body to the next."""

import functools
import signal
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager

from torch import Tensor

from gradwire._connection import Error
from gradwire._steps import Outcome
from gradwire._worker import Chore, Step, Worker
from gradwire.torch._gradients import CalledOff, Gradients
from gradwire.torch._loader import Loaders
from gradwire.torch._preemption import Preemption
from gradwire.torch._program import Program
from gradwire.torch._rounds import LocalStep, Rounds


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

    def next_step(self) -> Step | None:
        """Returns a step to compute, or None at the end."""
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
            else:
                return errand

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

    @contextmanager
    def _dropping(self) -> Iterator[None]:
        """Ends a step that was called off, or that a worker which is leaving cannot finish."""
        try:
            yield
        except CalledOff:
            pass
        except Exception:
            if not self.preemption.drops_step:
                raise

    def _take_commit(self, step: Step, outcome: Outcome) -> Outcome:
        self._step, self._is_suspect = step.number, not outcome.finite
        self._moment = f"after step {step.number}"
        return outcome

    def compute(self, step: Step, gradients: Gradients) -> Outcome | None:
        """Returns with the averages in `grad`, or with None if the step was dropped."""
        self.preemption.watch_loaders()
        if self.preemption.drops_step:
            return None
        with self._dropping():
            loss_of = functools.partial(self._program.seeded_loss, step.number)
            return self._take_commit(step, gradients.compute(step, loss_of, self._guard(step)))
        return None

    def _local_loss(self, step: Step) -> tuple[Tensor, int]:
        self.preemption.watch_loaders()
        if self.preemption.drops_step or not self._worker.note_progress():
            raise CalledOff
        with self._loaders.computing(step):
            return self._program.seeded_loss(step.number, step.slots[0] if step.slots else 0)

    def compute_round(
        self, step: Step, rounds: Rounds, entered: Callable[[LocalStep], None]
    ) -> Generator[int, None, Outcome | None]:
        """Yields each local step for the loop's body. Returns None if the round was dropped."""
        program = self._program
        with self._dropping():
            local_steps = rounds.contribute(step, self._local_loss)
            with program.rules.failing_the_job(), closing(local_steps):
                for local in local_steps:
                    entered(local)
                    with program.local_body(local):
                        yield local.number
            with self._guard(step):
                pass
            outcome = self._take_commit(step, rounds.commit(step))
            program.rules.note_weights()
            return outcome
        return None
