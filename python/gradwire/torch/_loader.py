"""Gives each slot of each step its batch, so that an epoch has every sample once."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from gradwire._connection import Error
from gradwire._traits import Trait
from gradwire._worker import Step
from gradwire.torch._batches import Batches, Order, Request
from gradwire.torch._description import bytes_digest, values_trait
from gradwire.torch._gradients import Loss, weighted
from gradwire.torch._parts import leaves

_PERSISTENT_LIMIT = 4
_DATA_SHARE = 0.01
_SAMPLES = 256  # of a data set, that its description is taken from


class _EmptySlot(BaseException):
    """Ends `loss_of`, whatever exceptions that catches."""


class Loader:
    """What `Elastic.loader` returns. `loader(step, slot)` gives that slot's batch.

    An epoch's batches go to the slots in turn, and each epoch begins with a new step.
    """

    def __init__(self, template: DataLoader[Any], seed: str, loaders: "Loaders") -> None:
        self.template, self._seed, self._loaders = template, seed, loaders
        self._batches = Batches(template, template.persistent_workers)
        self._slots = loaders.slots
        self._order = functools.lru_cache(3)(functools.partial(self._batches.order, seed))
        first = self._order(0)
        if len(first) == 0:
            raise Error("the loader has no batch: its data set is empty, or drop_last drops it all")
        self._epoch_batches = len(first)
        self.steps_per_epoch = -(-len(first) // self._slots)
        self.has_empty_slots = len(first) % self._slots > 0
        self.summary = f"{first.samples} samples in {len(first)} batches (#{first.digest()})"
        self._stream: Iterator[tuple[int, Any]] = iter(())
        self._streamed_slots: Sequence[int] = ()
        self._next_number = 0  # the stream has given all its batches before this one
        self._streamed_epoch = self._checked_step = 0
        self._settings: list[object] = []  # that the workers were started with

    def __len__(self) -> int:
        """The steps in an epoch."""
        return self.steps_per_epoch

    def epoch_of(self, step: int) -> int:
        """Epochs count from 0."""
        return (step - 1) // self.steps_per_epoch

    def epochs_after(self, step: int) -> float:
        """The passes over the data once that step is done."""
        done = (step - 1) % self.steps_per_epoch * self._slots + self.batches_in(step)
        return self.epoch_of(step) + done / self._epoch_batches

    def ends_epoch(self, step: int) -> bool:
        return step % self.steps_per_epoch == 0

    def batches_in(self, step: int) -> int:
        """That many of the first slots have one."""
        done = (step - 1) % self.steps_per_epoch * self._slots
        return min(self._epoch_batches - done, self._slots)

    def _request(self, step: int, slot: int) -> Request:
        order: Order = self._order(self.epoch_of(step))
        if len(order) != self._epoch_batches:
            raise Error(
                f"the loader's sampler gives {self._epoch_batches} batches in the first epoch and"
                f" {len(order)} in a later one, and all epochs must have as many"
            )
        indices = order[(step - 1) % self.steps_per_epoch * self._slots + slot]
        seed = f"{self._seed} {step} {slot}"
        return Request(step * self._slots + slot, seed, indices, self.epoch_of(step))

    def _requests_from(self, first_step: int, slots: Sequence[int]) -> Iterator[Request]:
        """To the epoch's end, where the workers start anew as a DataLoader's do."""
        last_step = (self.epoch_of(first_step) + 1) * self.steps_per_epoch
        for step in range(first_step, min(last_step, self._loaders.steps) + 1):
            yield from (self._request(step, slot) for slot in slots if slot < self.batches_in(step))

    def _load(self, step: int, request: Request, slots: Sequence[int]) -> Any:
        """`slots` are those that this worker expects to load in each step from now on."""
        if not slots or not self._batches.has_workers:
            return self._batches.load(request)
        is_near = 0 <= request.number - self._next_number <= 2 * self._slots
        is_near = is_near and self.epoch_of(step) == self._streamed_epoch
        if step != self._checked_step and self._batches.settings() != self._settings:
            self.close()
        self._checked_step = step
        if slots != self._streamed_slots or not is_near:
            self._stream = iter(())  # which ends its workers, unless they are persistent
            self._stream = self._batches.stream(lambda: self._requests_from(step, slots))
            self._streamed_epoch, self._settings = self.epoch_of(step), self._batches.settings()
        self._streamed_slots = ()  # so that a failure begins a new stream
        batch = next(batch for number, batch in self._stream if number == request.number)
        self._streamed_slots, self._next_number = slots, request.number + 1
        return batch

    def __call__(self, step: int, slot: int) -> Any:
        if step < 1 or not 0 <= slot < self._slots:
            raise Error(
                f"there is no step {step}, slot {slot}: steps count from 1, and slots from 0 to"
                f" {self._slots - 1}"
            )
        self._loaders.note_use(self)
        if slot >= self.batches_in(step):
            raise self._loaders.empty_slot(step, slot)
        request, slots = self._request(step, slot), self._loaders.own_slots(step)
        self._loaders.note_samples(len(request.indices))
        return self._load(step, request, slots if slot in slots else ())

    def whole_step(self, step: int) -> list[Any]:
        """The batches of all slots."""
        slots = range(self._slots) if self._loaders.own_slots(step) else ()
        requests = (self._request(step, slot) for slot in range(self.batches_in(step)))
        return [self._load(step, request, slots) for request in requests]

    def sample(self) -> list[Tensor]:
        """The numbers in some batches from all over the first epoch."""
        size = max(len(self._order(0)[0]), 1)
        count = min(self._epoch_batches, max(_SAMPLES // size, 2))
        places = (divmod(i * self._epoch_batches // count, self._slots) for i in range(count))
        batches = [self._batches.load(self._request(1 + done, slot)) for done, slot in places]
        return [each for each in leaves(batches) if isinstance(each, Tensor) and not each.is_sparse]

    def close(self) -> None:
        """Ends the loader's processes. It starts new ones if it is used again."""
        self._stream, self._streamed_slots = iter(()), ()
        self._batches.close()


