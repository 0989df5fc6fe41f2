"""Averages the gradients of a DistributedDataParallel, as its communication hook."""

import weakref
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from gradwire._connection import Error
from gradwire._steps import Outcome, Rank
from gradwire.torch import _parameters


class BucketAverager:
    def __init__(
        self, model: DistributedDataParallel, parameters: Mapping[str, Tensor], rank: Rank
    ) -> None:
        self.rank = rank
        self.outcome: Outcome | None = None
        self._model = weakref.ref(model)
        self._names = list(parameters)
        self._types = [parameter.dtype for parameter in parameters.values()]
        self._indices = {id(each): index for index, each in enumerate(parameters.values())}
        self._pending: list[tuple[Future[Tensor], Tensor]] = []

    def _weight(self) -> int:
        """Under `join`, a rank that has run out of data is called outside any backward pass."""
        counts_anyway = getattr(self._model(), "_divide_by_initial_world_size", True)
        return int(counts_anyway or torch._C._current_graph_task_id() != -1)

    def _index_of(self, parameter: Tensor, buffer: Tensor) -> int:
        index = self._indices.get(id(parameter))
        if index is None:
            raise Error("a parameter was frozen between DistributedDataParallel and register")
        if buffer.layout != torch.strided:
            raise _parameters.sparse_error(self._names[index])
        if buffer.dtype != self._types[index]:
            raise Error(
                f"parameter {self._names[index]} was of {self._types[index]} at register, and its"
                f" gradient is of {buffer.dtype}: convert the model before DistributedDataParallel"
            )
        return index

    def _push(self, bucket: GradBucket) -> Future[Tensor]:
        """By parameter, since DDP deals its buckets anew after the first step."""
        buffer = bucket.buffer()
        indices = [self._index_of(parameter, buffer) for parameter in bucket.parameters()]
        self.rank.connection.memory[bucket.index()] = buffer
        _parameters.follow_stream(self.rank, buffer.device)
        if not self._pending:
            self.rank.start(self._weight())
        addresses = map(Tensor.data_ptr, bucket.gradients())
        self.rank.push_in_place(list(zip(indices, addresses, strict=True)))
        future: Future[Tensor] = Future(devices=[buffer.device] if buffer.is_cuda else None)
        self._pending.append((future, buffer))
        return future

    def _finish(self) -> None:
        self.outcome = self.rank.commit()
        self.rank.connection.memory.clear()
        pending, self._pending = self._pending, []
        for future, buffer in pending:
            future.set_result(buffer)

    def reduce(self, bucket: GradBucket) -> Future[Tensor]:
        """The last bucket waits, as DDP would next, so that a failure is raised by backward()."""
        try:
            future = self._push(bucket)
            if bucket.is_last():
                self._finish()
        except BaseException:
            self.rank.connection.close()
            for waiting, buffer in self._pending:  # DDP would wait for them without end
                waiting.set_result(buffer)
            self._pending.clear()
            raise
        return future


class _Registration:
    """DDP takes one hook in its life, so a later `register` changes what that one calls."""

    def __init__(self, model: DistributedDataParallel, averager: BucketAverager) -> None:
        self.averager = averager
        model.register_comm_hook(self, _Registration.reduce)
        # DDP's reducer keeps us. This list serves only its reducer in Python, and would be copied
        # and pickled. A copy builds a reducer of its own, which averages over the process group.
        getattr(model, "_comm_hooks", [None]).pop()

    def reduce(self, bucket: GradBucket) -> Future[Tensor]:
        return self.averager.reduce(bucket)


_registrations: "weakref.WeakKeyDictionary[nn.Module, _Registration]" = weakref.WeakKeyDictionary()


def attach(model: DistributedDataParallel, job: str, join: Callable[..., Rank]) -> BucketAverager:
    """`join` is `Rank` with the user's options."""
    if getattr(model, "skip_all_reduce_unused_params", False):
        raise Error("skip_all_reduce_unused_params hides buckets from a hook: leave it False")
    if getattr(model, "_use_python_reducer", False):
        raise Error('optimize_ddp="python_reducer" has no buckets for a hook: use another setting')
    parameters = _parameters.trainable(model.module, model.parameters_to_ignore)
    registration = _registrations.get(model)
    if registration:
        registration.averager.rank.connection.close()
    rank = join(
        job,
        [_parameters.entry(name, each, each.dtype) for name, each in parameters.items()],
        rank=dist.get_rank(model.process_group),
        world=dist.get_world_size(model.process_group),
        device=str(_parameters.device_of(parameters)),
    )
    averager = BucketAverager(model, parameters, rank)
    if registration:
        registration.averager = averager
        return averager
    try:
        _registrations[model] = _Registration(model, averager)
    except BaseException:
        rank.connection.close()
        raise
    return averager
