"""An elastic step's gradients: out of the backward pass slot by slot, and back as their average."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import Tensor, nn

from gradwire import _arguments, _library
from gradwire._arguments import Entry
from gradwire._connection import Error
from gradwire._steps import Outcome, Steps
from gradwire._worker import Step
from gradwire.torch import _parameters
from gradwire.torch._buffers import Buffers

# A slot's loss, alone or with the weight that it has in the step's mean.
Loss = Tensor | tuple[Tensor, int]

_ALIGNMENT = 64  # in values


class CalledOff(Exception):
    """The library has dropped the step. Its next errand says whether that is the end."""


@contextmanager
def _exchanging() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise CalledOff from error


class Gradients:
    """Slots take turns at two blocks, so that one is computed while the other leaves.

    The first two tensors are ours: which parameters have a gradient, and the buffers' changes.
    """

    def __init__(self, model: nn.Module) -> None:
        named = _parameters.trainable(model)
        self.device = _parameters.device_of(named)
        self._names, self._parameters = list(named), list(named.values())
        self._frozen = {name: p for name, p in model.named_parameters() if name not in named}
        self._buffers = Buffers(model)
        self.entries = [
            Entry("(parameters in use)", (len(named),), is_exact=True),
            Entry("(buffers)", (self._buffers.size,), is_exact=True),
            *(Entry(name, parameter.shape) for name, parameter in named.items()),
        ]
        self._blocks: list[list[Tensor]] = []
        self._sink: Callable[[int], None] | None = None  # during a slot's backward pass

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for index, parameter in enumerate(self._parameters):
                ready = functools.partial(self._ready, index)
                hook = parameter.register_post_accumulate_grad_hook(ready)  # type: ignore[no-untyped-call]
                hooks.callback(hook.remove)
            yield

    def _ready(self, index: int, _: Tensor) -> None:
        if self._sink:
            self._sink(index)

    def _block(self, side: int, exchange: Steps) -> list[Tensor]:
        while len(self._blocks) <= side:
            sizes = [torch.Size(entry.shape).numel() for entry in self.entries]
            spans = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
            block = torch.zeros(sum(spans), dtype=torch.float32, device=self.device)
            parts = zip(block.split_with_sizes(spans), sizes, self.entries, strict=True)
            self._blocks.append([part[:size].view(entry.shape) for part, size, entry in parts])
        exchange.connection.memory["blocks"] = self._blocks
        return self._blocks[side]

    def _backward(self, loss: Tensor, places: list[Tensor], exchange: Steps) -> list[bool]:
        """Returns which parameters got a gradient. A failed push shows at the flush."""
        used = [False] * len(self._parameters)

        def send(index: int) -> None:
            parameter, place = self._parameters[index], places[2 + index]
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
            place.copy_(parameter.grad.detach())
            parameter.grad = None
            with suppress(Error):
                _parameters.follow_stream(exchange, self.device)
                exchange.push(2 + index, place.data_ptr())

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
        self, slot: int, given: Loss, places: list[Tensor], exchange: Steps
    ) -> _library.Handle:
        loss, weight = given if isinstance(given, tuple) and len(given) == 2 else (given, 1)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise Error(f"a slot's loss must be a tensor of one value, and is {loss!r:.80}")
        weight = _arguments.count("a slot's weight", weight, 40)
        with _exchanging():
            exchange.begin(slot, weight)
        used = self._backward(loss, places, exchange)
        for name, parameter in self._frozen.items():
            if parameter.requires_grad and parameter.grad is not None:
                raise Error(f"{name} was frozen when the loop began, and now has a gradient")
        places[0].copy_(torch.tensor(used))
        self._buffers.measure(places[1])
        with _exchanging():
            _parameters.follow_stream(exchange, self.device)
            exchange.push(0, places[0].data_ptr())
            exchange.push(1, places[1].data_ptr())
            flush = exchange.flush()
            exchange.set_loss(slot, loss.item())
        return flush

    def compute(self, step: Step, loss_of: Callable[[int], Loss]) -> Outcome:
        """Leaves each average in its `grad`. If it raises CalledOff, the model is as it was."""
        exchange = step.exchange
        averages = self._block(0, exchange)
        with _exchanging():
            for index, average in enumerate(averages):
                exchange.bind(index, average.data_ptr())
        self._buffers.remember()
        flushes: list[_library.Handle] = []
        for turn, slot in enumerate(step.slots):
            for parameter in self._parameters:
                parameter.grad = None
            try:
                with torch.enable_grad():
                    given = loss_of(slot)
                if turn >= 2:
                    with _exchanging():
                        exchange.wait(flushes[turn - 2])
                # The last slot has the first block, which is where the averages arrive.
                places = self._block((len(step.slots) - 1 - turn) % 2, exchange)
                flushes.append(self._contribute(slot, given, places, exchange))
            finally:
                self._buffers.restore()
        with _exchanging():
            outcome = exchange.commit()
        self._deliver(averages, outcome)
        return outcome

    def _deliver(self, averages: list[Tensor], outcome: Outcome) -> None:
        shares = averages[0].tolist()
        for parameter, share, average in zip(self._parameters, shares, averages[2:], strict=True):
            is_alike = parameter.dtype == average.dtype and parameter.stride() == average.stride()
            if share > 0:
                parameter.grad = average if is_alike else torch.empty_like(parameter).copy_(average)
        if outcome.finite:
            self._buffers.move(averages[1])
