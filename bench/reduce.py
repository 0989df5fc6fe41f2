"""Averaging one gradient on loopback: `gradwire bench reduce` beside Gloo's all-reduce.

The contenders take turns in each round, so that a noisy machine troubles them alike.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from cluster import PROGRAM, Cluster, last_json
from torch.multiprocessing.spawn import spawn

WARM_UP_STEPS = 2


def gloo_rank(rank: int, world: int, values: int, steps: int, directory: Path) -> None:
    """Only the sum is timed: filling the tensor, the division and the check are left out."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/meeting", rank=rank, world_size=world)
    gradient = torch.empty(values)
    times = []
    for _ in range(WARM_UP_STEPS + steps):
        gradient.fill_(rank + 1)
        dist.barrier()
        began = time.perf_counter()
        dist.all_reduce(gradient)
        times.append(1000 * (time.perf_counter() - began))
        dist.barrier()
    if not bool((gradient == world * (world + 1) // 2).all()):
        raise RuntimeError("Gloo's sum is wrong")
    (directory / f"{rank}.ms").write_text(str(statistics.median(times[WARM_UP_STEPS:])))
    dist.destroy_process_group()


def time_gloo(world: int, size: int, steps: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        spawn(gloo_rank, (world, size // 4, steps, Path(name)), world)  # type: ignore[no-untyped-call]
        return max(float(path.read_text()) for path in Path(name).glob("*.ms"))


def time_gradwire(
    world: int, size: int, steps: int, codec: str, servers: int, tls: Path | None = None
) -> float:
    with Cluster(tls=tls) as cluster:
        for _ in range(servers):
            cluster.add("server", "--threads", 1)  # they share the cores with the ranks
        ranks = cluster.ranks("bench", world, ["--size", size, "--steps", steps, "--codec", codec])
        results = [last_json(rank.communicate(timeout=600)[0]) for rank in ranks]
        if any(result.get("wrong") != 0 for result in results):
            raise RuntimeError(f"wrong or missing values: {results}")
        return max(float(result["median_ms"]) for result in results)


def time_under_tls(world: int, size: int, steps: int, codec: str, servers: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        subprocess.run([PROGRAM, "certs", name], check=True, stdout=subprocess.DEVNULL)
        return time_gradwire(world, size, steps, codec, servers, Path(name) / "node")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--servers", type=int, default=2)
    parser.add_argument("--mib", type=float, default=100)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--codecs", nargs="+", default=["none", "bf16", "int8"])
    parser.add_argument("--tls", action="store_true", help="time each codec under TLS as well")
    options = parser.parse_args()
    shape = options.workers, int(options.mib * 2**20), options.steps

    times: dict[str, list[float]] = {"Gloo all-reduce": []}
    for _ in range(options.rounds):
        times["Gloo all-reduce"].append(time_gloo(*shape))
        for codec in options.codecs:
            taken = time_gradwire(*shape, codec, options.servers)
            times.setdefault(f"Gradwire {codec}", []).append(taken)
            if options.tls:
                taken = time_under_tls(*shape, codec, options.servers)
                times.setdefault(f"Gradwire {codec} TLS", []).append(taken)

    print(f"{options.mib:g} MiB of fp32, {options.workers} workers, servers: {options.servers}")
    print(f"{'':18}{'median ms':>10}{'speed':>8}  rounds (each the slowest rank's median)")
    peer = statistics.median(times["Gloo all-reduce"])
    for name, rounds in times.items():
        median = statistics.median(rounds)
        each = " ".join(f"{taken:.1f}" for taken in rounds)
        print(f"{name:18}{median:10.1f}{peer / median:7.2f}x  {each}")
    for codec in options.codecs if options.tls else []:
        plain, secure = (statistics.median(times[f"Gradwire {codec}{x}"]) for x in ("", " TLS"))
        print(f"{codec} under TLS has {plain / secure:.0%} of its throughput in plain text")


if __name__ == "__main__":
    main()
