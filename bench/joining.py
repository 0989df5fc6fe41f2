"""The speed of a job of 50M parameters while a worker joins it, and its workers' peak memory.

Each node has a host of its own on a link of 1 Gbit/s, and the newcomer's may be slower. The join
lasts from the newcomer's first word with the job until its first step, or until the job has turned
it away. All is seen from outside, as lines appear in metrics.jsonl. It needs root.
"""

import argparse
import itertools
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from cluster import BUILD, ROOT, Cluster, Process, last_json
from netlab import Lab
from report import print_table

NAME = "joining"
MODEL = {"layers": 10, "heads": 10, "width": 640, "context": 32}
WARM_STEPS, CALM_STEPS = 3, 10


class Job:
    """The coordinator has host 0, and the servers and then the workers have the next ones."""

    def __init__(self, cluster: Cluster, lab: Lab, options: argparse.Namespace) -> None:
        self.cluster, self.lab, self.options = cluster, lab, options
        self.workers: list[Process] = []
        self.times: list[float] = []  # of each step's end
        for host in range(1, options.servers + 1):
            cluster.add("server", "--insecure", "--threads", 1, host=lab.on(host))
        for _ in range(options.workers):
            self.add_worker()
        if options.kind == "trainer":
            self.submit()

    def add_worker(self) -> None:
        options = self.options
        host = self.lab.on(1 + options.servers + len(self.workers))
        if options.kind == "trainer":
            flags = ["--insecure", "--device", "cpu", "--threads", "1"]
            self.workers.append(self.cluster.add("worker", *flags, host=host))
            return
        script = Path(__file__).with_name("joining_program.py")
        command = [
            *host,
            sys.executable,
            script,
            NAME,
            options.steps,
            options.slots,
            options.workers,
        ]
        variables = {
            "GRADWIRE_COORDINATOR": self.cluster.address,
            "GRADWIRE_INSECURE": "1",
            "GRADWIRE_LIBRARY": str(BUILD / "lib" / "libgradwire.so"),
            "PYTHONPATH": str(ROOT / "python"),
        }
        with self.cluster.log.open("a") as log:
            process = subprocess.Popen(
                list(map(str, command)),
                env=os.environ | variables,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self.workers.append(process)
        self.cluster.processes.append(process)

    def submit(self) -> None:
        steps, slots = self.options.steps, self.options.slots
        job = {"name": NAME, "model": MODEL, "workers": {"min": self.options.workers}}
        job["data"] = {"path": "data", "format": "text", "validation": 0}
        job["train"] = {"steps": steps, "batch": slots, "slots": slots}
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "data").write_bytes(random.Random(1).randbytes(1 << 20))
            Path(directory, "job.yaml").write_text(json.dumps(job))
            self.ask("submit", Path(directory, "job.yaml"))

    def ask(self, *arguments: object) -> dict[str, object]:
        return last_json(self.cluster.spawn(*arguments, "--insecure").communicate(timeout=600)[0])

    def log_has(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.cluster.log.read_text()))

    def run_until(self, is_over: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 1800
        while not is_over():
            if time.monotonic() > deadline or len(self.times) == self.options.steps:
                raise RuntimeError("the job ended or stood still too early: raise --steps")
            time.sleep(0.01)
            self.times += [time.monotonic()] * (self.cluster.last_step(NAME) - len(self.times))

    def advance(self, steps: int) -> None:
        goal = len(self.times) + steps
        self.run_until(lambda: len(self.times) >= goal)

    def peaks(self) -> str:
        texts = (Path(f"/proc/{worker.pid}/status").read_text() for worker in self.workers)
        return ", ".join(f"{int(re.findall(r'VmHWM:.(.*) kB', t)[0]) / 2**20:.2f}" for t in texts)

    def digest(self) -> object:
        return self.ask("wait", NAME)["digest"]


def join(job: Job, row: dict[str, str]) -> None:
    workers = job.options.workers
    job.run_until(lambda: job.log_has(f"plan=.* workers={workers} "))
    job.advance(WARM_STEPS + CALM_STEPS)
    usual = statistics.mean(b - a for a, b in itertools.pairwise(job.times[-CALM_STEPS:]))
    row["a step (s)"], row["GiB before"] = f"{usual:.2f}", job.peaks()

    joins = job.cluster.log.read_text().count(") joined")
    job.add_worker()
    job.run_until(lambda: job.cluster.log.read_text().count(") joined") > joins)
    first = len(job.times) - 1
    job.run_until(lambda: job.log_has(f"plan=.* workers={workers + 1} |could not catch up"))
    job.advance(2)
    gaps = [b - a for a, b in itertools.pairwise(job.times[first:])]
    row["newcomer"] = "turned away" if job.log_has("could not catch up") else "got slots"
    row["join (s)"] = f"{sum(gaps):.0f}"
    row["speed"] = f"{usual / statistics.mean(gaps):.0%}"
    row["longest gap (steps)"] = f"{max(gaps) / usual:.2f}"
    row["GiB after"] = job.peaks()
    if job.options.verbose:
        print(job.cluster.log.read_text(), [round(gap / usual, 2) for gap in gaps])


def measure(options: argparse.Namespace, megabits: float | None) -> dict[str, str]:
    """Without `megabits` nobody joins."""
    row = {"newcomer's link": f"{megabits:g} Mbit/s" if megabits else "no newcomer"}
    hosts = options.servers + options.workers + 2
    with (
        closing(Lab(hosts, 1000)) as lab,
        Cluster("--insecure", listen=f"{lab.address(0)}:0", host=lab.on(0)) as cluster,
    ):
        job = Job(cluster, lab, options)
        if megabits:
            lab.set_rate(hosts - 1, megabits)
            join(job, row)
        if options.digests:
            job.run_until(lambda: len(job.times) > 0)
            row["digest"] = str(job.digest())[:12]
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["trainer", "program"])
    parser.add_argument("--megabits", type=float, nargs="+", default=[1000, 100])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--servers", type=int, default=3)
    parser.add_argument("--slots", type=int, default=4)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--digests", action="store_true", help="finish, beside an undisturbed run")
    parser.add_argument("--verbose", action="store_true", help="print the log and each step's time")
    options = parser.parse_args()
    rows = [measure(options, rate) for rate in [*options.megabits, *[None] * options.digests]]
    print_table(list(rows[0]), [[row.get(key, "") for key in rows[0]] for row in rows])


if __name__ == "__main__":
    main()
