"""How the exchange's processor time is spread over threads, and what a second of it moves.

4 workers and 4 servers average 100 MiB on 10 Gbit/s links, which need root. The times are the
kernel's for each thread, so they hold on a machine with fewer cores than threads. A worker's main
thread makes and checks the gradients, as a training program would, and is left out. Gbit/s are of
fp32 gradient: each process takes in as much as it gives out, and one direction is counted.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress
from itertools import product
from pathlib import Path

from cluster import PROGRAM, Cluster, Process, last_json
from report import print_table
from testbed import Hosts, Testbed, testbed

SIZE = 100 * 2**20
WARM_UP_STEPS = 2  # of `bench reduce`
HOSTS = Hosts(megabits=10_000)


class ThreadTimes:
    """A process's threads, as they were last seen."""

    def __init__(self, process: Process) -> None:
        self._pid = process.pid
        self._names: dict[str, str] = {}
        self._seconds: dict[str, float] = {}

    def look(self) -> None:
        with suppress(OSError):  # a thread has just ended
            for task in Path(f"/proc/{self._pid}/task").iterdir():
                if task.name != str(self._pid):
                    self._names[task.name] = (task / "comm").read_text().strip()
                    self._seconds[task.name] = (
                        int((task / "schedstat").read_text().split()[0]) / 1e9
                    )

    def seconds(self) -> float:
        return sum(self._seconds.values())

    def busiest(self) -> tuple[float, str]:
        """Its share of the time, and its name."""
        thread = max(self._seconds, key=self._seconds.__getitem__)
        return self._seconds[thread] / self.seconds(), self._names[thread]


def run(
    bed: Testbed, tls: Path | None, codec: str, threads: int, steps: int
) -> dict[str, list[ThreadTimes]]:
    lab, hosts = bed.lab, bed.hosts.server_hosts()
    common = ["--insecure", "--threads", threads]
    job = ["--job", "bench", "--world", bed.hosts.workers, "--size", SIZE, "--steps", steps]
    listen = f"{lab.address(hosts[-1])}:0"
    with Cluster("--insecure", listen=listen, host=lab.on(hosts[-1]), tls=tls) as cluster:
        servers = [cluster.add("server", *common, host=lab.on(host)) for host in hosts]
        ranks = [
            cluster.spawn(
                "bench",
                "reduce",
                "--rank",
                rank,
                "--codec",
                codec,
                *job,
                *common,
                host=lab.on(rank),
            )
            for rank in range(bed.hosts.workers)
        ]
        times = {"worker": list(map(ThreadTimes, ranks)), "server": list(map(ThreadTimes, servers))}
        while any(rank.poll() is None for rank in ranks):
            time.sleep(0.1)
            for worker in times["worker"]:
                worker.look()
        for server in times["server"]:
            server.look()
        results = [last_json(rank.communicate()[0]) for rank in ranks]
        if any(result.get("wrong") != 0 for result in results):
            raise RuntimeError(f"wrong or missing values: {results}")
    return times


def describe(processes: list[ThreadTimes], steps: int) -> list[str]:
    share, name = max(process.busiest() for process in processes)
    step_seconds = statistics.mean(each.seconds() for each in processes) / (steps + WARM_UP_STEPS)
    gigabits = SIZE * HOSTS.workers / len(processes) * 8 / 1e9
    return [f"{step_seconds * 1000:.0f}", f"{gigabits / step_seconds:.1f}", f"{share:.0%}", name]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--codecs", nargs="+", default=["none", "int8"])
    parser.add_argument("--links", nargs="+", choices=["plain", "TLS"], default=["plain", "TLS"])
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory() as directory, testbed(HOSTS) as bed:
        subprocess.run([PROGRAM, "certs", directory], check=True, stdout=subprocess.DEVNULL)
        for link, codec, threads in product(options.links, options.codecs, options.threads):
            tls = Path(directory, "node") if link == "TLS" else None
            for role, processes in run(bed, tls, codec, threads, options.steps).items():
                setting = [link, f"`{codec}`", str(threads), role]
                rows.append(setting + describe(processes, options.steps))
    figures = ["processor ms a step", "Gbit/s for a core", "busiest thread", "its name"]
    print_table(["link", "codec", "threads", "process", *figures], rows)


if __name__ == "__main__":
    main()
