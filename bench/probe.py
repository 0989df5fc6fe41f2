"""What the probe and the checks of each step cost an elastic PyTorch job of 1,000 steps.

Each model trains on one worker with one slot, which is the worst case: the probe then is as large a
share of the job as it can be. The times are those of the functions themselves, within that run.
"""

import argparse
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from cluster import BUILD, ROOT, Cluster
from torch import nn

sys.path.insert(0, str(ROOT / "python"))

from gradwire.torch import Elastic
from gradwire.torch._checksums import Checksums
from gradwire.torch._loop_source import Reading
from gradwire.torch._outside import Watch
from gradwire.torch._probe import Probe
from gradwire.torch._program import Program
from gradwire.torch._rules import _Layout

Model = tuple[nn.Module, Callable[[], torch.Tensor]]

seconds: defaultdict[str, float] = defaultdict(float)


def example() -> Model:
    layers = nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1)
    return nn.Sequential(*layers), lambda: torch.randn(32, 8)


def convolutions() -> Model:
    model = nn.Sequential(nn.Conv2d(3, 32, 3))
    for _ in range(4):
        model.extend([nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3)])
    return model, lambda: torch.randn(8, 3, 24, 24)


def transformer() -> Model:
    blocks = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(4)]
    return nn.Sequential(nn.Embedding(256, 128), *blocks), lambda: torch.randint(256, (3, 64))


def measure(owner: type, method: str, account: str) -> None:
    original = getattr(owner, method)

    def timed(*arguments: Any) -> Any:
        began = time.perf_counter()
        try:
            return original(*arguments)
        finally:
            seconds[account] += time.perf_counter() - began

    setattr(owner, method, timed)


def run(make: Callable[[], Model], steps: int) -> None:
    torch.manual_seed(0)
    model, draw = make()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):  # what PyTorch does only once would be paid without the probe too
        model(draw()).square().mean().backward()
    seconds.clear()
    began = time.perf_counter()
    job = Elastic(make.__name__, model, optimizer, steps=steps, slots=1)
    for _ in job.run(lambda *_: model(draw()).square().mean()):
        optimizer.step()
    total = time.perf_counter() - began
    shares = (
        f"{1e3 * seconds[k]:.1f} ms, {seconds[k] / total:.2%}" for k in ("probe", "start", "checks")
    )
    print(f"| {make.__name__} | {total:.1f} s | {' | '.join(shares)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    steps = parser.parse_args().steps
    torch.set_num_threads(1)
    measure(Probe, "take", "probe")
    measure(Probe, "is_unchanged", "probe")
    measure(Program, "__init__", "start")
    measure(Probe, "revisit", "probe")
    measure(Reading, "__init__", "start")
    measure(Watch, "check", "checks")
    measure(Watch, "has_news", "checks")
    measure(Checksums, "take", "checks")
    measure(_Layout, "check", "checks")
    print("| model | job | probe | description | checks of each step |\n" + "| --- " * 5 + "|")
    with Cluster() as cluster:
        cluster.add("server", "--threads", 1)
        os.environ["GRADWIRE_COORDINATOR"] = cluster.address
        os.environ["GRADWIRE_LIBRARY"] = str(BUILD / "lib" / "libgradwire.so")
        for make in (example, convolutions, transformer):
            run(make, steps)


if __name__ == "__main__":
    main()
