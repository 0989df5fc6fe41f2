"""How much of the sending the backward pass hides, from the trace of a job on 1 Gbit/s links.

What is not hidden is the wait for the commit of the worker that came last, since the other also
waits for that worker's compute. It is set against the wire's least time. It needs root.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from hosts import MODEL, train
from report import plot_spans, print_table
from testbed import Hosts, testbed

HOSTS = Hosts(workers=2, servers=2)
GRADIENT_BYTES = 10.8e6 * 8.125 / 8
WARM_UP, STEPS = 4, 12
LANES = ["forward", "backward", "encode", "send", "decode", "wait for commit", "apply"]

Span = dict[str, Any]


def record(trace: Path) -> list[list[Span]]:
    """Each worker's spans, in order."""
    job = {"name": "overlap", "model": MODEL | {"context": 256}, "workers": {"min": 2}}
    job["train"] = {"steps": WARM_UP + STEPS, "batch": 8, "slots": 2}
    with testbed(HOSTS) as bed, bed.cluster() as cluster:
        bed.add_workers(cluster, "--trace", trace)
        train(cluster, job)
    workers: dict[int, list[Span]] = {}
    spans = [event for event in json.loads(trace.read_text()) if "dur" in event]
    for span in sorted(spans, key=lambda span: span["ts"]):
        workers.setdefault(span["pid"], []).append(span)
    return list(workers.values())


def by_step(spans: list[Span]) -> list[list[Span]]:
    steps = [span for span in spans if span["name"] == "step"][WARM_UP:-1]  # the last validates
    return [[s for s in spans if 0 <= s["ts"] - step["ts"] < step["dur"]] for step in steps]


def total_ms(step: list[Span], name: str) -> float:
    return float(sum(span["dur"] for span in step if span["name"] == name)) / 1000


def wait_ms(step: list[Span]) -> float:
    return total_ms(step, "wait for commit")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, metavar="FILE.json", help="keep it, for Perfetto")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg", help="draw the median step")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        workers = record(options.trace or Path(directory, "trace.json"))
    last_comers = [min(both, key=wait_ms) for both in zip(*map(by_step, workers), strict=True)]
    step = sorted(last_comers, key=wait_ms)[len(last_comers) // 2]
    backward = statistics.median(total_ms(each, "backward") for each in last_comers)
    wire = HOSTS.wire_ms(GRADIENT_BYTES)
    times = [f"{ms:.0f} ms" for ms in (backward, wire, wait_ms(step))]
    print_table(
        ["backward pass", "on the wire", "wait for the commit", "hidden"],
        [[*times, f"{1 - wait_ms(step) / wire:.0%}"]],
    )
    if options.plot:
        began = step[0]["ts"]
        lanes = {
            lane: [((s["ts"] - began) / 1000, s["dur"] / 1000) for s in step if s["name"] == lane]
            for lane in LANES
        }
        plot_spans(lanes, "ms", options.plot)


if __name__ == "__main__":
    main()
