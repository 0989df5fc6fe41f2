"""An elastic step's gradients: out of the backward pass slot by slot, and back as their average."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

import torch
from torch import Tensor

from gradwire import _arguments, _library
from gradwire._arguments import Entry
from gradwire._connection import Error
from gradwire._steps import Outcome, Steps
from gradwire._worker import Step
from gradwire.torch import _parameters
from gradwire.torch._buffers import Buffers
from gradwire.torch._gradient_memory import GradientMemory

# A slot's loss, alone or with the weight that it has in the step's mean.
Loss = Tensor | tuple[Tensor, int]


def weighted(given: Loss, default: int) -> tuple[Tensor, int]:
    """Checks what `loss_of` has returned."""
    loss, weight = given if isinstance(given, tuple) and len(given) == 2 else (given, default)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise Error(f"a slot's loss must be a tensor of one value, and is {loss!r:.80}")
    weight = _arguments.count("a slot's weight", weight, 40)
    if weight > 0 and not loss.requires_grad:
        raise Error(
            "the loss that loss_of returned does not require grad and has no grad_fn, so nothing"
            " would be trained: look for detach(), item() or no_grad()"
        )
    return loss, weight


class CalledOff(Exception):
    """The step has been dropped. The library's next errand says whether that is the end."""


@contextmanager
def exchanging() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise CalledOff from error


def _gradient_type(parameter: Tensor) -> torch.dtype:
    """A parameter's `grad_dtype` may allow other types than its own."""
    is_own = getattr(parameter, "grad_dtype", parameter.dtype) == parameter.dtype
    return parameter.dtype if is_own else torch.float32


