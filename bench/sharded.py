"""Whole steps of a model that is sharded within each host: HSDP on Gloo, and with the hook.

The model is a GPT-2 of 10.8M parameters, and a rank has 64 tokens a step. Each host has two ranks.
There are as many servers as hosts, on hosts of their own. The contenders take turns in each round.
It needs root.
"""

import argparse
from pathlib import Path

from hosts import print_steps, time_steps
from testbed import Hosts, testbed

CONTENDERS = {
    "HSDP": "plain",
    "HSDP, reducing in bf16": "bf16_reduce",
    **{f"Gradwire's hook, `{codec}`": codec for codec in ("none", "int8", "int4")},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--megabits", type=float, default=1000)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    times: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    losses = {}
    hosts = Hosts(2 * options.hosts, options.hosts, options.megabits, per_host=2)
    script = Path(__file__).with_name("torch_rank.py")
    with (
        testbed(hosts) as bed,
        bed.cluster() as cluster,
        bed.torch_ranks(script, env={"GRADWIRE_COORDINATOR": cluster.address}) as ranks,
    ):
        for number in range(options.rounds):
            for name, how in CONTENDERS.items():
                taken, loss = time_steps(ranks, f"shard {options.steps} {how}-{number} {how}")
                times[name].append(taken)
                losses[name] = f"{loss:.2f}"
    print_steps(times, losses)


if __name__ == "__main__":
    main()
