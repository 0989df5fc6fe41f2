"""What a store costs and gains: the time of a takeover, and of a checkpoint on shaped links.

A takeover is timed from the fault until the job's next step, with the default lease. A checkpoint
is timed from the command until it is durable, while the job has no server and so does not train.
It goes through the coordinator's link to its disk, or straight to a store whose own link is ten
times as fast. This needs root, and SeaweedFS and MinIO from `scripts/setup --dev`.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from cluster import Cluster, Process, last_json, read_json
from netlab import Lab
from report import print_table
from s3_server import BUCKET, MinIO, S3Server, SeaweedFS, environment_for

WORKERS = 4
FIRST, SECOND, STORE, SERVER = range(WORKERS, WORKERS + 4)
SMALL = {"layers": 2, "heads": 4, "width": 128, "context": 32}
LARGE = {"layers": 10, "heads": 10, "width": 640, "context": 8}


class Bench(Cluster):
    """One job on four workers. Each node has a host of its own, and knows both coordinators."""

    def __init__(self, lab: Lab, endpoint: str | None) -> None:
        """`endpoint` is that of the store, if there is to be one."""
        self.lab, self.endpoint = lab, endpoint
        self.prefix = f"bench-{time.monotonic_ns()}"
        self.states: list[Path] = []
        both = ",".join(f"{lab.address(host)}:7070" for host in (FIRST, SECOND))
        super().__init__(listen=both, host=lab.on(SERVER))

    def start_coordinator(self, *options: str, host: object = None) -> None:
        self.coordinator = self.add_coordinator(FIRST)

    def add_coordinator(self, host: int) -> Process:
        self.states.append(self.state.with_name(f"state-{len(self.states)}"))
        options = ["--insecure", "--listen", f"{self.lab.address(host)}:7070"]
        options += ["--store", f"s3://{BUCKET}/{self.prefix}"] if self.endpoint else []
        variables = environment_for(self.endpoint) if self.endpoint else None
        process = self.spawn(
            "coordinator",
            "--state",
            self.states[-1],
            *options,
            env=variables,
            host=self.lab.on(host),
        )
        read_json(process)
        return process

    def command(self, *arguments: object) -> dict[str, Any]:
        result = last_json(self.spawn(*arguments, "--insecure").communicate(timeout=600)[0])
        if "error" in result:
            raise RuntimeError(result["error"])
        return result

    def add_server(self) -> Process:
        return self.add("server", "--insecure", "--threads", 1)

    def start_job(self, model: dict[str, int]) -> None:
        for host in range(WORKERS):
            options = "--insecure", "--device", "cpu", "--threads", 1
            self.add("worker", *options, env={"no_proxy": "*"}, host=self.lab.on(host))
        self.state.with_name("data").write_bytes(os.urandom(1 << 16))
        job = {
            "name": "job",
            "model": model,
            "data": {"path": "data", "format": "text"},
            "train": {"steps": 10**8, "batch": WORKERS, "slots": WORKERS},
            "exchange": {"codec": "int4"},
            "workers": {"min": WORKERS},
            "checkpoint": {"every": 0, "keep": 1},
        }
        self.state.with_name("job.yaml").write_text(json.dumps(job))
        self.command("submit", self.state.with_name("job.yaml"))

    def await_status(self, holds: Callable[[dict[str, Any]], object]) -> dict[str, Any]:
        for _ in range(3000):
            if holds(status := self.command("status", "job")):
                return status
            time.sleep(0.1)
        raise TimeoutError("the job does not get there")

    def advance(self) -> None:
        step = self.command("status", "job")["step"]
        self.await_status(lambda status: status["step"] > step + 1)


@contextmanager
def network(megabits: float) -> Iterator[Lab]:
    with closing(Lab(WORKERS + 4, megabits)) as lab:
        lab.set_rate(STORE, 10 * megabits)
        yield lab


@contextmanager
def serving(lab: Lab, kind: type[S3Server]) -> Iterator[S3Server]:
    with (
        tempfile.TemporaryDirectory() as directory,
        kind(Path(directory), lab.address(STORE), lab.on(STORE)) as store,
    ):
        yield store


def time_takeover(lab: Lab, store: S3Server, fault: Callable[[Bench], object]) -> float:
    """The job's own event has the end, so that no client's delay counts."""
    with Bench(lab, store.endpoint) as bench:
        bench.add_server()
        bench.start_job(SMALL)
        bench.add_coordinator(SECOND)
        bench.advance()
        began = time.time()
        fault(bench)
        status = bench.await_status(
            lambda status: status["events"] and "first_step_seconds" in status["events"][-1]
        )
        lab.mend(FIRST)
        (event,) = status["events"]
        if event["kind"] != "coordinator_restarted" or event["steps_lost"]:
            raise RuntimeError(f"the takeover was not clean: {event}")
        phases = "plan", "transfer", "first_step"
        return float(event["time"] + sum(event[f"{each}_seconds"] for each in phases) - began)


FAULTS: dict[str, Callable[[Bench], object]] = {
    "is killed": lambda bench: bench.coordinator.kill(),
    "freezes": lambda bench: bench.coordinator.send_signal(signal.SIGSTOP),
    "loses its link": lambda bench: bench.lab.cut(FIRST),
    "gets SIGTERM": lambda bench: bench.coordinator.terminate(),
}


def print_takeovers(rounds: int) -> None:
    rows = []
    with network(1000) as lab, serving(lab, SeaweedFS) as store:
        for name, fault in FAULTS.items():
            times = [time_takeover(lab, store, fault) for _ in range(rounds)]
            rows.append([name, f"{statistics.median(times):.1f}", f"{max(times):.1f}"])
    print_table(["the active coordinator", "seconds until the next step", "at most"], rows)


def processor_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(") ")[-1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def time_checkpoints(lab: Lab, endpoint: str | None, others: list[int], rounds: int) -> list[float]:
    """The medians of the seconds, and of the processor seconds of Gradwire and of the `others`."""
    results = []
    with Bench(lab, endpoint) as bench:
        bench.start_job(LARGE)
        ours = [process.pid for process in bench.processes if process.poll() is None]

        def read_clocks() -> list[float]:
            return [
                time.monotonic(),
                *(sum(map(processor_seconds, each)) for each in (ours, others)),
            ]

        for _ in range(rounds + 1):  # the first copy of a replica has to get its memory
            server = bench.add_server()
            bench.advance()
            server.terminate()
            bench.await_status(lambda status: "server" in status.get("waiting_for", ""))
            before = read_clocks()
            bench.command("checkpoint", "job")
            results.append([end - start for start, end in zip(before, read_clocks(), strict=True)])
    return [statistics.median(column) for column in zip(*results[1:], strict=True)]


@contextmanager
def part_sink(lab: Lab, store: S3Server) -> Iterator[tuple[str, int]]:
    """Gives its endpoint and its process id."""
    script = str(Path(__file__).with_name("part_sink.py"))
    command = [*lab.on(STORE), sys.executable, script, store.host, str(store.port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as sink:
        try:
            assert sink.stdout
            yield f"http://{store.host}:{int(sink.stdout.readline())}", sink.pid
        finally:
            sink.kill()


def time_targets(lab: Lab, rounds: int) -> dict[str, list[float]]:
    times = {"the coordinator's disk": time_checkpoints(lab, None, [], rounds)}
    for kind in (SeaweedFS, MinIO):
        with serving(lab, kind) as store:
            times[kind.__name__] = time_checkpoints(lab, store.endpoint, [store.pid], rounds)
    with serving(lab, SeaweedFS) as store, part_sink(lab, store) as (endpoint, pid):
        discarded = time_checkpoints(lab, endpoint, [store.pid, pid], rounds)
    return times | {"a store that discards the parts": discarded}


def print_checkpoints(rates: list[float], rounds: int) -> None:
    rows = []
    for megabits in rates:
        with network(megabits) as lab:
            times = time_targets(lab, rounds)
        one_link = times["the coordinator's disk"][0]
        for name, (seconds, ours, theirs) in times.items():
            figures = f"{seconds:.2f}", f"{one_link / seconds:.2f}x", f"{ours:.1f}, {theirs:.1f}"
            rows.append([f"{megabits:g} Mbit/s", name, *figures])
    header = ["links", "to", "seconds", "speed", "processor seconds of Gradwire, and of the store"]
    print_table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--megabits", type=float, nargs="+", default=[1000, 250])
    parser.add_argument("--only", choices=["takeovers", "checkpoints"])
    options = parser.parse_args()
    if options.only != "checkpoints":
        print_takeovers(options.rounds)
    if options.only != "takeovers":
        print_checkpoints(options.megabits, options.rounds)


if __name__ == "__main__":
    main()
