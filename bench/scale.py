"""How the exchange grows: a server's memory with its workers, and a byte's cost with the gradient.

It needs root, and 6 GiB of memory.
"""

import re
import statistics
from pathlib import Path

from reduce import MIB, Comparison, compare, run_ranks
from report import print_table
from testbed import Hosts, testbed

SHARD_MIB = 16


def server_peak_mib(workers: int) -> float:
    """On links, where gRPC's windows are larger than on loopback."""
    with testbed(Hosts(workers, servers=2, megabits=10_000)) as bed, bed.cluster() as cluster:
        servers = cluster.processes[1:]
        run_ranks(cluster, bed, 2 * SHARD_MIB * MIB, 8, "none")
        statuses = "".join(Path(f"/proc/{server.pid}/status").read_text() for server in servers)
    return max(map(int, re.findall(r"VmHWM:\s+(\d+)", statuses))) / 1024


def main() -> None:
    print_table(
        ["workers", "a server's shard", "its peak memory"],
        [[n, f"{SHARD_MIB} MiB", f"{server_peak_mib(n):.0f} MiB"] for n in (4, 32)],
    )
    contenders, rows = ["Gloo", "none"], []
    for mib in (100, 1024):
        comparison = Comparison("", Hosts(2, 2, megabits=0), contenders, mib * MIB)
        times = compare(comparison, contenders, rounds=3)
        rows.append([f"{mib} MiB", *(f"{statistics.median(t) / mib:.2f}" for t in times.values())])
    print_table(["ms for each MiB", "Gloo", "`none`"], rows)


if __name__ == "__main__":
    main()
