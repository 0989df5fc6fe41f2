"""The share of useful time under Gradwire and under torchft, with a worker killed every 10 s.

The share is the rate of batches in committed steps, over the same system's rate without faults.
Batches are counted since the two differ while a worker is missing: torchft's steps have fewer
batches, and Gradwire's take longer. The longest-running worker gets SIGKILL, and a new interpreter
starts at once. Each batch includes a sleep, which stands for a device's work, so that the workers
do not compete for cores.

torchft listens on every interface. So all runs in a network namespace that has only loopback.
Install torchft in a directory of its own, since it needs an older protobuf than the tests:

    pip install --target DIR --no-deps torchft==0.2.0
    pip install --target DIR 'opentelemetry-sdk==1.39.*' \\
        'opentelemetry-exporter-otlp-proto-http==1.39.*'
"""

import argparse
import itertools
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cluster import BUILD, ROOT, Cluster
from report import print_table

WORKER = Path(__file__).with_name("useful_time_worker.py")
START_SECONDS = 300
LIGHTHOUSE = """
import signal, sys
from torchft.coordination import LighthouseServer
server = LighthouseServer("127.0.0.1:0", 1, int(sys.argv[1]), 100, int(sys.argv[2]))
print(server.address().rsplit(":")[-1], flush=True)
signal.pause()
"""


@dataclass(frozen=True)
class System:
    arguments: Sequence[str]  # of a worker
    environment: dict[str, str]


class Commit(NamedTuple):
    time: float
    worker: int
    step: int
    batches: int


@contextmanager
def gradwire() -> Iterator[System]:
    with Cluster() as cluster:
        cluster.add("server", "--threads", 1)
        library = BUILD / "lib" / "libgradwire.so"
        environment = {"PYTHONPATH": str(ROOT / "python"), "GRADWIRE_LIBRARY": str(library)}
        yield System(["gradwire", cluster.address], environment)


@contextmanager
def torchft(directory: Path, join_ms: int, heartbeat_ms: int, timeout: float) -> Iterator[System]:
    environment = {
        "PYTHONPATH": str(directory),
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCHFT_USE_OTEL": "false",
        "RUST_LOG": "error",
    }
    command = [sys.executable, "-c", LIGHTHOUSE, str(join_ms), str(heartbeat_ms)]
    with subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, text=True
    ) as lighthouse:
        try:
            if not (lighthouse.stdout and (port := lighthouse.stdout.readline().strip())):
                raise RuntimeError(f"torchft's lighthouse did not start from {directory}")
            yield System(
                ["torchft", f"http://127.0.0.1:{port}", f"--timeout={timeout}"], environment
            )
        finally:
            lighthouse.kill()


class Workers(ExitStack):
    def __init__(self, system: System, options: argparse.Namespace) -> None:
        super().__init__()
        self.system, self.options = system, options
        directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="gradwire-")))
        self.commits_file, self.log = directory / "commits", directory / "log"
        self.commits_file.touch()
        self.numbers = itertools.count()
        self.processes: list[subprocess.Popen[bytes]] = []
        self.crashes = 0

    def start(self) -> None:
        command = [
            *(sys.executable, str(WORKER), *self.system.arguments, str(self.commits_file)),
            f"--number={next(self.numbers)}",
            f"--workers={self.options.workers}",
            f"--device-seconds={self.options.device_seconds}",
        ]
        environment = os.environ | self.system.environment | {"OMP_NUM_THREADS": "1"}
        with self.log.open("a") as log:
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)
        self.processes.append(process)

    def kill_oldest(self) -> None:
        self.processes.pop(0).kill()
        self.start()

    def supervise(self, until: float) -> None:
        """A worker that ends by itself is replaced too."""
        while time.monotonic() < until:
            time.sleep(0.05)
            for process in [each for each in self.processes if each.poll() is not None]:
                self.processes.remove(process)
                self.crashes += 1
                self.start()

    def commits(self) -> list[Commit]:
        lines = (line.split() for line in self.commits_file.read_text().split("\n")[:-1])
        return sorted(Commit(float(when), *map(int, rest)) for when, *rest in lines)

    def start_all(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        for _ in range(self.options.workers):
            self.start()
        while len({commit.worker for commit in self.commits()}) < self.options.workers:
            self.supervise(time.monotonic() + 1)
            if self.crashes or time.monotonic() > deadline:
                raise RuntimeError(f"the workers did not start:\n{self.log.read_text()[-4000:]}")
        self.supervise(time.monotonic() + 2)


def progress(commits: Sequence[Commit], start: float, end: float) -> tuple[float, float]:
    """Batches a second, and the longest gap. A step that is trained again counts only once."""
    batches, furthest, times = 0, 0, [start, end]
    for commit in commits:
        if commit.step > furthest and start <= commit.time < end:
            batches += commit.batches
            times.append(commit.time)
        furthest = max(furthest, commit.step)
    longest_gap = max(later - earlier for earlier, later in itertools.pairwise(sorted(times)))
    return batches / (end - start), longest_gap


def measure(system: System, options: argparse.Namespace) -> list[str]:
    with Workers(system, options) as workers:
        workers.start_all()
        began = time.monotonic()
        calm_end = began + options.calm_seconds
        workers.supervise(calm_end)
        for kill in range(1, options.kills + 1):
            workers.kill_oldest()
            workers.supervise(calm_end + kill * options.period)
        commits = workers.commits()
    calm, _ = progress(commits, began, calm_end)
    disturbed, gap = progress(commits, calm_end, calm_end + options.kills * options.period)
    joined = len({commit.worker for commit in commits}) - options.workers
    figures = [f"{calm:.1f}", f"{disturbed:.1f}", f"{disturbed / calm:.0%}", f"{gap:.2f}"]
    return [*figures, f"{joined} of {options.kills + workers.crashes}"]


def isolate() -> None:
    """Runs this program again with only loopback, and a host name that resolves to it."""
    if [name for _, name in socket.if_nameindex()] == [
        "lo"
    ] and socket.gethostname() == "localhost":
        return
    prepare = 'ip link set lo up && hostname localhost && exec "$@"'
    namespaces = ["--net", "--uts", *(["--map-root-user"] if os.geteuid() else [])]
    os.execvp(
        "unshare", ["unshare", *namespaces, "sh", "-c", prepare, "sh", sys.executable, *sys.argv]
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("torchft", type=Path, help="the directory that torchft is installed in")
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--kills", type=int, default=12)
    parser.add_argument("--period", type=float, default=10, help="seconds between two kills")
    parser.add_argument("--calm-seconds", type=float, default=20)
    parser.add_argument("--device-seconds", type=float, default=0.1, help="of sleep for each batch")
    options = parser.parse_args()
    if not (options.torchft / "torchft").is_dir():
        parser.error(f"{options.torchft} has no torchft: --help says how to install it")
    if options.workers < 2 or options.kills < 1:
        parser.error("it takes at least two workers and one kill")
    isolate()
    directory = options.torchft.resolve()
    systems: dict[str, Callable[[], AbstractContextManager[System]]] = {
        "Gradwire": gradwire,
        "torchft, as in its README": lambda: torchft(directory, 10000, 5000, 60),
        "torchft, with short timeouts": lambda: torchft(directory, 500, 500, 2),
    }
    rows = []
    for name, start in systems.items():
        with start() as system:
            rows.append([name, *measure(system, options)])
    header = ["", "batches/s without faults", "with kills", "useful time", "longest gap (s)"]
    print_table([*header, "replacements that trained"], rows)


if __name__ == "__main__":
    main()
