"""A DataLoader's batches, each of which can be loaded by itself and always comes out the same."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from gradwire._connection import Error
from gradwire._traits import digest
from gradwire.torch import _generators, _settings_of


@dataclass(frozen=True)
class Request:
    number: int
    """By which the caller knows the batch when it comes."""
    seed: str
    indices: list[int]
    epoch: int = 0


class Order:
    """The indices of each batch of one epoch."""

    def __init__(self, batches: Iterable[Iterable[int]]) -> None:
        sizes = []

        def counted(batch: Iterable[int]) -> list[int]:
            indices = list(batch)
            sizes.append(len(indices))
            return indices

        flat = itertools.chain.from_iterable(map(counted, batches))
        self._indices = numpy.fromiter(flat, numpy.int64)
        self._starts = numpy.cumsum([0, *sizes])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, batch: int) -> list[int]:
        indices: list[int] = self._indices[self._starts[batch] : self._starts[batch + 1]].tolist()
        return indices

    @property
    def samples(self) -> int:
        return len(self._indices)

    def digest(self) -> str:
        """Of its beginning, which shows another seed or sampler."""
        return digest(str([self[batch] for batch in range(min(len(self), 64))]))


class _Fetcher(Dataset[tuple[int, Any]]):
    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        self.dataset, self._collate = dataset, collate

    def __getitem__(self, request: Request) -> tuple[int, Any]:
        with _generators.seeded(request.seed):
            if hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(request.epoch)
            if many := getattr(self.dataset, "__getitems__", None):
                return request.number, self._collate(many(request.indices))
            return request.number, self._collate([self.dataset[i] for i in request.indices])


def _unchanged(loaded: Any) -> Any:
    return loaded


class _Requests:
    """A sampler whose requests can be replaced, so that the loader's workers need not be."""

    def __init__(self) -> None:
        self.make: Callable[[], Iterator[Request]] = lambda: iter(())

    def __iter__(self) -> Iterator[Request]:
        return self.make()


class Batches:
    """The given loader is never iterated: it only says what to load, and how."""

    def __init__(self, template: DataLoader[Any], is_persistent: bool) -> None:
        if isinstance(template.dataset, IterableDataset):
            raise Error(
                f"the data set, a {type(template.dataset).__name__}, can only be iterated, and a"
                " worker must be able to load any batch by itself: use one that has __getitem__"
                " and __len__"
            )
        if template.batch_sampler is None:
            raise Error("the loader needs a batch_size or a batch_sampler")
        self._template = template
        self._fetcher = _Fetcher(template.dataset, template.collate_fn)
        self._requests = _Requests()
        self.has_workers = template.num_workers > 0
        self._loader = DataLoader(
            self._fetcher,
            batch_size=None,
            sampler=self._requests,
            collate_fn=_unchanged,
            generator=torch.Generator(),  # or starting it would draw from the global one
            persistent_workers=is_persistent and self.has_workers,
            num_workers=template.num_workers,
            pin_memory=template.pin_memory and torch.cuda.is_available(),
            timeout=template.timeout,
            worker_init_fn=template.worker_init_fn,
            multiprocessing_context=template.multiprocessing_context,
            prefetch_factor=template.prefetch_factor,
        )

    def order(self, seed: str, epoch: int) -> Order:
        template, batches = self._template, self._template.batch_sampler or ()
        with _generators.seeded(f"{seed} epoch {epoch}"):
            for sampler in (template, batches, getattr(batches, "sampler", None)):
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)  # type: ignore[union-attr]
                if isinstance(own := getattr(sampler, "generator", None), torch.Generator):
                    own.manual_seed(torch.initial_seed())
            return Order(batches)

    def settings(self) -> list[object]:
        """If they change, the workers' copies of the data set and the collator are out of date."""
        return _settings_of.summary(self._template.dataset, self._template.collate_fn)

    def load(self, request: Request) -> Any:
        """In this process."""
        return self._fetcher[request][1]

    def stream(self, requests: Callable[[], Iterator[Request]]) -> Iterator[tuple[int, Any]]:
        """Loads ahead, and gives each batch with its number. It ends an earlier stream."""
        self._requests.make = requests
        return iter(self._loader)

    def close(self) -> None:
        """Its workers end once the last stream has been dropped too."""
        self._loader._iterator = None
