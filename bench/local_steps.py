"""Validation loss against time on slow, long links: every step, local steps, and torchft's DiLoCo.

Each of four hosts has one worker, and under Gradwire one server too. A run ends when it reaches the
target. With kills, one host's worker after another gets SIGKILL, and a new one starts at once.

The two runs that exchange at every step take longest, and mostly wait for the links. So they run
beside the others, on hosts of their own.

Results are kept in --results, so the runs may be made one by one. `useful_time.py --help` says how
to install torchft. The job must be a GPT-2 on a text file, with 4 slots.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from local_steps_torchft import Recipe
from report import Curve, plot_curves, print_table
from testbed import Hosts, Testbed, testbed

WORKERS, LOCAL_STEPS, EVAL_EVERY = 4, 20, 100
TORCHFT = "torchft's DiLoCo, fp32"
SETTINGS = {
    "every step, int8": [],
    "local steps, int8": [f"train.local_steps={LOCAL_STEPS}"],
    "local steps, Muon, int4": [
        f"train.local_steps={LOCAL_STEPS}",
        "optimizer.kind=muon",
        "exchange.codec=int4",
    ],
}
RUNS = [*SETTINGS, TORCHFT]
LIGHTHOUSE = """
import signal, sys
from torchft.coordination import LighthouseServer
server = LighthouseServer(sys.argv[1], 1, 3000, 100, 2000)
signal.pause()
"""

Point = tuple[float, int, float]  # the seconds since the first step began, the step, and the loss


class System:
    """`poll` gives the points so far, and sets `began` once training has."""

    began: float | None = None
    poll: Callable[[], list[Point]]
    start: Callable[[int], "subprocess.Popen[str]"]
    workers: list["subprocess.Popen[str]"]


@contextmanager
def gradwire(bed: Testbed, job: Path, settings: list[str]) -> Iterator[System]:
    system, seen = System(), dict[int, Point]()
    with bed.cluster() as cluster:
        flags = ["--insecure", "--device=cpu", "--threads=1"]
        system.start = lambda host: cluster.spawn(
            "worker", *flags, f"--cache={cluster.caches / str(host)}", host=bed.lab.on(host)
        )
        system.workers = [system.start(host) for host in range(WORKERS)]
        cluster.await_log("registered", 2 * WORKERS)
        keys = ["name=bench", f"train.eval_every={EVAL_EVERY}", *settings]
        cluster.spawn("submit", job, "--insecure", *(f"--set={key}" for key in keys))
        metrics = cluster.state / "jobs/bench/metrics.jsonl"

        def poll() -> list[Point]:
            text = metrics.read_text() if metrics.exists() else ""
            for line in text.split("\n")[:-1]:
                if system.began is None:
                    spent = sum(v for k, v in json.loads(line).items() if k.endswith("_seconds"))
                    system.began = time.monotonic() - spent
                if "val_loss" in line and (found := json.loads(line))["step"] not in seen:
                    seen[found["step"]] = (
                        time.monotonic() - system.began,
                        found["step"],
                        found["val_loss"],
                    )
            return list(seen.values())

        system.poll = poll
        yield system


@contextmanager
def torchft(bed: Testbed, job: Path, installed: Path) -> Iterator[System]:
    """The workers save their weights, and this process validates them."""
    system, seen, recipe = System(), dict[int, Point](), Recipe(job)
    model, lighthouse = recipe.new_model(), f"{bed.lab.address(WORKERS - 1)}:29510"
    environment = os.environ | {
        "PYTHONPATH": str(installed),
        "GLOO_SOCKET_IFNAME": bed.lab.interface,
    }
    environment |= {"TORCHFT_USE_OTEL": "false", "RUST_LOG": "error", "OMP_NUM_THREADS": "1"}
    with ExitStack() as running:
        shared = Path(running.enter_context(tempfile.TemporaryDirectory(prefix="gradwire-")))

        def run(host: int, *arguments: object) -> "subprocess.Popen[str]":
            """torchft gives its peers the host's name."""
            named = [
                "unshare",
                "--uts",
                "sh",
                "-c",
                f'hostname {bed.lab.address(host)} && exec "$@"',
                "sh",
            ]
            command = [*bed.lab.on(host), *named, sys.executable, *map(str, arguments)]
            process = running.enter_context(
                subprocess.Popen(command, env=environment, text=True, stdout=sys.stderr)
            )
            running.callback(process.kill)
            return process

        def poll() -> list[Point]:
            if system.began is None and len(list(shared.glob("ready-*"))) == WORKERS:
                system.began = time.monotonic()
            for path in shared.glob("*.pt"):
                if system.began and int(path.stem) not in seen:
                    saved_at, weights = torch.load(path)
                    model.load_state_dict(weights)
                    seen[int(path.stem)] = (
                        saved_at - system.began,
                        int(path.stem),
                        recipe.validate(model),
                    )
            return sorted(seen.values())

        run(WORKERS - 1, "-c", LIGHTHOUSE, lighthouse)
        script = Path(__file__).with_name("local_steps_torchft.py")
        options = [job, lighthouse, shared, WORKERS, LOCAL_STEPS, EVAL_EVERY]
        system.start, system.poll = lambda host: run(host, script, *options, host), poll
        system.workers = [system.start(host) for host in range(WORKERS)]
        yield system


