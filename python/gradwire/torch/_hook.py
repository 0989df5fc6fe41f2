"""`register`, which sends the gradients of a DDP or FSDP2 model through the servers."""

import functools
import inspect
import os
import warnings
from collections.abc import Mapping
from typing import Protocol

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradwire._arguments import Path
from gradwire._connection import Error
from gradwire._steps import Outcome, Rank, Statistics
from gradwire.torch import _ddp, _parameters


class _Averager(Protocol):
    rank: Rank
    outcome: Outcome | None


class Hook:
    """What `register` returns. A script need not keep it, and an exit closes it."""

    def __init__(self, averager: _Averager | None = None) -> None:
        """A single process has no averager."""
        self._averager = averager

    @property
    def outcome(self) -> Outcome | None:
        """Of the last step: whether it was finite, and if not, which rank and parameter."""
        return self._averager.outcome if self._averager else None

    def statistics(self) -> Statistics:
        return self._averager.rank.statistics() if self._averager else Statistics(0, 0, 0, 0, 0, 0)

    def close(self) -> None:
        """Leaves the job, which has succeeded once every rank has left without an exception."""
        if self._averager:
            self._averager.rank.connection.close()

    def __reduce__(self) -> tuple[type["Hook"], tuple[()]]:
        """For a script that keeps its hook in something that it copies or saves."""
        return _CopiedHook, ()


class _CopiedHook(Hook):
    """It has no part in the original's job, and so cannot close that."""

    def statistics(self) -> Statistics:
        raise Error("this is a copy of a hook, and has no job: ask the one that register returned")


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
    """Has a DDP or FSDP2 model's gradients averaged by the servers. Call it on every rank.

    The first rank brings the job into being, and each waits here for all the others. `coordinator`,
    `tls` and `insecure` default to GRADWIRE_COORDINATOR, GRADWIRE_TLS and GRADWIRE_INSECURE.
    `timeout` is how many seconds a rank may wait without any progress.

    An FSDP2 model must be sharded within each machine, and its shards are averaged between the
    machines. A plain model in a single process has nothing to average, and gets only a warning.

    An earlier hook of this model, or of this job in this process, is closed first. A copy of the
    model has no hook: like any DistributedDataParallel, it averages over its process group.
    """
    join = functools.partial(
        Rank,
        codec=codec,
        ratio=ratio,
        seed=seed,
        timeout=timeout,
        bucket_bytes=bucket_bytes,
        coordinator=coordinator,
        tls=tls,
        insecure=insecure,
    )
    model = _parameters.uncompiled(model)
    if isinstance(model, DistributedDataParallel):
        return Hook(_ddp.attach(model, job, join))
    if isinstance(model, nn.Module):
        from gradwire.torch import _fsdp  # FSDP takes a second to import

        if _fsdp.sharded_modules(model):
            return Hook(_fsdp.attach(model, job, join))
        if _process_count() == 1:
            warnings.warn(f"job {job} is a single process, so Gradwire is not used", stacklevel=2)
            return Hook()
    message = (
        "register takes a DistributedDataParallel or a model after fully_shard, not a"
        f" {type(model).__name__}"
    )
    if not dist.is_initialized() and _process_count() > 1:
        message += f": WORLD_SIZE is {_process_count()}, but there is no process group"
    raise Error(message)


def _process_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.getenv("WORLD_SIZE") or 1)


def check_options(job: str, options: Mapping[str, object]) -> None:
    """For a caller that registers later, so that a misspelt keyword fails where it was written."""
    inspect.signature(register).bind(None, job, **options)
