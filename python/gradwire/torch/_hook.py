"""The communication hook for DistributedDataParallel."""

import weakref
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from gradwire._arguments import Path
from gradwire._connection import Error
from gradwire._steps import Outcome, Rank, Statistics
from gradwire.torch import _parameters


class Hook:
    """What `register` returns. It needs no attention: the model keeps it, and an exit closes it."""

    def __init__(
        self, model: DistributedDataParallel, parameters: Mapping[str, Tensor], rank: Rank
    ) -> None:
        self.outcome: Outcome | None = None
        """Of the last step: whether it was finite, and if not, which rank and parameter."""
        self._model = weakref.ref(model)
        self._names = list(parameters)
        self._types = [parameter.dtype for parameter in parameters.values()]
        self._indices = {id(each): index for index, each in enumerate(parameters.values())}
        self._rank = rank
        self._pending: list[tuple[Future[Tensor], Tensor]] = []

    def statistics(self) -> Statistics:
        return self._rank.statistics()

    def close(self) -> None:
        """Leaves the job, which has succeeded once every rank has left without an exception."""
        self._rank.connection.close()

    def __reduce__(self) -> tuple[type["Hook"], tuple[()]]:
        """For a script that keeps its hook in something that it copies or saves."""
        return _CopiedHook, ()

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
        self._rank.connection.memory[bucket.index()] = buffer
        _parameters.follow_stream(self._rank, buffer.device)
        if not self._pending:
            self._rank.start(self._weight())
        addresses = map(Tensor.data_ptr, bucket.gradients())
        self._rank.push_in_place(list(zip(indices, addresses, strict=True)))
        future: Future[Tensor] = Future(devices=[buffer.device] if buffer.is_cuda else None)
        self._pending.append((future, buffer))
        return future

    def _finish(self) -> None:
        self.outcome = self._rank.commit()
        self._rank.connection.memory.clear()
        pending, self._pending = self._pending, []
        for future, buffer in pending:
            future.set_result(buffer)

    def _reduce(self, bucket: GradBucket) -> Future[Tensor]:
        """The last bucket waits, as DDP would next, so that a failure is raised by backward()."""
        try:
            future = self._push(bucket)
            if bucket.is_last():
                self._finish()
        except BaseException:
            self.close()
            for waiting, buffer in self._pending:  # DDP would wait for them without end
                waiting.set_result(buffer)
            self._pending.clear()
            raise
        return future


class _CopiedHook(Hook):
    """It has no part in the original's job, and so cannot close that."""

    def __init__(self) -> None:
        self.outcome = None

    def statistics(self) -> Statistics:
        raise Error("this is a copy of a hook, and has no job: ask the one that register returned")

    def close(self) -> None:
        pass


class _Registration:
    """DDP takes one hook in its life, so a later `register` changes what that one calls."""

    def __init__(self, model: DistributedDataParallel, hook: Hook) -> None:
        self.hook = hook
        model.register_comm_hook(self, _Registration.reduce)
        # DDP's reducer keeps us. This list serves only its reducer in Python, and would be copied
        # and pickled. A copy builds a reducer of its own, which averages over the process group.
        getattr(model, "_comm_hooks", [None]).pop()

    def reduce(self, bucket: GradBucket) -> Future[Tensor]:
        return self.hook._reduce(bucket)


_registrations: "weakref.WeakKeyDictionary[nn.Module, _Registration]" = weakref.WeakKeyDictionary()


def register(
    model: nn.Module,
    job: str,
    *,
    codec: str = "none",
    ratio: float = 0.1,
    seed: int = 0,
    timeout: float = 600,
    bucket_bytes: int | None = None,
    coordinator: str | None = None,
    tls: Path | None = None,
    insecure: bool = False,
) -> Hook:
    """Has a DistributedDataParallel's gradients averaged by the servers. Call it on every rank.

    The first rank brings the job into being, and each waits here for all the others. `coordinator`,
    `tls` and `insecure` default to GRADWIRE_COORDINATOR, GRADWIRE_TLS and GRADWIRE_INSECURE.
    `timeout` is how many seconds a rank may wait without any progress.

    An earlier hook of this model, or of this job in this process, is closed first. A copy of the
    model has no hook: like any DistributedDataParallel, it averages over its process group.
    """
    model = _parameters.uncompiled(model)
    if not isinstance(model, DistributedDataParallel):
        raise Error(f"register takes a DistributedDataParallel, not a {type(model).__name__}")
    if getattr(model, "skip_all_reduce_unused_params", False):
        raise Error("skip_all_reduce_unused_params hides buckets from a hook: leave it False")
    if getattr(model, "_use_python_reducer", False):
        raise Error('optimize_ddp="python_reducer" has no buckets for a hook: use another setting')
    parameters = _parameters.trainable(model.module, model.parameters_to_ignore)
    registration = _registrations.get(model)
    if registration:
        registration.hook.close()
    rank = Rank(
        job,
        [_parameters.entry(name, each, each.dtype) for name, each in parameters.items()],
        rank=dist.get_rank(model.process_group),
        world=dist.get_world_size(model.process_group),
        codec=codec,
        ratio=ratio,
        seed=seed,
        timeout=timeout,
        bucket_bytes=bucket_bytes,
        coordinator=coordinator,
        tls=tls,
        insecure=insecure,
        device=str(_parameters.device_of(parameters)),
    )
    hook = Hook(model, parameters, rank)
    if registration:
        registration.hook = hook
        return hook
    try:
        _registrations[model] = _Registration(model, hook)
    except BaseException:
        hook.close()
        raise
    return hook
