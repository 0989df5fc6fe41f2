"""The elastic loop: training whose workers may die and join at any time."""

import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Literal

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gradwire import _arguments
from gradwire._arguments import Path
from gradwire._connection import Error
from gradwire._steps import Outcome
from gradwire._traits import Trait
from gradwire._worker import Chore, Step, Worker
from gradwire.torch import _generators, _lineage, _parameters, _state
from gradwire.torch._description import Seeding
from gradwire.torch._gradients import CalledOff, Loss
from gradwire.torch._parts import Parts, Stateful
from gradwire.torch._preemption import Preemption
from gradwire.torch._program import Options, Program


class Elastic:
    """A worker of the job `name`, which any number of copies of one program make up.

    Each of the `steps` has `slots` shares, which the workers divide among themselves. `state` names
    whatever else changes from step to step, such as a scheduler. `settings` takes keys of a job
    file, such as "checkpoint.every". `coordinator`, `tls` and `insecure` default to
    GRADWIRE_COORDINATOR, GRADWIRE_TLS and GRADWIRE_INSECURE. Other workers fetch the state from
    `advertise`, by default a free port on the route to the coordinator.

    A program that differs from the job's earlier run is refused, unless `on_change` says to
    "restart" or to "continue". `config` holds any further settings that are to be compared. With
    `reproducible=False`, the loss may come from a stream, and the bits may depend on the workers.
    """

    loss: float
    """The mean over all slots, in the step that was last yielded."""
    digest: str | None
    """Of the final weights, once the job has succeeded."""

    def __init__(
        self,
        name: str,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        steps: int,
        slots: int,
        state: Mapping[str, Stateful] | None = None,
        config: object = None,
        on_change: Literal["error", "restart", "continue"] = "error",
        reproducible: bool = True,
        codec: str = "none",
        ratio: float = 0.1,
        seed: int = 0,
        settings: Mapping[str, object] | None = None,
        coordinator: str | None = None,
        tls: Path | None = None,
        insecure: bool = False,
        listen: str | None = None,
        advertise: str | None = None,
    ) -> None:
        model = _parameters.uncompiled(model)
        if isinstance(model, DistributedDataParallel):
            raise Error("Elastic takes the bare model: it needs no torch.distributed")
        _state.check_is_stateful(state or {})
        trainable = _parameters.trainable(model)
        device = _parameters.device_of(trainable)
        self._make_parts: Callable[[], Parts] = lambda: Parts(model, optimizer, state or {})
        self._make_parts()  # to refuse at once what cannot work
        own = {"name": name, "train.steps": steps, "train.slots": slots, "train.seed": seed}
        own["exchange.codec"] = codec
        if codec == "topk":
            own["exchange.ratio"] = _arguments.share("the ratio", ratio)
        if repeated := own.keys() & (settings or {}).keys():
            raise Error(f"{min(repeated)} has an argument of its own: take it out of `settings`")
        if "train.eval_every" in (settings or {}):
            raise Error("Elastic does not take train.eval_every: validate in the loop's body")
        self.loss, self.digest = float("nan"), None
        self._options = Options(
            _arguments.count("train.steps", steps),
            _arguments.count("train.slots", slots),
            _arguments.count("the seed", seed),
            config,
            on_change == "continue",
            reproducible,
            device,
            Seeding(device),
            frozenset(map(id, trainable.values())),
        )
        if steps == 0 or slots == 0:
            raise Error("train.steps and train.slots must both be at least 1")
        self._name, self._model = name, model
        self._program: Program | None = None
        self._settings_left = ""  # the optimizers', when the last `run` ended
        self._enlist: Callable[[Program, list[Trait]], Worker] = lambda program, traits: Worker(
            {"exchange.timeout": "600s", **(settings or {}), **own},
            program.gradients.entries,
            traits,
            on_change=on_change,
            kind=_generators.kind_of(device),
            device=str(device),
            coordinator=coordinator,
            tls=tls,
            insecure=insecure,
            listen=listen,
            advertise=advertise,
        )

    def run(self, loss_of: Callable[[int, int], Loss]) -> Iterator[int]:
        """Yields each step that this worker is to apply, from 1, with the averages in `grad`.

        `loss_of(step, slot)` gives that slot's mean loss, or that and its weight in the step. The
        loop ends once the job has succeeded, and the model then holds its final weights. A worker
        that has been drained exits through SystemExit.
        """
        with ExitStack() as running:
            running.enter_context(_generators.kept(self._options.device))
            if self._options.is_reproducible:
                running.enter_context(_generators.deterministic_kernels(self._options.device))
            program = self._begin()
            running.callback(lambda: setattr(self, "_settings_left", program.settings()))
            traits = program.describe(loss_of, sys._getframe(1))
            worker = self._enlist(program, [*_lineage.describe(self._name, self._model), *traits])
            running.callback(worker.close)
            preemption = Preemption(worker)
            program.rechecks.may_call_loss = lambda: not preemption.drops_step
            try:
                running.enter_context(preemption.watching())
                running.enter_context(program.gradients.watching())
                running.enter_context(program.rules.watching_optimizers(worker.fail))
                yield from self._serve(program, worker, preemption)
                _lineage.record(self._name, self._model, str(self.digest))
            except Exception as error:
                worker.close(f"{type(error).__name__}: {error}")
                raise

    def _begin(self) -> Program:
        """A later `run` returns to the state of the first, since that is the job's start."""
        if self._program is None:
            self._program = Program(self._make_parts(), self._options)
        elif self._program.settings() != self._settings_left:
            raise Error(
                "the optimizer's settings were changed since the last `run`, and this one would go"
                " back to the first: make a new model, optimizer and Elastic"
            )
        else:
            self._program.state.load(self._program.start.get)
        return self._program

    def _serve(self, program: Program, worker: Worker, preemption: Preemption) -> Iterator[int]:
        if worker.next() is Chore.SAVE:
            worker.save(program.start)
        moment, is_suspect = "at the start", False
        while True:
            errand = worker.next()
            if is_suspect or errand in (Chore.SAVE, Chore.SHOW):
                _check_is_finite(program, worker, moment)
            is_suspect = False
            if errand is Chore.SAVE:
                worker.save(program.save())
            elif errand is Chore.SHOW:
                worker.show(program.state.show())
            elif errand is Chore.LOAD:
                program.load(worker.file)
                moment, is_suspect = "in the state that the job had saved", True
            elif not isinstance(errand, Step):
                break
            elif outcome := _compute(program, errand, worker, preemption):
                worker.set_learning_rate(program.learning_rate())
                self.loss = outcome.loss
                moment, is_suspect = f"after step {errand.number}", not outcome.finite
                with program.body(errand.number, outcome.finite):
                    yield errand.number
        self.digest = worker.digest
        if errand is Chore.DISMISSED or preemption.is_signalled:
            raise SystemExit(128 + signal.SIGTERM if preemption.is_signalled else 0)


def _check_is_finite(program: Program, worker: Worker, moment: str) -> None:
    if name := program.rules.first_non_finite():
        reason = (
            f"{name} is not finite {moment}; likely causes are too high a learning rate, a bad"
            " sample, or fp16 without a GradScaler"
        )
        worker.fail(reason)
        raise Error(f"{reason}. The job has failed, and keeps its earlier checkpoints")


def _compute(
    program: Program, step: Step, worker: Worker, preemption: Preemption
) -> Outcome | None:
    """None if the step was dropped. A worker that is leaving drops a step that it cannot finish."""

    @contextmanager
    def guard() -> Iterator[None]:
        with program.rules.failing_the_job(), program.rules.watching_forward() as checksums:
            yield
        worker.set_fingerprint(program.fingerprint(checksums))
        if preemption.drops_step:
            raise CalledOff

    preemption.watch_loaders()
    if preemption.drops_step:
        return None
    try:
        return program.gradients.compute(
            step, lambda slot: program.seeded_loss(step.number, slot), guard()
        )
    except CalledOff:
        return None
    except Exception:
        if preemption.drops_step:
            return None
        raise
