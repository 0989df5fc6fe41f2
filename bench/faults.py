"""Faults that signals cannot cause, for processes that the caller started."""

import contextlib
import ctypes
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PTRACE_CONT, PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT = 7, 17, 0x4206, 0x4207
WAIT_FOR_THREADS = 0x40000000  # __WALL
LARGEST_SEARCHED_BYTES = 2**28  # a sanitizer maps terabytes


class Mapping(NamedTuple):
    start: int
    end: int
    access: str
    file: str


def mappings(pid: int) -> Iterator[Mapping]:
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        bounds, access, *rest = line.split()
        start, end = (int(bound, 16) for bound in bounds.split("-"))
        yield Mapping(start, end, access, " ".join(rest[3:]))


def descriptors(pid: int) -> list[str]:
    found = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found.append(os.readlink(link))
    return found


def local_ports(pid: int) -> set[int]:
    """Of the process's TCP sockets."""
    own = set(descriptors(pid))
    tables = Path(f"/proc/{pid}/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {int(row[1].split(":")[1], 16) for row in rows if f"socket:[{row[9]}]" in own}


def training_thread(pid: int) -> Path:
    threads = Path(f"/proc/{pid}/task").iterdir()
    return next(thread for thread in threads if (thread / "comm").read_text() == "gw-train\n")


def ptrace(request: int, thread: Path) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.ptrace(request, int(thread.name), None, None) != 0:
        raise OSError(ctypes.get_errno(), f"ptrace: {os.strerror(ctypes.get_errno())}")


def is_in_a_product(pid: int, thread: Path) -> bool:
    """Whether a stopped thread is in code that oneDNN generated, and so holds no lock."""
    counter = int((thread / "syscall").read_text().split()[-1], 16)
    return any(each.start <= counter < each.end and not each.file for each in mappings(pid))


@contextlib.contextmanager
def hung_step(pid: int) -> Iterator[None]:
    """Stops a worker's computation, and none of its other threads, as a stuck device would."""
    thread = training_thread(pid)
    ptrace(PTRACE_SEIZE, thread)
    try:
        for _ in range(10_000):
            ptrace(PTRACE_INTERRUPT, thread)
            os.waitpid(int(thread.name), WAIT_FOR_THREADS)
            if is_in_a_product(pid, thread):
                break
            ptrace(PTRACE_CONT, thread)
            time.sleep(0.0005)
        else:
            ptrace(PTRACE_INTERRUPT, thread)
            os.waitpid(int(thread.name), WAIT_FOR_THREADS)
            raise TimeoutError("the worker was never found in a matrix product")
        yield
    finally:
        ptrace(PTRACE_DETACH, thread)


def flip_a_bit(pid: int, wanted: bytes) -> int:
    """In every copy of `wanted` in the process's memory. Returns how many there were."""
    copies = 0
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        for start, end, access, file in mappings(pid):
            if access != "rw-p" or file or end - start > LARGEST_SEARCHED_BYTES:
                continue
            with contextlib.suppress(OSError):  # unmapped since
                content = os.pread(memory.fileno(), end - start, start)
                at = -1
                while (at := content.find(wanted, at + 1)) >= 0:
                    copies += os.pwrite(memory.fileno(), bytes([wanted[0] ^ 1]), start + at)
    return copies
