"""One directory to many hosts on shaped links: `gradwire distribute` beside Gloo's broadcast.

Gradwire is timed from the start of `distribute` to the last receiver's exit, with the receivers
already waiting. That includes hashing, writing and syncing, none of which Gloo does. Needs root.
"""

import argparse
import filecmp
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import netlab
from cluster import Cluster, Process

MIB = 2**20


@dataclass
class Run:
    seconds: float
    source_bytes: int
    receiver_peak_bytes: int = 0


def make_source(directory: Path, size: int, files: int) -> None:
    directory.mkdir()
    for index in range(files):
        left = size // files + (index < size % files)
        with (directory / f"part-{index}").open("wb") as file:
            while left > 0:
                left -= file.write(os.urandom(min(left, MIB)))
    os.sync()


def peak_memory_at_exit(*processes: Process) -> int:
    """The largest peak. `ru_maxrss` would not do, since it starts at the parent's size."""
    peak_kib, deadline = 0, time.monotonic() + 600
    while running := [process for process in processes if process.poll() is None]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{running[0].args!r} has not ended")
        statuses = "".join(Path(f"/proc/{process.pid}/status").read_text() for process in running)
        peak_kib = max([peak_kib, *map(int, re.findall(r"VmHWM:\s+(\d+)", statuses))])
        time.sleep(0.01)
    for process in processes:
        if process.returncode != 0:
            raise RuntimeError(f"{process.args!r} exited with {process.returncode}")
    return peak_kib * 1024


def time_gradwire(lab: netlab.Lab, source: Path, receivers: int) -> Run:
    """The coordinator shares the source's host, so its traffic counts against the source."""
    targets = [source.with_name(f"copy-{host}") for host in range(1, receivers + 1)]
    with Cluster("--insecure", listen=f"{lab.address(0)}:0", host=lab.on(0)) as cluster:
        waiting = [
            cluster.spawn("receive", "bench", target, "--insecure", host=lab.on(host))
            for host, target in enumerate(targets, 1)
        ]
        cluster.await_log("waiting for a source", receivers)
        before, began = lab.bytes_sent(0), time.perf_counter()
        sender = cluster.spawn(
            "distribute", "bench", source, "--receivers", receivers, "--insecure"
        )
        peak = peak_memory_at_exit(*waiting)
        run = Run(time.perf_counter() - began, lab.bytes_sent(0) - before, peak)
        peak_memory_at_exit(sender)
    names = sorted(os.listdir(source))
    for target in targets:
        same, _, _ = filecmp.cmpfiles(source, target, names, shallow=False)
        if not same == names == sorted(os.listdir(target)):
            raise RuntimeError(f"{target} differs from the source")
        shutil.rmtree(target)
    os.sync()
    return run


def time_gloo(lab: netlab.Lab, size: int, receivers: int) -> Run:
    before = lab.bytes_sent(0)
    with tempfile.TemporaryDirectory() as directory:
        program = [sys.executable, str(Path(__file__).with_name("gloo_broadcast.py"))]
        shared = [str(receivers + 1), str(size), f"{directory}/meeting"]
        ranks = [
            subprocess.Popen([*lab.on(rank), *program, str(rank), *shared], stdout=subprocess.PIPE)
            for rank in range(receivers + 1)
        ]
        printed = [rank.communicate()[0] for rank in ranks]
    if any(rank.returncode for rank in ranks):
        raise RuntimeError("a rank of Gloo failed")
    return Run(float(printed[0]), lab.bytes_sent(0) - before)


def print_row(name: str, receivers: int, runs: list[Run], size: int, wire_seconds: float) -> None:
    seconds = statistics.median(run.seconds for run in runs)
    sent = max(run.source_bytes for run in runs) / size
    peak = max(run.receiver_peak_bytes for run in runs) / MIB
    each = " ".join(f"{run.seconds:.2f}" for run in runs)
    print(
        f"{name:10}{receivers:9}{seconds:10.2f}{seconds / wire_seconds:8.2f}x{sent:12.2f}x"
        f"{f'{peak:.0f}' if peak else '':>14}  {each}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--receivers", type=int, nargs="+", default=[2, 4, 8, 16])
    parser.add_argument("--mib", type=float, default=256)
    parser.add_argument("--files", type=int, default=1)
    parser.add_argument("--megabits", type=float, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--gloo-rounds", type=int, default=1)
    parser.add_argument(
        "--directory", help="where all hosts' files lie (default: the temporary one)"
    )
    options = parser.parse_args()
    if reason := netlab.why_unavailable():
        sys.exit(reason)
    size = int(options.mib * MIB)
    wire_seconds = size * 8 / (options.megabits * 1e6)

    print(f"{options.mib:g} MiB at {options.megabits:g} Mbit/s: one copy is {wire_seconds:.2f} s")
    print(f"{'':10}receivers  median s   copies  source sent  receiver MiB  rounds")
    with tempfile.TemporaryDirectory(dir=options.directory) as directory:
        source = Path(directory) / "source"
        make_source(source, size, options.files)
        for count in options.receivers:
            with closing(netlab.Lab(count + 1, options.megabits)) as lab:
                runs = [time_gradwire(lab, source, count) for _ in range(options.rounds)]
                print_row("Gradwire", count, runs, size, wire_seconds)
                if runs := [time_gloo(lab, size, count) for _ in range(options.gloo_rounds)]:
                    print_row("Gloo", count, runs, size, wire_seconds)


if __name__ == "__main__":
    main()
