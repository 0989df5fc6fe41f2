"""One DDP script on shaped links: plain, with PyTorch's hooks, and with Gradwire's.

Each rank has a host of its own, and so has each server. The contenders take turns in each round.
It needs root, for the network namespaces.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import closing

import torch
import torch.distributed as dist
from cluster import BUILD, ROOT, Cluster, last_json
from netlab import Lab
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch_gpt2 import Model, Shape

SHAPE = Shape(layers=6, heads=6, width=384, vocab=256, context=64, batch=1)
WARM_UP_STEPS = 4  # DDP rebuilds its buckets, and PowerSGD begins after two plain steps


def wrap(contender: str, job: str) -> DistributedDataParallel:
    import gradwire.torch  # which only the ranks have on their path

    torch.manual_seed(0)
    # On Gloo, the PowerSGD hook orders its collectives alike on all ranks only within one bucket.
    model = DistributedDataParallel(
        Model(SHAPE), bucket_cap_mb=100 if "Power" in contender else None
    )
    if contender == "DDP, bf16 hook":
        model.register_comm_hook(None, default_hooks.bf16_compress_hook)
    elif contender == "DDP, PowerSGD hook":
        state = powerSGD_hook.PowerSGDState(
            None, matrix_approximation_rank=4, start_powerSGD_iter=2
        )
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif contender.startswith("Gradwire"):
        gradwire.torch.register(model, job, codec=contender.split()[-1])
    return model


def time_steps(model: DistributedDataParallel, steps: int) -> tuple[float, float]:
    """The slowest rank's median in ms, and the last loss, of learning one batch by heart."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    torch.manual_seed(1 + dist.get_rank())
    windows = torch.randint(SHAPE.vocab, (SHAPE.batch, SHAPE.context + 1))
    seconds = []
    dist.barrier()
    for _ in range(WARM_UP_STEPS + steps):
        began = time.perf_counter()
        loss = model(windows)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - began)
    checksum = sum(parameter.double().sum().item() for parameter in model.parameters())
    own = 1000 * statistics.median(seconds[WARM_UP_STEPS:]), loss.item(), checksum
    gathered = [own] * dist.get_world_size()
    dist.all_gather_object(gathered, own)
    times, losses, checksums = zip(*gathered, strict=True)
    if len(set(checksums)) > 1:
        raise RuntimeError("the ranks' weights differ")
    return max(times), statistics.mean(losses)


def run_rank(options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    contenders = ["DDP", "DDP, bf16 hook", "DDP, PowerSGD hook"]
    contenders += [f"Gradwire {codec}" for codec in options.codecs]
    results: dict[str, list[tuple[float, float]]] = {contender: [] for contender in contenders}
    for number in range(options.rounds):
        for index, contender in enumerate(contenders):
            model = wrap(contender, f"ddp-{number}-{index}")
            results[contender].append(time_steps(model, options.steps))
    print(json.dumps(results))
    dist.destroy_process_group()


def measure(options: argparse.Namespace) -> dict[str, list[list[float]]]:
    world = options.workers
    with (
        closing(Lab(world + options.servers, options.megabits)) as lab,
        Cluster("--insecure", listen=f"{lab.address(world)}:0", host=lab.on(world)) as cluster,
    ):
        for host in range(world, world + options.servers):
            cluster.add("server", "--insecure", "--threads", 1, host=lab.on(host))
        env = os.environ | {
            "MASTER_ADDR": lab.address(0),
            "MASTER_PORT": "29500",
            "WORLD_SIZE": str(world),
            "GLOO_SOCKET_IFNAME": "eth0",
            "GRADWIRE_COORDINATOR": cluster.address,
            "GRADWIRE_INSECURE": "1",
            "GRADWIRE_LIBRARY": str(BUILD / "lib" / "libgradwire.so"),
            "PYTHONPATH": str(ROOT / "python"),
        }
        ranks = [
            subprocess.Popen(
                [*lab.on(rank), sys.executable, *sys.argv, "--as-rank"],
                env=env | {"RANK": str(rank)},
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank in range(world)
        ]
        cluster.processes += ranks
        outputs = [rank.communicate(timeout=3600)[0] for rank in ranks]
        return last_json(outputs[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--servers", type=int, default=4)
    parser.add_argument("--megabits", type=float, default=1000)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--codecs", nargs="+", default=["none", "int8"])
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        run_rank(options)
        return

    results = measure(options)
    parameters = sum(parameter.numel() for parameter in Model(SHAPE).parameters())
    print(
        f"GPT-2 of {parameters / 1e6:.1f}M, {SHAPE.batch * SHAPE.context} tokens a rank,"
        f" {options.workers} ranks and {options.servers} servers on {options.megabits:g} Mbit/s"
    )
    print(f"{'':20}{'ms a step':>10}{'speed':>8}{'loss':>8}  rounds")
    peer = statistics.median(taken for taken, _ in results["DDP"])
    for contender, rounds in results.items():
        median = statistics.median(taken for taken, _ in rounds)
        each = " ".join(f"{taken:.0f}" for taken, _ in rounds)
        print(f"{contender:20}{median:10.0f}{peer / median:7.2f}x{rounds[0][1]:8.3f}  {each}")


if __name__ == "__main__":
    main()
