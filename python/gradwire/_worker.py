"""An elastic worker's errands, on raw addresses and bytes."""

import ctypes
import enum
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gradwire import _arguments, _library
from gradwire._arguments import Entry, Path
from gradwire._connection import Connection
from gradwire._steps import Steps
from gradwire._traits import Trait


class Chore(enum.Enum):
    """The errands that are not steps. Their numbers are the library's, but for SHOW."""

    SHOW = -1
    """A SAVE that only compares the state with the other workers'."""
    SAVE = 1
    LOAD = 2
    DONE = 3
    DISMISSED = 4


class Metric(enum.IntEnum):
    """The numbers are the library's."""

    LEARNING_RATE = 0
    GRADIENT_NORM = 1
    EPOCH = 2


@dataclass(frozen=True)
class Step:
    """Valid until the next errand. It has no slots if the other workers have committed it."""

    number: int
    slots: list[int]
    job_slots: int
    exchange: Steps
    first_number: int
    """Below `number` in a round of local steps."""


def _convert(trait: Trait) -> _library.Trait:
    sketch = (ctypes.c_double * len(trait.sketch))(*trait.sketch)
    texts = (text.encode() for text in (trait.name, trait.value, trait.scope))
    return _library.Trait(*texts, trait.kind, sketch, len(sketch), trait.tolerance)


def _file(name: str, data: memoryview) -> _library.File:
    address = ctypes.addressof(ctypes.c_char.from_buffer(data))
    return _library.File(name.encode(), address, len(data))


def _one_line(text: str) -> bytes:
    return " ".join(text.split())[:300].encode(errors="replace")


class Worker:
    def __init__(
        self,
        settings: Mapping[str, object],
        entries: Sequence[Entry],
        traits: Sequence[Trait],
        *,
        on_change: str,
        kind: str,
        device: str,
        coordinator: str | None,
        tls: Path | None,
        insecure: bool,
        listen: str | None,
        advertise: str | None,
    ) -> None:
        self.digest: str | None = None
        self.leads = self.is_last = False
        """As the present errand says."""
        failure = self._failure = ctypes.c_char_p()
        close = _library.load().gw_elastic_close
        self.connection = Connection(lambda pointer: close(pointer, failure))
        self._loans: dict[int, Mapping[str, memoryview]] = {}
        self._loan_numbers = itertools.count()
        # The library calls a built-in method back, since Ctrl-C could interrupt a function of ours.
        self._release = _library.Release(self._loans.pop)
        self.connection.memory["loans"] = self._release
        pairs = [
            _library.Setting(_arguments.text("a key", key), _arguments.text(key, str(value)))
            for key, value in settings.items()
        ]
        options = _library.ElasticOptions(
            size=ctypes.sizeof(_library.ElasticOptions),
            settings=(_library.Setting * len(pairs))(*pairs),
            setting_count=len(pairs),
            listen=_arguments.text("listen", listen),
            advertise=_arguments.text("advertise", advertise),
            kind=kind.encode(),
            coordinator=_arguments.text("the coordinator", coordinator),
            tls=_arguments.text("tls", tls),
            device=device.encode(),
            insecure=insecure,
            should_stop=self.connection.should_stop,
            traits=(_library.Trait * len(traits))(*map(_convert, traits)),
            trait_count=len(traits),
            on_change=_arguments.text("on_change", on_change),
            replays=True,
        )
        manifest = _arguments.manifest(entries)
        self._pointer = self.connection.pointer
        self.connection.call("gw_elastic_open", options, manifest, len(manifest), self._pointer)

    def next(self) -> Step | Chore:
        def read() -> Step | Chore:
            found = ctypes.POINTER(_library.Errand)()
            self.connection.call("gw_elastic_next", self._pointer, found)
            errand = found.contents
            self.leads, self.is_last = errand.leads, errand.is_last
            if errand.kind != _library.STEP:
                self.digest = errand.digest.decode() if errand.digest else None
                return Chore.SHOW if errand.may_show else Chore(errand.kind)
            step = errand.step.contents
            exchange = Steps(self.connection, ctypes.c_void_p(errand.exchange))
            slots = step.slots[: step.slot_count]
            return Step(step.number, slots, step.job_slots, exchange, step.first_number)

        return self.connection.use(read)

    def save(self, files: Mapping[str, memoryview]) -> None:
        """The library reads the bytes where they lie, for as long as it needs them."""
        entries = [_file(name, data) for name, data in files.items()]
        array = (_library.File * len(entries))(*entries)
        loan = next(self._loan_numbers)
        self._loans[loan] = dict(files)
        self.connection.call(
            "gw_elastic_lend", self._pointer, array, len(array), self._release, loan
        )

    def show(self, files: Mapping[str, Sequence[memoryview]]) -> None:
        """Each file is in parts, which the library reads during the call."""
        entries = [_file(name, part) for name, parts in files.items() for part in parts]
        array = (_library.File * len(entries))(*entries)
        self.connection.call("gw_elastic_show", self._pointer, array, len(array))

    def set_fingerprint(self, fingerprint: int) -> None:
        set_it = self.connection.library.gw_elastic_set_fingerprint
        self.connection.use(set_it, self._pointer, fingerprint)

    def set_metric(self, metric: Metric, value: float) -> None:
        set_it = self.connection.library.gw_elastic_set_metric
        self.connection.use(set_it, self._pointer, metric, value)

    def log(self, name: str, value: float) -> None:
        encoded = _arguments.text("the name of a logged value", name)
        self.connection.call("gw_elastic_log", self._pointer, encoded, value)

    def stop(self) -> None:
        self.connection.use(self.connection.library.gw_elastic_stop, self._pointer)

    def note_progress(self) -> bool:
        """Returns whether the errand is still wanted."""
        note = self.connection.library.gw_elastic_note_progress
        return bool(self.connection.use(note, self._pointer))

    def share(self, key: int, content: bytes) -> None:
        self.connection.call("gw_elastic_share", self._pointer, key, content, len(content))

    def shared(self, key: int) -> bytes:
        """Empty if no worker has shared a result for the key yet."""
        buffer, size = ctypes.create_string_buffer(_library.SHARED_BYTES), ctypes.c_size_t()
        self.connection.call("gw_elastic_shared", self._pointer, key, buffer, size)
        return buffer.raw[: size.value]

    def claim(self, key: int) -> bool:
        is_mine = ctypes.c_bool()
        self.connection.call("gw_elastic_claim", self._pointer, key, is_mine)
        return is_mine.value

    def file(self, name: str) -> bytes | None:
        def read() -> bytes | None:
            size = ctypes.c_size_t()
            address = self.connection.library.gw_elastic_file(self._pointer, name.encode(), size)
            # ctypes.string_at stops at 2 GiB.
            return bytes((ctypes.c_char * size.value).from_address(address)) if address else None

        return self.connection.use(read)

    def drain(self) -> None:
        self.connection.use(self.connection.library.gw_elastic_drain, self._pointer)

    def fail(self, reason: str) -> None:
        """Ends the job for all its workers."""
        fail = self.connection.library.gw_elastic_fail
        self.connection.use(fail, self._pointer, _one_line(reason))

    def close(self, failure: str | None = None) -> None:
        if failure:
            self._failure.value = _one_line(failure)
        self.connection.close()
