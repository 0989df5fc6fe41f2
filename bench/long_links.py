"""How much of a long link's rate the exchange uses, in steady steps and in bursts after silence.

It needs root.
"""

import argparse
from dataclasses import dataclass, replace

from reduce import run_ranks
from report import print_table
from testbed import Hosts, testbed

MB = 10**6
TRIPS = 2  # of a step, in which no link can be busy: the last chunk's, and then the commit's


@dataclass(frozen=True)
class Setting:
    title: str
    hosts: Hosts
    megabytes: list[float]
    pause_ms: int = 0


# The hosts use CUBIC, as most do. A locked route stands for a kernel that refuses BBR.
SYSTEMS = {"default": "cubic", "no-bbr": "lock cubic"}
FAST = Hosts(megabits=100, delay_ms=20)
SLOW = Hosts(megabits=20, delay_ms=40)
SIZES, BURSTS = [3.0, 12, 25, 50], [0.5, 2, 8]
SETTINGS = {
    "two": Setting("2 workers, 2 servers", replace(FAST, workers=2, servers=2), SIZES),
    "four": Setting("4 workers, 4 servers", FAST, SIZES),
    "two-shared": Setting(
        "2 workers, each beside a server", replace(FAST, workers=2, servers=2, shared=2), SIZES
    ),
    "four-shared": Setting("4 workers, each beside a server", replace(FAST, shared=4), SIZES),
    "bursts": Setting("bursts, 4 workers, 4 servers", SLOW, BURSTS, 1000),
    "bursts-shared": Setting(
        "bursts, 2 workers, each beside a server",
        replace(SLOW, workers=2, servers=2, shared=2),
        BURSTS,
        1000,
    ),
}


def wire_ms(hosts: Hosts, size: float) -> float:
    """For the busiest link. With a server beside each worker, it carries as much as in a ring."""
    workers = hosts.workers
    gradients = 2 * (workers - 1) / workers if hosts.shared else max(workers / hosts.servers, 1)
    return hosts.wire_ms(gradients * size)


def time_step(hosts: Hosts, size: int, steps: int, pause_ms: int) -> float:
    """The mean, since a median would hide the steps that stall."""
    with testbed(hosts) as bed, bed.cluster() as cluster:
        pause = ["--pause", f"{pause_ms}ms"]
        return run_ranks(cluster, bed, size, steps, "none", *pause, figure="mean_ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SETTINGS))
    parser.add_argument("--megabytes", type=float, nargs="+", help="in place of the usual sizes")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--pause-ms", type=int, help="before each step, in place of the usual")
    parser.add_argument("--seconds", type=float, default=15, help="about, for each figure")
    options = parser.parse_args()
    if unknown := set(options.names) - SETTINGS.keys():
        parser.error(f"there is no setting {min(unknown)}")

    rows = []
    for setting in map(SETTINGS.__getitem__, options.names or SETTINGS):
        title = setting.title
        pause_ms = setting.pause_ms if options.pause_ms is None else options.pause_ms
        for megabytes in options.megabytes or setting.megabytes:
            size = int(megabytes * MB)
            wire = wire_ms(setting.hosts, size)
            least = wire + TRIPS * 2 * setting.hosts.delay_ms
            steps = max(round(1000 * options.seconds / (least + pause_ms)), 3)
            row = [title, f"{megabytes:g}", f"{wire:.0f}", f"{wire / least:.0%}"]
            for system in options.systems:
                hosts = replace(setting.hosts, congestion_control=SYSTEMS[system])
                mean = time_step(hosts, size, steps, pause_ms)
                row.append(f"{mean:.0f} ms, {wire / mean:.0%}")
            rows.append(row)
            title = ""
    print_table(["setting", "MB", "wire, ms", "bound", *options.systems], rows)


if __name__ == "__main__":
    main()
