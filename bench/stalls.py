"""What training waits for besides compute: data, with and without prefetch, and a checkpoint.

The tokens are pushed out of the page cache before each run, so that windows come from the disk. A
checkpoint's stall stands beside the time that PyTorch takes to save and sync the same state.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from cluster import PROGRAM
from safetensors.torch import load_file

JOB = """\
model: {layers: 6, heads: 6, width: 384, context: 256, vocab: 4096}
data: {path: tokens.npy}
train: {batch: 4, precision: bf16}
checkpoint: {every: 8}
"""


def train(directory: Path, output: str, prefetch: int, steps: int) -> list[dict[str, float]]:
    with (directory / "tokens.npy").open("rb") as tokens:
        os.fsync(tokens.fileno())
        os.posix_fadvise(tokens.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    command = f"train job.yaml --device cpu --threads 1 --output {output}".split()
    settings = [f"--set=data.prefetch={prefetch}", f"--set=train.steps={steps}"]
    subprocess.run([PROGRAM, *command, *settings], cwd=directory, check=True, capture_output=True)
    lines = (directory / output / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines[1:]]  # the first step warms everything up


def time_torch_save(checkpoint: Path) -> float:
    state = {path.name: load_file(path) for path in checkpoint.glob("*.safetensors")}
    began = time.perf_counter()
    with checkpoint.with_name("state.pt").open("wb") as file:
        torch.save(state, file)
        os.fsync(file.fileno())
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=41)
    parser.add_argument("--mib", type=int, default=2048, help="of tokens")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "job.yaml").write_text(JOB)
        tokens = np.random.default_rng(0).integers(4096, size=options.mib * 2**19, dtype=np.uint16)
        np.save(directory / "tokens.npy", tokens)
        stalls: list[float] = []
        print(f"{'prefetch':10}{'step ms':>10}{'data ms':>10}{'share':>9}")
        for prefetch in (3, 0):
            lines = train(directory, f"run-{prefetch}", prefetch, options.steps)
            parts = ("data", "compute", "exchange", "optimizer")
            step = statistics.mean(sum(line[f"{p}_seconds"] for p in parts) for line in lines)
            data = statistics.mean(line["data_seconds"] for line in lines)
            print(f"{prefetch:<10}{1000 * step:10.1f}{1000 * data:10.3f}{data / step:9.3%}")
            stalls += [line["checkpoint_seconds"] for line in lines if line["checkpoint_seconds"]]

        checkpoint = directory / f"run-0/step-{options.steps}"
        size = sum(path.stat().st_size for path in checkpoint.iterdir()) / 2**20
        peer = statistics.median(time_torch_save(checkpoint) for _ in range(5))
        print(f"a checkpoint of {size:.0f} MiB stalls training for", end=" ")
        print(f"{1000 * statistics.median(stalls):.0f} ms (at most {1000 * max(stalls):.0f})")
        print(f"torch.save and fsync of the same take {1000 * peer:.0f} ms")


if __name__ == "__main__":
    main()
