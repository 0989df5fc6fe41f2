"""The elastic loop: training whose workers may die and join at any time."""

import hashlib
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gradwire import _arguments
from gradwire._arguments import Path
from gradwire._connection import Error
from gradwire._worker import Chore, Step, Worker
from gradwire.torch import _parameters
from gradwire.torch._gradients import CalledOff, Gradients, Loss
from gradwire.torch._state import State, Stateful


class Elastic:
    """A worker of the job `name`, which any number of copies of one program make up.

    Each of the `steps` has `slots` shares, which the workers divide among themselves. `state` names
    whatever else changes from step to step, such as a scheduler. `settings` takes keys of a job
    file, such as "checkpoint.every". `coordinator`, `tls` and `insecure` default to
    GRADWIRE_COORDINATOR, GRADWIRE_TLS and GRADWIRE_INSECURE. Other workers fetch the state from
    `advertise`, by default a free port on the route to the coordinator.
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
        known = {id(parameter) for parameter in model.parameters()}
        if any(id(p) not in known for group in optimizer.param_groups for p in group["params"]):
            raise Error("the optimizer has a parameter that is not the model's")
        own = {"name": name, "train.steps": steps, "train.slots": slots, "train.seed": seed}
        own["exchange.codec"] = codec
        if codec == "topk":
            own["exchange.ratio"] = _arguments.share("the ratio", ratio)
        if repeated := own.keys() & (settings or {}).keys():
            raise Error(f"{min(repeated)} has an argument of its own: take it out of `settings`")
        self.loss, self.digest = float("nan"), None
        self._seed = _arguments.count("the seed", seed)
        self._gradients = Gradients(model)
        self._state = State(model, optimizer, state or {})
        self._start: dict[str, bytes] | None = None
        self._enlist: Callable[[], Worker] = lambda: Worker(
            {"exchange.timeout": "600s", **(settings or {}), **own},
            self._gradients.entries,
            kind=_kind_of(self._gradients.device),
            device=str(self._gradients.device),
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
        start = self._start or self._state.save()  # what cannot be saved must not found a job
        worker = self._enlist()
        try:
            with self._gradients.watching(), _draining_on_sigterm(worker) as signals:
                if self._start:  # a run was left midway, and the job may go back to its start
                    self._state.load(start.get)
                self._start = start
                if worker.next() is Chore.SAVE:
                    worker.save(start)
                while (errand := worker.next()) is not Chore.DONE:
                    if errand is Chore.SAVE:
                        worker.save(self._state.save())
                    elif errand is Chore.LOAD:
                        self._state.load(worker.file)
                    elif not isinstance(errand, Step):
                        raise SystemExit(128 + signal.SIGTERM if signals else 0)
                    elif self._compute(errand, loss_of):
                        yield errand.number
            self.digest, self._start = worker.digest, None
            if signals:  # the job's end overtook the dismissal
                raise SystemExit(128 + signal.SIGTERM)
        except Exception as error:
            worker.close(f"{type(error).__name__}: {error}")
            raise
        finally:
            worker.close()

    def _compute(self, step: Step, loss_of: Callable[[int, int], Loss]) -> bool:
        def seeded_loss(slot: int) -> Loss:
            self._reseed(step.number, slot)
            return loss_of(step.number, slot)

        try:
            self.loss = self._gradients.compute(step, seeded_loss).loss
        except CalledOff:
            return False
        self._reseed(step.number, None)
        return True

    def _reseed(self, step: int, slot: int | None) -> None:
        """torch.manual_seed would also queue work for every kind of device that is not in use."""
        digest = hashlib.sha256(f"{self._seed} {step} {slot}".encode()).digest()
        seed = int.from_bytes(digest[:8], "little")
        torch.default_generator.manual_seed(seed)
        if self._gradients.device.type == "cuda":
            torch.cuda.manual_seed_all(seed)


def _kind_of(device: torch.device) -> str:
    """Workers of one kind compute the same bits."""
    if device.type == "cuda":
        return f"torch-{torch.__version__}/{torch.cuda.get_device_name(device)}"
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return f"torch-{torch.__version__}/{capability}/threads={torch.get_num_threads()}"


@contextmanager
def _draining_on_sigterm(worker: Worker) -> Iterator[list[int]]:
    """Unless the program has a handler of its own. Gives the signals that have come."""
    signals: list[int] = []

    def drain(number: int, _: object) -> None:
        if signals or not worker.connection.is_open:  # the second, or one in a forked child
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        signals.append(number)
        worker.drain()

    is_ours = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    )
    if is_ours:
        signal.signal(signal.SIGTERM, drain)
    try:
        yield signals
    finally:
        if (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGTERM) is drain
        ):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
