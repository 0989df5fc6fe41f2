"""What each codec costs a job: bytes, validation loss, and the time to a loss on slow links.

The whole job runs on this machine, for its losses, which do not depend on where it runs. Then a few
steps run with a worker for each of its 4 slots on shaped links, for bytes and time. It needs root.
"""

import argparse
import json
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cluster import PROGRAM, Cluster, Process
from report import print_table
from testbed import Hosts, testbed

CODECS = ["none", "bf16", "int8", "int4", "topk 0.1", "topk 0.01"]
FIRST_STEP, LAST_STEP = 8, 32


def settings(codec: str) -> list[str]:
    keys = zip(["codec", "ratio"], codec.split(), strict=False)
    return ["--set=name=cost", *(f"--set=exchange.{key}={value}" for key, value in keys)]


def validation_losses(job: Path, codec: str) -> dict[int, float]:
    with tempfile.TemporaryDirectory() as output:
        command = [str(PROGRAM), "train", str(job), "--device=cpu", "--threads=1"]
        command += [f"--output={output}", "--set=train.eval_every=100", *settings(codec)]
        subprocess.run(command, check=True, capture_output=True, timeout=3600)
        lines = map(json.loads, Path(output, "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line["val_loss"] for line in lines if "val_loss" in line}


def counters_at(step: int, cluster: Cluster, worker: Process) -> list[float]:
    """The step, the time, and the bytes that the worker's host has sent and received."""
    deadline = time.monotonic() + 300
    while (reached := cluster.last_step("cost")) < step:
        if time.monotonic() > deadline:
            raise TimeoutError(f"the job did not reach step {step}")
        time.sleep(0.002)
    fields = Path(f"/proc/{worker.pid}/net/dev").read_text().split("eth0:")[1].split()
    return [reached, time.monotonic(), int(fields[8]), int(fields[0])]


def cost_of_a_step(job: Path, codec: str, megabits: float) -> list[float]:
    """Seconds, bytes sent and bytes received."""
    with testbed(Hosts(megabits=megabits)) as bed, bed.cluster() as cluster:
        bed.add_workers(cluster)
        worker = cluster.processes[-1]
        cluster.spawn("submit", job, "--insecure", "--set=workers.min=4", *settings(codec))
        before, after = (counters_at(step, cluster, worker) for step in (FIRST_STEP, LAST_STEP))
    steps, *costs = (late - early for early, late in zip(before, after, strict=True))
    return [cost / steps for cost in costs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path)
    parser.add_argument("--loss", type=float, default=2.0)
    parser.add_argument("--megabits", type=float, default=100)
    options = parser.parse_args()
    costs = [cost_of_a_step(options.job, codec, options.megabits) for codec in CODECS]
    with ThreadPoolExecutor(2) as pool:
        curves = list(pool.map(lambda codec: validation_losses(options.job, codec), CODECS))

    rows = []
    for codec, (seconds, sent, received), losses in zip(CODECS, costs, curves, strict=True):
        step = next((step for step, loss in losses.items() if loss <= options.loss), None)
        row = [f"`{codec}`", f"{sent / 1024:.0f}", f"{received / 1024:.0f}"]
        row += [f"{1000 * seconds:.0f}", f"{losses[max(losses)]:.3f}"]
        rows.append([*row, step or "never", f"{step * seconds:.0f} s" if step else ""])
    header = ["", "KiB sent", "KiB received", "ms a step", "final loss"]
    print_table([*header, f"steps to {options.loss}", "time to it"], rows)


if __name__ == "__main__":
    main()