class Loaders:
    """A job's loaders, and what they need to know of the step and of `loss_of`'s present call."""

    def __init__(self, slots: int, seed: int) -> None:
        self.slots, self._seed = slots, seed
        self.steps = 0
        self.all: list[Loader] = []
        self.step: Step | None = None
        """The one that is being computed. A probe has none."""
        self._used: list[Loader] | None = None  # during a call of loss_of
        self._samples = 0
        self._persistent: dict[DataLoader[Any], Batches] = {}

    def add(self, template: DataLoader[Any]) -> Loader:
        self.all.append(Loader(template, f"{self._seed} loader {len(self.all)}", self))
        return self.all[-1]

    def for_evaluation(self, template: DataLoader[Any]) -> Batches:
        """The workers of a few persistent loaders are kept, so that one made anew cannot leak."""
        if template not in self._persistent:
            if not template.persistent_workers or len(self._persistent) == _PERSISTENT_LIMIT:
                return Batches(template, is_persistent=False)
            self._persistent[template] = Batches(template, is_persistent=True)
        return self._persistent[template]

    def traits(self, is_reproducible: bool) -> Iterator[Trait]:
        """Another machine may decode or augment a picture slightly differently."""
        for number, loader in enumerate(self.all, 1):
            yield Trait(f"an epoch of loader {number}", loader.summary)
            tensors = loader.sample() if is_reproducible else []
            if whole := [each for each in tensors if each.dtype in (torch.int32, torch.int64)]:
                yield Trait(
                    f"the digest of loader {number}'s tokens or labels", bytes_digest(whole)
                )
            if real := [each for each in tensors if each.is_floating_point()]:
                trait = values_trait(f"loader {number}'s data", "it has other values", real, "")
                yield dataclasses.replace(trait, tolerance=_DATA_SHARE * math.hypot(*trait.sketch))

    @contextmanager
    def computing(self, step: Step) -> Iterator[None]:
        self.step = step
        try:
            yield
        finally:
            self.step = None

    def own_slots(self, step: int) -> Sequence[int]:
        return self.step.slots if self.step and self.step.number == step else ()

    def note_use(self, loader: Loader) -> None:
        if self._used is None or loader in self._used:
            return
        self._used.append(loader)
        if len(self._used) > 1 and any(each.has_empty_slots for each in self._used):
            raise Error(
                "loss_of reads several loaders, and one of them leaves slots without a batch at the"
                " end of an epoch: make its number of batches a multiple of `slots`"
            )

    def note_samples(self, count: int) -> None:
        self._samples = self._samples or count

    def empty_slot(self, step: int, slot: int) -> BaseException:
        if self._used is None:
            return Error(f"slot {slot} has no batch in step {step}, which ends an epoch")
        return _EmptySlot()

    def weighted_loss(
        self, loss_of: Callable[[int, int], Loss], step: int, slot: int
    ) -> tuple[Tensor, int]:
        """Unless `loss_of` gives a weight, that is the number of samples in its first batch."""
        self._used, self._samples = [], 0
        try:
            given = loss_of(step, slot)
            return weighted(given, self._samples or 1)
        except _EmptySlot:
            return torch.zeros(()), 0
        finally:
            self._used = None

    def close(self) -> None:
        self._persistent.clear()
        for loader in self.all:
            loader.close()
