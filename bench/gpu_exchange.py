"""What the exchange costs on one GPU: GPT-2 124M in bf16, with one worker and servers on its host.

The hook and Elastic are compared with plain PyTorch. `gradwire train` is compared with the same
model without the exchange if the build has step_speed, or GRADWIRE_STEP_SPEED names it, and
otherwise with plain PyTorch too.
"""

import argparse
import cProfile
import itertools
import json
import os
import pstats
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
from cluster import BUILD, PROGRAM, Cluster, last_json
from torch import Tensor, nn
from torch._C._distributed_c10d import HashStore
from torch.nn.parallel import DistributedDataParallel
from torch_gpt2 import Model, Shape

import gradwire.torch
from gradwire.torch._generators import deterministic_kernels

FULL = Shape(layers=12, heads=12, width=768, vocab=50257, context=1024, batch=16)
TINY = Shape(layers=2, heads=2, width=64, vocab=500, context=32, batch=4)
WARM_UP, PROFILED_STEPS, PROFILE_ROWS = 4, 5, 22

Loop = Generator[None, None, None]


class Training:
    """Each loop is a generator, which yields once it has queued a step's update."""

    def __init__(self, shape: Shape, device: torch.device, is_compiled: bool) -> None:
        torch.manual_seed(0)
        with device:
            self._model = Model(shape)
            self._windows = torch.randint(shape.vocab, (8, shape.batch, shape.context + 1))
        if is_compiled:
            self._model.compile()
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=1e-4, fused=True)
        self._device = device

    def _loss(self, model: nn.Module, step: int) -> Tensor:
        with torch.autocast(self._device.type, torch.bfloat16):
            loss: Tensor = model(self._windows[step % len(self._windows)])
        return loss

    def _update(self) -> None:
        nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def plain(self, model: nn.Module | None = None) -> Loop:
        for step in itertools.count():
            self._loss(model or self._model, step).backward()  # type: ignore[no-untyped-call]
            self._update()
            yield

    def deterministic(self) -> Loop:
        with deterministic_kernels(self._device):
            yield from self.plain()

    def hooked(self, name: str, codec: str) -> Loop:
        model = DistributedDataParallel(self._model, gradient_as_bucket_view=True)
        with closing(gradwire.torch.register(model, name, codec=codec)):
            yield from self.plain(model)

    def elastic(self, name: str, codec: str, is_reproducible: bool) -> Loop:
        """The job never ends, so that no time goes to storing its result."""
        job = gradwire.torch.Elastic(
            name,
            self._model,
            self._optimizer,
            steps=10**6,
            slots=1,
            codec=codec,
            reproducible=is_reproducible,
        )
        for _ in job.run(lambda step, _: self._loss(self._model, step)):
            self._update()
            yield


def run_steps(loop: Loop, steps: int, device: torch.device) -> float:
    """Their seconds. The host may run ahead of the device until the last has been queued."""
    began = time.perf_counter()
    for _ in range(steps):
        next(loop)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - began


@contextmanager
def profiled(kind: str, device: torch.device) -> Iterator[None]:
    """cProfile does not see the hooks of a GPU's backward pass, which has its own thread."""
    if kind == "python":
        with cProfile.Profile() as calls:
            yield
        pstats.Stats(calls).strip_dirs().sort_stats("cumulative").print_stats(2 * PROFILE_ROWS)
    else:
        with torch.profiler.profile() as profile:
            yield
        column = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
        print(profile.key_averages().table(column, PROFILE_ROWS, max_name_column_width=60))