def follow(system: System, period: float, options: argparse.Namespace) -> list[Point]:
    deadline, kills = time.monotonic() + options.most_seconds, 0
    while time.monotonic() < deadline:
        points = system.poll()
        if points and points[-1][2] <= options.target:
            break
        if period and system.began and time.monotonic() > system.began + (kills + 1) * period:
            system.workers[kills % WORKERS].kill()
            system.workers[kills % WORKERS].wait()
            kills += 1
        for host, worker in enumerate(system.workers):
            if worker.poll() and system.began is None:
                raise RuntimeError(f"a worker ended with {worker.returncode} before the first step")
            if worker.poll() is not None:
                system.workers[host] = system.start(host)
        time.sleep(0.2)
    return system.poll()


def reached(points: list[Point], target: float) -> tuple[float, float] | None:
    """The seconds and the step, between the two validations on either side of the target."""
    for (t0, step0, loss0), (t1, step1, loss1) in itertools.pairwise(points):
        if loss0 > target >= loss1:
            share = (loss0 - target) / (loss0 - loss1)
            return t0 + share * (t1 - t0), step0 + share * (step1 - step0)
    return None


def measure(run: str, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    name, job = RUNS[int(run[0])], options.job.resolve()
    hosts = Hosts(WORKERS, WORKERS, options.megabits, options.delay_ms, shared=WORKERS)
    with testbed(hosts) as bed:
        started = (
            torchft(bed, job, options.torchft.resolve())
            if name == TORCHFT
            else gradwire(bed, job, SETTINGS[name])
        )
        with started as system:
            points = follow(system, options.period if run.endswith("kills") else 0, options)
    (options.results / f"{run}.json").write_text(json.dumps(points))


def report(options: argparse.Namespace) -> None:
    curves, rows = [], []
    for number, name in enumerate(RUNS):
        rows.append([name])
        for panel in ("calm", "kills"):
            path = options.results / f"{number}-{panel}.json"
            points = json.loads(path.read_text()) if path.exists() else []
            found = reached(points, options.target)
            rows[-1].append(
                f"{found[0]:.0f} s, at step {found[1]:.0f}"
                if found
                else "not reached"
                if points
                else "not run"
            )
            title = (
                f"a worker killed every {options.period:g} s" if panel == "kills" else "no faults"
            )
            curves.append(Curve(title, name, [(t, loss) for t, _, loss in points], name != TORCHFT))
    print_table([f"to a loss of {options.target:g}", "no faults", "with kills"], rows)
    if options.plot:
        plot_curves(curves, "seconds", "validation loss", options.plot)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", type=Path)
    parser.add_argument("torchft", type=Path, help="the directory that torchft is installed in")
    parser.add_argument("--results", type=Path, default=Path("build/local-steps"))
    parser.add_argument("--plot", type=Path)
    every = [f"{number}-{panel}" for number in range(len(RUNS)) for panel in ("calm", "kills")]
    parser.add_argument(
        "--runs",
        nargs="*",
        choices=every,
        default=every,
        help=f"numbered from 0: {'; '.join(RUNS)}",
    )
    parser.add_argument("--megabits", type=float, default=20)
    parser.add_argument("--delay-ms", type=float, default=40, help="in each direction")
    parser.add_argument("--target", type=float, default=2.0)
    parser.add_argument("--period", type=float, default=60, help="seconds between two kills")
    parser.add_argument("--most-seconds", type=float, default=1800, help="of one run")
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    long_runs = [run for run in options.runs if run.startswith("0-")]
    with ProcessPoolExecutor(2) as pool:
        beside = [pool.submit(measure, run, options) for run in long_runs]
        for run in options.runs:
            if run not in long_runs:
                measure(run, options)
        for result in beside:
            result.result()
    report(options)


if __name__ == "__main__":
    main()
