"""Whole training steps on shaped links: PyTorch's DDP with each hook, and the built-in trainer.

The model is a GPT-2 of 10.8M parameters, and a worker has 64 tokens a step. Each worker and each
server has a host of its own. The contenders take turns in each round. It needs root.
"""

import argparse
import json
import random
import statistics
import tempfile
from collections.abc import Mapping
from pathlib import Path

from cluster import Cluster, Process, last_json
from report import print_table
from testbed import Hosts, Testbed, ask, testbed

MODEL = {"layers": 6, "heads": 6, "width": 384, "context": 64}
HOOKS = {
    "DDP": "plain",
    "DDP, its bf16 hook": "bf16_compress",
    "DDP, its PowerSGD hook of rank 4": "PowerSGD",
    **{f"DDP, Gradwire's hook, `{codec}`": codec for codec in ("none", "int8", "int4")},
}
TRAINERS = {f"the built-in trainer, `{codec}`": codec for codec in ("int8", "int4")}


def time_steps(ranks: list[Process], request: str) -> tuple[float, float]:
    """The slowest rank's median in ms, and the mean of their last losses."""
    results = [json.loads(answer) for answer in ask(ranks, request)]
    if len({result["checksum"] for result in results}) > 1:
        raise RuntimeError(f"the ranks' weights differ after {request!r}")
    return max(r["ms"] for r in results), statistics.mean(r["loss"] for r in results)


def train(cluster: Cluster, job: Mapping[str, object]) -> list[dict[str, float]]:
    """Runs a job of the built-in trainer on random bytes, unless it has data. Gives its metrics."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "data").write_bytes(random.Random(1).randbytes(1 << 20))
        file = Path(directory, "job.yaml")
        file.write_text(json.dumps({"data": {"path": "data", "format": "text"}, **job}))
        client = cluster.spawn("submit", file, "--wait", "--insecure")
        result = last_json(client.communicate(timeout=3600)[0])
    if result.get("state") != "succeeded":
        raise RuntimeError(f"the job did not succeed: {result}")
    lines = (cluster.state / "jobs" / result["name"] / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def step_ms(line: dict[str, float]) -> float:
    return 1000 * sum(
        line[f"{part}_seconds"] for part in ("data", "compute", "exchange", "optimizer")
    )


def time_trainer(cluster: Cluster, bed: Testbed, codec: str, steps: int, name: str) -> float:
    workers, warm_up = bed.hosts.workers, 4
    job = {"name": name, "model": MODEL, "exchange": {"codec": codec}, "workers": {"min": workers}}
    job["train"] = {"steps": warm_up + steps, "batch": workers, "slots": workers}
    return statistics.median(map(step_ms, train(cluster, job)[warm_up:]))


def print_steps(times: Mapping[str, list[float]], losses: Mapping[str, str]) -> None:
    """The first contender is the peer."""
    rows, peer = [], statistics.median(next(iter(times.values())))
    for name, rounds in times.items():
        median, spread = statistics.median(rounds), f"{min(rounds):.0f} to {max(rounds):.0f}"
        rows.append([name, f"{median:.0f}", spread, f"{peer / median:.2f}x", losses.get(name, "")])
    print_table(["", "ms a step", "rounds", "speed", "last loss"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabits", type=float, default=1000)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    times: dict[str, list[float]] = {name: [] for name in HOOKS | TRAINERS}
    losses = {}
    script = Path(__file__).with_name("torch_rank.py")
    with (
        testbed(Hosts(megabits=options.megabits)) as bed,
        bed.cluster() as cluster,
        bed.torch_ranks(script, env={"GRADWIRE_COORDINATOR": cluster.address}) as ranks,
    ):
        bed.add_workers(cluster)
        for number in range(options.rounds):
            for name, hook in HOOKS.items():
                taken, loss = time_steps(ranks, f"train {options.steps} ddp-{hook}-{number} {hook}")
                times[name].append(taken)
                losses[name] = f"{loss:.2f}"
            for name, codec in TRAINERS.items():
                times[name].append(
                    time_trainer(cluster, bed, codec, options.steps, f"{codec}-{number}")
                )
    print_steps(times, losses)


if __name__ == "__main__":
    main()