def step_seconds(loop: Loop, options: argparse.Namespace, device: torch.device) -> float:
    """The median of three runs of steps."""
    run_steps(loop, WARM_UP, device)
    steps = -(-options.steps // 3)
    seconds = statistics.median(run_steps(loop, steps, device) for _ in range(3)) / steps
    for kind in options.profile:
        print(f"The profile of {PROFILED_STEPS} steps:")
        with profiled(kind, device):
            run_steps(loop, PROFILED_STEPS, device)
    return float(seconds)


def trainer_speed(shape: Shape, device: torch.device, codec: str, servers: int) -> float:
    """A job reports its speed over the last 31 steps."""
    model = {key: getattr(shape, key) for key in ("layers", "heads", "width", "vocab", "context")}
    job = {
        "model": model,
        "data": {"path": "tokens", "format": "u16"},
        "train": {"steps": WARM_UP + 32, "batch": shape.batch, "precision": "bf16"},
        "exchange": {"codec": codec},
    }
    flags = [f"--device={device}", "--workers=1", f"--servers={servers}", "--json"]
    with tempfile.TemporaryDirectory() as directory:
        tokens = numpy.random.default_rng(0).integers(shape.vocab, size=1 << 20)
        tokens.astype("<u2").tofile(Path(directory, "tokens"))
        Path(directory, "job.yaml").write_text(json.dumps(job))
        command = [str(PROGRAM.absolute()), "train", "job.yaml", *flags]
        done = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise RuntimeError(done.stderr)
    return float(last_json(done.stdout)["tokens_per_second"])


def speed_without_exchange(shape: Shape) -> float | None:
    program = Path(os.environ.get("GRADWIRE_STEP_SPEED") or BUILD / "bin" / "step_speed")
    if shape != FULL or not program.exists():
        return None
    output = subprocess.check_output([program, "cuda", "gpt2", "bf16", str(shape.batch)], text=True)
    return float(re.findall(r"(\d+) tokens/s", output)[0])


class Table:
    """Prints each row at once, so that a later failure does not lose it."""

    def __init__(self, shape: Shape) -> None:
        self._tokens = shape.batch * shape.context
        self._speeds: dict[str, float] = {}
        self._began = time.monotonic()

    def add(self, name: str, speed: float, baseline: str) -> None:
        self._speeds[name] = speed
        figures = f"{speed:9,.0f} tokens/s {1000 * self._tokens / speed:7.1f} ms"
        share = f"{speed / self._speeds[baseline]:4.0%} of {baseline}"
        print(
            f"{name:48} {figures}  {share:32} [{time.monotonic() - self._began:.0f} s]", flush=True
        )


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    contenders = ["deterministic", "hook", "elastic", "stream", "train"]
    parser.add_argument(
        "--only",
        nargs="+",
        choices=contenders,
        default=["deterministic", "hook", "elastic", "train"],
        help="deterministic is plain PyTorch with Elastic's kernels; stream is Elastic without",
    )
    parser.add_argument("--codec", nargs="+", default=["int8"])
    parser.add_argument("--servers", nargs="+", type=int, default=[4])
    parser.add_argument("--steps", type=int, default=24, help="that are timed in PyTorch")
    parser.add_argument("--compile", action="store_true", help="with torch.compile")
    parser.add_argument("--tiny", action="store_true", help="a small model on the CPU, as a trial")
    parser.add_argument(
        "--profile",
        nargs="+",
        choices=["torch", "python"],
        default=[],
        help="each contender after its timing; torch's slows the later ones",
    )
    return parser.parse_args()


def main() -> None:
    options = parse()
    shape, device = (TINY, torch.device("cpu")) if options.tiny else (FULL, torch.device("cuda", 0))
    os.environ.setdefault("GRADWIRE_LIBRARY", str(BUILD / "lib" / "libgradwire.so.0"))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    table = Table(shape)

    def measure(name: str, make: Callable[..., Loop], *given: object) -> None:
        with closing(make(Training(shape, device, options.compile), *given)) as loop:
            seconds = step_seconds(loop, options, device)
        table.add(name, shape.batch * shape.context / seconds, "plain PyTorch")

    measure("plain PyTorch", Training.plain)
    if "deterministic" in options.only:
        measure("plain PyTorch, deterministic kernels", Training.deterministic)
    for codec, servers in itertools.product(options.codec, options.servers):
        with Cluster() as cluster:
            os.environ["GRADWIRE_COORDINATOR"] = cluster.address
            for _ in range(servers):
                cluster.add("server")
            setup = f"{codec}, {servers} servers"
            if "hook" in options.only:
                measure(f"hook, {setup}", Training.hooked, "hook", codec)
            if "elastic" in options.only:
                measure(f"Elastic, {setup}", Training.elastic, "elastic", codec, True)
            if "stream" in options.only:
                name = f"Elastic, reproducible=False, {setup}"
                measure(name, Training.elastic, "stream", codec, False)
    if "train" in options.only:
        baseline = "plain PyTorch"
        if alone := speed_without_exchange(shape):
            table.add("the built-in model", alone, baseline)
            baseline = "the built-in model"
        for codec, servers in itertools.product(options.codec, options.servers):
            speed = trainer_speed(shape, device, codec, servers)
            table.add(f"gradwire train, {codec}, {servers} servers", speed, baseline)


if __name__ == "__main__":
    main()
