"""The exchange for NumPy arrays, and for anything else with a buffer."""

import math
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any

import numpy
from numpy.typing import NDArray

from gradwire._arguments import Entry, Path
from gradwire._connection import Error
from gradwire._steps import Outcome, Rank, Statistics

Buffer = Any  # collections.abc.Buffer, from Python 3.12 on


class Exchange:
    """One of `world` ranks that average float32 tensors, step after step.

    `shapes` names the tensors, in the same order on every rank: they leave from the last one back.
    The first rank brings the job into being, and each waits here for all the others. `coordinator`,
    `tls` and `insecure` default to GRADWIRE_COORDINATOR, GRADWIRE_TLS and GRADWIRE_INSECURE.
    `timeout` is how many seconds a rank may wait without any progress. An earlier exchange of this
    process with the same job and rank is closed first.
    """

    __module__ = "gradwire"

    def __init__(
        self,
        job: str,
        shapes: Mapping[str, int | Sequence[int]],
        *,
        rank: int,
        world: int,
        codec: str = "none",
        ratio: float = 0.1,
        seed: int = 0,
        timeout: float = 30,
        bucket_bytes: int | None = None,
        coordinator: str | None = None,
        tls: Path | None = None,
        insecure: bool = False,
    ) -> None:
        self._entries = [
            Entry(name, tuple(shape) if isinstance(shape, Sequence) else (shape,))
            for name, shape in shapes.items()
        ]
        self._indices = {name: index for index, name in enumerate(shapes)}
        self._pushed: set[int] | None = None  # in the step that is open
        self._rank = Rank(
            job,
            self._entries,
            rank=rank,
            world=world,
            codec=codec,
            ratio=ratio,
            seed=seed,
            timeout=timeout,
            bucket_bytes=bucket_bytes,
            coordinator=coordinator,
            tls=tls,
            insecure=insecure,
        )

    def average(
        self, tensors: Mapping[str, Buffer], *, weight: int = 1, loss: float | None = None
    ) -> Outcome:
        """A whole step: replaces each tensor with its mean over the ranks, by their weights."""
        arrays = {name: self._array(name, tensor, True) for name, tensor in tensors.items()}
        loss = None if loss is None else float(loss)
        self.begin(weight)
        for name, array in reversed(arrays.items()):
            self.push(name, array)
        return self.commit(loss)

    def begin(self, weight: int = 1) -> None:
        """Opens a step, in which this rank counts for `weight`: its samples, say."""
        with self._rank.connection.turn():
            self._rank.start(weight)
            self._pushed = set()

    def push(self, name: str, tensor: Buffer | None, *, out: Buffer | None = None) -> None:
        """Hands a tensor over, or None for zeros, and does not wait.

        Its average goes to `out`, or else over it. Leave both alone until the commit.
        """
        source = None if tensor is None else self._array(name, tensor, out is None)
        target = source if out is None else self._array(name, out, True)
        index = self._index(name)
        with self._rank.connection.turn():
            pushed = self._open_step()
            if index in pushed:
                raise Error(f"tensor {name} was already pushed in this step")
            self._rank.connection.memory[index] = source, target
            self._rank.bind(index, None if target is None else target.ctypes.data)
            pushed.add(index)
            self._rank.push(index, None if source is None else source.ctypes.data)

    def commit(self, loss: float | None = None) -> Outcome:
        """Waits until every rank has the averages. A tensor that was not pushed counts as zeros."""
        with self._rank.connection.turn():
            pushed = self._open_step()
            if loss is not None:
                self._rank.set_loss(self._rank.rank, float(loss))
            for index in set(range(len(self._entries))) - pushed:
                self._rank.bind(index, None)
            outcome = self._rank.commit()
            self._pushed = None
            self._rank.connection.memory.clear()
            return outcome

    def statistics(self) -> Statistics:
        return self._rank.statistics()

    def close(self) -> None:
        """Leaves the job. Any thread may, and so ends a wait on another.

        The job has succeeded once every rank has left, unless one did so because of an exception.
        """
        self._rank.connection.close()

    def __enter__(self) -> "Exchange":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def _open_step(self) -> set[int]:
        if self._pushed is None:
            raise Error("no step is open: call begin() first")
        return self._pushed

    def _index(self, name: str) -> int:
        if name not in self._indices:
            raise Error(f"there is no tensor {name!r} among the exchange's shapes")
        return self._indices[name]

    def _array(self, name: str, tensor: Buffer, is_written: bool) -> NDArray[numpy.float32]:
        """A view, never a copy. A flat one stands for any shape, and bytes for float32 values."""
        shape = self._entries[self._index(name)].shape
        try:
            array = (
                tensor if isinstance(tensor, numpy.ndarray) else numpy.asarray(memoryview(tensor))
            )
        except (TypeError, ValueError, BufferError):
            raise Error(f"tensor {name} is a {type(tensor).__name__}, without a buffer") from None
        if not array.flags.c_contiguous:
            raise Error(f"tensor {name} is not contiguous in C order")
        if array is not tensor and array.dtype == numpy.uint8 and array.size % 4 == 0:
            array = array.reshape(-1).view(numpy.float32)
        if array.dtype != numpy.float32 or not array.flags.aligned:
            raise Error(f"tensor {name} must hold aligned float32 values, and has {array.dtype}")
        if array.shape not in (shape, (math.prod(shape),)):
            raise Error(f"tensor {name} has shape {array.shape}, and was declared with {shape}")
        if is_written and not array.flags.writeable:
            raise Error(f"tensor {name} is read-only, so its average needs another place")
        return array
