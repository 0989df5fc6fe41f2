"""Averaging one gradient: `gradwire bench reduce` beside all-reduce, on loopback and shaped links.

The contenders take turns in each round, so that a noisy machine troubles them alike. Shaped links
need root.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from cluster import BUILD, PROGRAM, Cluster, Process, last_json
from report import Bar, plot_bars, print_table
from testbed import Hosts, Testbed, ask, testbed

MIB = 2**20


@dataclass(frozen=True)
class Comparison:
    """The first contender is the peer. One of Gradwire's is a codec, with or without " TLS"."""

    title: str
    hosts: Hosts
    contenders: list[str]
    size: int = 100 * MIB
    steps: int = 3


LOOPBACK = Hosts(servers=2, megabits=0)
COMPARISONS = {
    "gigabit": Comparison(
        "1 Gbit/s, 4 servers",
        Hosts(),
        ["Gloo", "wire", "none", "int8", "int4", "topk", "none TLS", "int8 TLS"],
    ),
    "bf16": Comparison("the same, in bf16", Hosts(), ["Gloo bf16", "bf16"]),
    "hosts": Comparison(
        "1 Gbit/s, 2 hosts of 4 ranks, 2 servers",
        Hosts(8, 2, per_host=4),
        ["Gloo", "Gloo by host", "none", "int8", "int8 TLS"],
    ),
    "ten": Comparison(
        "10 Gbit/s, 4 servers",
        Hosts(megabits=10_000),
        ["Gloo", "none", "int8", "none TLS", "int8 TLS"],
        steps=5,
    ),
    "shared": Comparison(
        "1 Gbit/s, servers on the workers' hosts", Hosts(shared=4), ["Gloo", "none", "int8"]
    ),
    "mixed": Comparison(
        "the same, and 2 more servers", Hosts(servers=6, shared=4), ["Gloo", "none"]
    ),
    "eight": Comparison("1 Gbit/s, 8 workers and 8 servers", Hosts(8, 8), ["Gloo", "none"]),
    "loopback": Comparison(
        "one host, 2 servers",
        LOOPBACK,
        ["Gloo", "MPI TCP", "MPI shared memory", "none", "bf16", "int8", "int4", "topk"],
        steps=7,
    ),
    "small": Comparison("one host, 4 KiB", LOOPBACK, ["Gloo", "none"], 4096, 200),
}


def time_mpi(transport: str, comparison: Comparison) -> float:
    options = {"btl": f"self,{transport}", "pml": "ob1", "btl_tcp_if_include": "lo"}
    options |= {"oob_tcp_if_include": "lo", "mpi_yield_when_idle": "1"}
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", comparison.hosts.workers]
    command += [word for option in options.items() for word in ("--mca", *option)]
    command += [BUILD / "bin" / "mpi_reduce", comparison.size // 4, comparison.steps]
    return float(subprocess.check_output(list(map(str, command)), timeout=600))


def run_ranks(
    cluster: Cluster,
    bed: Testbed,
    size: int,
    steps: int,
    codec: str,
    *more: str,
    figure: str = "median_ms",
) -> float:
    """That figure of the slowest rank."""
    options = ["--job", "bench", "--world", bed.hosts.workers, "--size", size, "--steps", steps]
    options += ["--codec", codec, "--insecure", *more]
    ranks = [
        cluster.spawn(
            "bench", "reduce", "--rank", rank, *options, host=bed.lab.on(bed.hosts.host_of(rank))
        )
        for rank in range(bed.hosts.workers)
    ]
    results = [last_json(rank.communicate(timeout=600)[0]) for rank in ranks]
    if any(result.get("wrong") != 0 for result in results):
        raise RuntimeError(f"wrong or missing values: {results}")
    return max(float(result[figure]) for result in results)


def time_gradwire(contender: str, comparison: Comparison, bed: Testbed) -> float:
    codec, *secure = contender.split()
    with tempfile.TemporaryDirectory() as directory:
        if secure:
            subprocess.run([PROGRAM, "certs", directory], check=True, stdout=subprocess.DEVNULL)
        with bed.cluster(Path(directory, "node") if secure else None) as cluster:
            return run_ranks(cluster, bed, comparison.size, comparison.steps, codec)


def time_once(contender: str, comparison: Comparison, bed: Testbed, gloo: list[Process]) -> float:
    if contender == "wire":
        return comparison.hosts.wire_ms(comparison.size)
    if contender.startswith("MPI"):
        return time_mpi("tcp" if contender.endswith("TCP") else "vader", comparison)
    if contender.startswith("Gloo"):
        kind = "bfloat16" if contender.endswith("bf16") else "float32"
        task = "by-host" if contender.endswith("by host") else "reduce"
        answers = ask(gloo, f"{task} {kind} {comparison.size // 4} {comparison.steps}")
        return max(float(json.loads(answer)["ms"]) for answer in answers)
    return time_gradwire(contender, comparison, bed)


def compare(comparison: Comparison, contenders: list[str], rounds: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {contender: [] for contender in contenders}
    with testbed(comparison.hosts) as bed, ExitStack() as running:
        gloo = []
        if any(contender.startswith("Gloo") for contender in contenders):
            gloo = running.enter_context(bed.torch_ranks(Path(__file__).with_name("torch_rank.py")))
            ask(gloo, "reduce float32 1 1")  # until they have all started
        for _ in range(rounds):
            for contender in contenders:
                times[contender].append(time_once(contender, comparison, bed, gloo))
    return times


def is_ours(contender: str) -> bool:
    return not contender.startswith(("Gloo", "MPI", "wire"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(COMPARISONS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", metavar="CONTENDER", help="in place of the usual ones")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg")
    options = parser.parse_args()
    if unknown := set(options.names) - COMPARISONS.keys():
        parser.error(f"there is no comparison {min(unknown)}")

    rows, bars = [], []
    for name in options.names or COMPARISONS:
        comparison = COMPARISONS[name]
        times = compare(comparison, options.only or comparison.contenders, options.rounds)
        title, peer = comparison.title, statistics.median(next(iter(times.values())))
        for contender, rounds in times.items():
            median, digits = statistics.median(rounds), 2 * (peer < 20)
            spread = f"{min(rounds):.{digits}f} to {max(rounds):.{digits}f}" * (contender != "wire")
            label = (
                f"`{contender}`".replace(" TLS`", "` under TLS")
                if is_ours(contender)
                else contender
            )
            rows.append([title, label, f"{median:.{digits}f}", spread, f"{peer / median:.2f}x"])
            bars.append(Bar(comparison.title, contender, median, is_ours(contender)))
            title = ""
    print_table(["setting", "", "ms", "rounds", "speed"], rows)
    if options.plot:
        plot_bars(bars, "ms to average one gradient", options.plot)


if __name__ == "__main__":
    main()