class Gradients:
    """The first two tensors are ours: which parameters have a gradient, and the buffers' change."""

    def __init__(self, named: Mapping[str, Tensor], buffers: Buffers) -> None:
        self.device = _parameters.device_of(named)
        self._names, self._parameters = list(named), list(named.values())
        self._buffers = buffers
        self.entries = [
            Entry("(parameters in use)", (len(named),), is_exact=True),
            Entry("(buffers)", (self._buffers.size,), is_exact=True),
            *(_parameters.entry(name, each, _gradient_type(each)) for name, each in named.items()),
        ]
        self._memory = GradientMemory(self.entries, self.device)
        self._losses: dict[int, Tensor] = {}  # of each slot, when it was last computed here
        self._has_used_all = False  # in a slot that counts in this step
        self._sink: Callable[[int], None] | None = None  # during a slot's backward pass

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for index, parameter in enumerate(self._parameters):
                ready = functools.partial(self._ready, index)
                is_trained = parameter.requires_grad
                parameter.requires_grad_(True)  # the loop may unfreeze it, and then needs the hook
                hook = parameter.register_post_accumulate_grad_hook(ready)  # type: ignore[no-untyped-call]
                parameter.requires_grad_(is_trained)
                hooks.callback(hook.remove)
            yield

    def _ready(self, index: int, _: Tensor) -> None:
        if self._sink:
            self._sink(index)

    def _backward(self, loss: Tensor, side: int, exchange: Steps) -> list[bool]:
        """Returns which parameters got a gradient. A failed push shows at the flush."""
        used = [False] * len(self._parameters)

        def send(index: int) -> None:
            parameter = self._parameters[index]
            if parameter.grad is None:
                return
            if parameter.grad.layout != torch.strided:
                raise _parameters.sparse_error(self._names[index])
            if used[index]:
                raise Error(
                    f"{self._names[index]} got its gradient twice in one backward pass: give"
                    " torch.utils.checkpoint use_reentrant=False"
                )
            used[index] = True
            gradient = self._memory.hold(side, 2 + index, parameter.grad)
            parameter.grad = None
            with suppress(Error):
                _parameters.follow_stream(exchange, self.device)
                exchange.push(2 + index, gradient.data_ptr())

        self._sink = send
        try:
            if loss.requires_grad:
                loss.backward()  # type: ignore[no-untyped-call]
        finally:
            self._sink = None
        for index in range(len(used)):  # those of earlier micro-batches alone
            send(index)
        return used

    def _contribute(
        self, slot: int, loss: Tensor, weight: int, side: int, exchange: Steps
    ) -> _library.Handle:
        with exchanging():
            exchange.begin(slot, weight)
        used = self._backward(loss, side, exchange)
        places = [self._memory.place(side, index) for index in (0, 1)]
        self._has_used_all |= weight > 0 and all(used)
        places[0].copy_(torch.tensor(used, dtype=torch.float32, device="cpu"), non_blocking=True)
        self._buffers.measure(slot, places[1])
        with exchanging():
            _parameters.follow_stream(exchange, self.device)
            exchange.push(0, places[0].data_ptr())
            exchange.push(1, places[1].data_ptr())
            flush = exchange.flush()
        self._losses[slot] = loss.detach().clone()  # a CUDA graph would write over it
        return flush

    def compute(
        self,
        step: Step,
        loss_of: Callable[[int], tuple[Tensor, int]],
        guard: AbstractContextManager[None],
    ) -> Outcome:
        """Leaves each average in its `grad`. If it raises CalledOff, the model is as it was.

        `guard` surrounds the slots, so that what it raises at its end prevents the commit.
        """
        exchange = step.exchange
        exchange.connection.memory["gradients"] = self._memory
        self._memory.begin_step()
        self._has_used_all = False
        averages = self._memory.averages
        with exchanging():
            _parameters.follow_stream(exchange, self.device)
            for index, average in enumerate(averages):
                exchange.bind(index, average.data_ptr())
        with guard:
            if not self._run_slots(step, loss_of):
                self._rehearse(loss_of)
        with exchanging():
            for slot in step.slots:  # only now, so that the guard's kernels were queued first
                exchange.set_loss(slot, self._losses[slot].item())
            outcome = exchange.commit()
        self._memory.commit_step()
        self._deliver(averages, outcome)
        return outcome

    def _rehearse(self, loss_of: Callable[[int], tuple[Tensor, int]]) -> None:
        """If no slot was computed here. The loop's body may rely on what `loss_of` has set."""
        self._buffers.remember()
        try:
            with torch.enable_grad():
                loss_of(0)
        finally:
            self._buffers.restore()
            for parameter in self._parameters:
                parameter.grad = None

    def _run_slots(self, step: Step, loss_of: Callable[[int], tuple[Tensor, int]]) -> bool:
        """Returns whether it computed any. Those that were finished before a fault may be kept."""
        exchange = step.exchange
        self._buffers.remember()
        flushes: dict[int, _library.Handle] = {}  # of the last slot that each side has had
        for turn, slot in enumerate(step.slots):
            with exchanging():
                if exchange.reuse(slot):
                    continue
            if flushes and self.device.type == "cuda":
                # Or the last slot's time would count as a wait for the network, and not as ours.
                torch.cuda.current_stream(self.device).synchronize()
            side = (len(step.slots) - 1 - turn) % 2  # the last slot has that of the averages
            for parameter in self._parameters:
                parameter.grad = None
            for earlier, flush in flushes.items():
                if self._memory.is_shared(earlier):
                    with exchanging():
                        exchange.wait(flush)
            try:
                with torch.enable_grad():
                    loss, weight = loss_of(slot)
                if side in flushes:
                    with exchanging():
                        exchange.wait(flushes[side])
                flushes[side] = self._contribute(slot, loss, weight, side, exchange)
            finally:
                self._buffers.restore()
        return bool(flushes)

    def _deliver(self, averages: list[Tensor], outcome: Outcome) -> None:
        """Reading the shares would make the host wait for a GPU."""
        shares = [1.0] * len(self._parameters) if self._has_used_all else averages[0].tolist()
        for parameter, share, average in zip(self._parameters, shares, averages[2:], strict=True):
            if share <= 0:
                continue
            dtype = getattr(parameter, "grad_dtype", parameter.dtype) or average.dtype
            if dtype == average.dtype and parameter.stride() == average.stride():
                parameter.grad = average
            else:
                parameter.grad = torch.empty_like(parameter, dtype=dtype).copy_(average)
        self._buffers.move(averages[1], outcome.finite)
