"""The bytes that a host with 8 slots sends and receives in a step, beside a host with one slot.

They are counted on the host's network interface, with all headers. It needs root.
"""

import argparse
from pathlib import Path

from codec_cost import counters_at
from report import print_table
from testbed import Hosts, testbed

SLOTS = 8


def bytes_of_a_step(job: Path, codec: str, slots: int, workers: int, steps: int) -> list[float]:
    """Sent and received, over the second half of the steps."""
    settings = {"name": "cost", "exchange.codec": codec, "train.batch": 2 * SLOTS}
    settings |= {"train.slots": slots, "workers.min": workers, "checkpoint.every": 0}
    with testbed(Hosts(workers, servers=2, per_host=workers)) as bed, bed.cluster() as cluster:
        bed.add_workers(cluster)
        worker = cluster.processes[-1]
        flags = [f"--set={key}={value}" for key, value in settings.items()]
        cluster.spawn("submit", job, "--insecure", *flags)
        before, after = (counters_at(step, cluster, worker) for step in (steps // 2, steps))
    counted, _, *sizes = (late - early for early, late in zip(before, after, strict=True))
    return [size / counted for size in sizes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path)
    parser.add_argument("--codecs", nargs="+", default=["int8", "int4", "none"])
    parser.add_argument("--steps", type=int, default=120)
    options = parser.parse_args()
    rows = []
    for codec in options.codecs:
        one = bytes_of_a_step(options.job, codec, 1, 1, options.steps)
        row = [f"`{codec}`", f"{one[0] / 1024:.0f} and {one[1] / 1024:.0f} KiB"]
        for workers in (1, 4, 8):
            sent, received = bytes_of_a_step(options.job, codec, SLOTS, workers, options.steps)
            row.append(f"{sent / one[0]:.2f}x and {received / one[1]:.2f}x")
        rows.append(row)
    print_table(["up and down", "1 slot", "8 slots on 1 worker", "on 4", "on 8"], rows)


if __name__ == "__main__":
    main()
