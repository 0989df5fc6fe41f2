"""Averages this rank's shards of the gradients with the same shards of the other machines."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from gradwire._arguments import Entry
from gradwire._connection import Error
from gradwire._steps import Outcome, Rank
from gradwire.torch import _parameters

_FLAGS = 0  # the manifest's first tensor, which leaves last


def _local(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return cast(DTensor, tensor).to_local()


def _gradient_type(parameter: Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def manifest(parameters: Mapping[str, Tensor]) -> list[Entry]:
    """The flags say for each parameter whether it has a gradient, and then whether any came late.

    A parameter with fewer rows than there are ranks has empty shards, which have only their flags.
    """
    return [Entry("gradwire.flags", [len(parameters) + 1], is_exact=True)] + [
        _parameters.entry(name, _local(each), _gradient_type(each))
        for name, each in parameters.items()
        if _local(each).numel()
    ]


class ShardAverager:
    """A gradient is taken from its parameter while it travels, and `finish` puts it back.

    Under reentrant checkpointing, FSDP reduces a module once for each time that it ran, so more of
    a gradient may come after that was sent. Such a late part lands in a new `grad`, and the step is
    averaged once more with it. From then on, that parameter waits for the end of the backward pass.
    """

    def __init__(self, parameters: Mapping[str, Tensor], rank: Rank, ranks: Sequence[int]) -> None:
        """`ranks` has the global rank for each rank of the job."""
        self.rank = rank
        self.outcome: Outcome | None = None
        self._parameters = parameters
        self._ranks = ranks
        self._device = _parameters.device_of(parameters)
        self._types = {name: _gradient_type(each) for name, each in parameters.items()}
        self._indices = {entry.name: index for index, entry in enumerate(manifest(parameters))}
        self._travelling: dict[str, Tensor] = {}
        self._waits_for_end: set[str] = set()
        self._failure: Error | None = None

    @property
    def is_in_step(self) -> bool:
        return bool(self._travelling)

    def offer(self, name: str) -> None:
        """FSDP has just added to this parameter's gradient."""
        if name in self._travelling:
            self._waits_for_end.add(name)
        elif name not in self._waits_for_end:
            self._send(name)

    def finish(self) -> None:
        """Waits until every gradient is the mean over the machines."""
        while self._average():
            pass

    def _send(self, name: str) -> None:
        parameter, dtype = self._parameters[name], self._types[name]
        gradient = parameter.grad
        if gradient is None:  # another machine may have used the parameter
            gradient = torch.zeros_like(parameter, dtype=dtype)
        if gradient.dtype != dtype:
            raise Error(
                f"the gradient of {name} is of {gradient.dtype}, and was to be of {dtype}: convert"
                " the model before register"
            )
        if not _local(gradient).is_contiguous():
            gradient = gradient.clone(memory_format=torch.contiguous_format)
        if not self._travelling:
            self._try(lambda: self.rank.start(1))
        self._travelling[name], parameter.grad = gradient, None
        if name in self._indices:
            self._try(lambda: self._push(self._indices[name], _local(gradient)))

    def _try(self, call: Callable[[], object]) -> None:
        """Leaves a failure of the job to `finish`.

        The ranks of a machine hear of it at different moments. One that raised at once would leave
        the others waiting in FSDP's next collective.
        """
        try:
            if not self._failure:
                call()
        except Error as error:
            self._failure = error

    def _push(self, index: int, values: Tensor) -> None:
        self.rank.connection.memory[index] = values
        _parameters.follow_stream(self.rank, self._device)
        self.rank.push_in_place([(index, values.data_ptr())])

    def _average(self) -> bool:
        """Returns whether any machine had a late part, which is now in its gradient."""
        parameters = self._parameters.items()
        used = [name in self._travelling or each.grad is not None for name, each in parameters]
        has_late = any(self._parameters[name].grad is not None for name in self._travelling)
        for name in reversed(list(self._parameters)):
            if name not in self._travelling:
                self._send(name)
        if self._failure:
            raise self._failure
        flags = torch.tensor([*used, has_late], dtype=torch.float32, device=self._device)
        self._push(_FLAGS, flags)
        self.outcome = self._with_global_rank(self.rank.commit())
        self.rank.connection.memory.clear()
        *used_anywhere, has_late_anywhere = flags.tolist()
        for (name, parameter), is_used in zip(parameters, used_anywhere, strict=True):
            average = self._travelling.pop(name)
            if parameter.grad is not None:
                _local(average).add_(_local(parameter.grad))
            parameter.grad = average if is_used else None
        return bool(has_late_anywhere)

    def _with_global_rank(self, outcome: Outcome) -> Outcome:
        if outcome.non_finite_rank is None:
            return outcome
        return dataclasses.replace(outcome, non_finite_rank=self._ranks[outcome.non_finite_rank])
