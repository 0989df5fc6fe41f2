"""A step's functions, on raw addresses: what the NumPy and the PyTorch sides share."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, fields

from gradwire import _arguments, _library
from gradwire._arguments import Entry, Path
from gradwire._connection import Connection


@dataclass(frozen=True)
class Outcome:
    """Of a step; the same on every rank."""

    loss: float
    """The weighted mean of the losses that were given, or NaN if none was."""
    finite: bool
    """If not, an average holds an infinity or a NaN, and the update is best skipped."""
    non_finite_rank: int | None = None
    """The lowest rank that sent one. None if all was finite until the mean was encoded."""
    non_finite_tensor: str | None = None
    """The name of a tensor in which it did."""


@dataclass(frozen=True)
class Statistics:
    """Since the job was opened."""

    steps: int
    bytes_raw: int
    """What was sent, as fp32."""
    bytes_sent: int
    bytes_received: int
    communication_seconds: float
    hidden_share: float
    """Of that time: the part in which the caller was not waiting."""


class Steps:
    """Addresses are of their entry's type. Their memory belongs in the connection's `memory`."""

    def __init__(self, connection: Connection, exchange: ctypes.c_void_p) -> None:
        self.connection = connection
        self._exchange = exchange

    def follow(self, stream: int) -> None:
        self.connection.use(self.connection.library.gw_exchange_set_stream, self._exchange, stream)

    def bind(self, tensor: int, average: int | None) -> None:
        self.connection.call("gw_exchange_bind", self._exchange, tensor, average)

    def begin(self, slot: int, weight: int) -> None:
        weight = _arguments.count("the weight", weight, 40)
        self.connection.call("gw_exchange_begin", self._exchange, slot, weight)

    def push(self, tensor: int, gradient: int | None) -> None:
        self.connection.call("gw_exchange_push", self._exchange, tensor, gradient, None)

    def push_in_place(self, gradients: Sequence[tuple[int, int]]) -> None:
        """Takes each tensor with its address, which also gets its average."""
        entries = [_library.PushEntry(tensor, address, address) for tensor, address in gradients]
        array = (_library.PushEntry * len(entries))(*entries)
        self.connection.call("gw_exchange_push_many", self._exchange, array, len(array))

    def set_loss(self, slot: int, loss: float) -> None:
        self.connection.call("gw_exchange_set_loss", self._exchange, slot, loss)

    def flush(self) -> _library.Handle:
        handle = _library.Handle()
        self.connection.call("gw_exchange_flush", self._exchange, handle)
        return handle

    def reuse(self, slot: int) -> _library.Handle | None:
        """Sends a slot that was finished before a fault, if it was kept, and gives its flush."""
        handle, is_reused = _library.Handle(), ctypes.c_bool()
        self.connection.call("gw_exchange_reuse", self._exchange, slot, handle, is_reused)
        return handle if is_reused else None

    def suspend(self, slot: int) -> None:
        self.connection.use(self.connection.library.gw_exchange_suspend, self._exchange, slot)

    def wait(self, handle: _library.Handle) -> None:
        self.connection.call("gw_handle_wait", self._exchange, handle, -1)

    def commit(self) -> Outcome:
        def read() -> Outcome:
            outcome = ctypes.POINTER(_library.Outcome)()
            self.connection.call("gw_exchange_commit", self._exchange, outcome)
            return self._describe(outcome.contents)

        return self.connection.use(read)

    def _describe(self, found: _library.Outcome) -> Outcome:
        return Outcome(found.loss, found.finite)

    def statistics(self) -> Statistics:
        def read() -> Statistics:
            found = self.connection.library.gw_exchange_statistics(self._exchange).contents
            return Statistics(*(getattr(found, field.name) for field in fields(Statistics)))

        return self.connection.use(read)


# By coordinator, job and rank: those of this process that have joined.
_ranks: "weakref.WeakValueDictionary[tuple[object, str, int], Connection]" = (
    weakref.WeakValueDictionary()
)


class Rank(Steps):
    """A fixed rank, whose slot is its number. Making one waits for all the others.

    It takes the place of an earlier one of this process, which may only be waiting to be collected.
    """

    def __init__(
        self,
        job: str,
        entries: Sequence[Entry],
        *,
        rank: int,
        world: int,
        codec: str,
        ratio: float,
        seed: int,
        timeout: float,
        bucket_bytes: int | None,
        coordinator: str | None,
        tls: Path | None,
        insecure: bool,
        device: str = "cpu",
    ) -> None:
        library = _library.load()
        connection = Connection(library.gw_exchange_close, library.gw_exchange_abort)
        super().__init__(connection, connection.pointer)
        self.rank = _arguments.count("the rank", rank, 32)
        options = _library.ExchangeOptions(
            size=ctypes.sizeof(_library.ExchangeOptions),
            coordinator=_arguments.text("the coordinator", coordinator),
            job=_arguments.text("the job's name", job),
            rank=self.rank,
            world=_arguments.count("the world", world, 32),
            codec=_arguments.text("the codec", codec),
            ratio=_arguments.share("the ratio", ratio),
            seed=_arguments.count("the seed", seed),
            bucket_bytes=_arguments.count("bucket_bytes", bucket_bytes or 0),
            timeout_ms=_arguments.milliseconds("the timeout", timeout),
            insecure=insecure,
            tls=_arguments.text("tls", tls),
            device=device.encode(),
            should_stop=connection.should_stop,
        )
        manifest = _arguments.manifest(entries)
        self._names = [entry.name for entry in entries]
        self._world = options.world
        place = coordinator or os.environ.get("GRADWIRE_COORDINATOR"), job, self.rank
        if earlier := _ranks.get(place):
            earlier.close_if_idle(
                f"job {job} has been opened again in this process, which closed this earlier use of"
                " it: give each model or exchange that is in use at one time a name of its own"
            )
        connection.call("gw_exchange_open", options, manifest, len(manifest), connection.pointer)
        _ranks[place] = connection

    def _describe(self, found: _library.Outcome) -> Outcome:
        if found.finite:
            return super()._describe(found)
        rank = found.non_finite_slot if found.non_finite_slot < self._world else None
        return Outcome(found.loss, False, rank, self._names[found.non_finite_tensor])

    def start(self, weight: int) -> None:
        """The next step, and this rank's slot in it."""
        weight = _arguments.count("the weight", weight, 40)
        step = ctypes.POINTER(_library.Step)()
        self.connection.call("gw_exchange_next", self._exchange, step)
        self.begin(self.rank, weight)
