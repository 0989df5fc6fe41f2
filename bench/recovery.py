"""The time that a job loses to each kind of fault, and its speed with one kill every 5 s.

All is seen from outside, as lines appear in metrics.jsonl. A fault costs the longest gap between
two steps around it, less the usual gap. Whatever is killed is started again at once.
"""

import argparse
import contextlib
import itertools
import signal
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from cluster import Cluster, Process, last_json
from faults import hung_step
from proxy import Proxy

NAME = "recovery"
KILL_PERIOD_SECONDS = 5
STEPS_AROUND = 10


class Bench:
    def __init__(self, cluster: Cluster, options: argparse.Namespace) -> None:
        self.cluster = cluster
        self.options = options
        self.steps: list[tuple[float, int]] = []  # each that was seen, after its time
        self.nodes: dict[str, list[Process]] = {"server": [], "worker": []}
        self.replace_nodes()
        settings = [f"name={NAME}", "train.steps=100000000", *options.set]
        self.command("submit", options.job, *(f"--set={each}" for each in settings))

    def command(self, *arguments: object) -> dict[str, object]:
        result = last_json(self.cluster.spawn(*arguments).communicate(timeout=60)[0])
        if "error" in result:
            raise RuntimeError(result["error"])
        return result

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()

        def watch() -> None:
            while not done.wait(0.004):
                step = self.cluster.last_step(NAME)
                if step > (self.steps[-1][1] if self.steps else 0):
                    self.steps.append((time.monotonic(), step))

        thread = threading.Thread(target=watch)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def advance(self) -> None:
        goal, deadline = len(self.steps) + STEPS_AROUND, time.monotonic() + 120
        while len(self.steps) < goal:
            if time.monotonic() > deadline:
                raise TimeoutError("the job does not move")
            time.sleep(0.01)

    def await_count(self, role: str) -> None:
        """Until the job uses all of our nodes of that role that it has a use for."""
        for _ in range(600):
            status = self.command("status", NAME)
            most = status["slots"] if role == "worker" else None
            if status[f"{role}s"] in (len(self.nodes[role]), most):
                return self.advance()
            time.sleep(0.2)
        raise TimeoutError(f"the job does not take every {role}")

    def replace_nodes(self) -> None:
        for role, device in (("server", []), ("worker", ["--device", "cpu"])):
            while len(self.nodes[role]) < getattr(self.options, f"{role}s"):
                self.nodes[role].append(self.cluster.add(role, "--threads", 1, *device))

    def settle(self) -> None:
        self.replace_nodes()
        self.await_count("server")
        self.await_count("worker")

    def send(self, role: str, number: signal.Signals) -> Process:
        victim = self.nodes[role].pop(0)
        victim.send_signal(number)
        return victim

    def restart_coordinator(self) -> None:
        self.cluster.coordinator.kill()
        self.cluster.coordinator.wait()
        self.cluster.start_coordinator("--lease", self.options.lease)

    def seconds_lost(self, fault: Callable[[], object]) -> float:
        self.advance()
        first = len(self.steps) - STEPS_AROUND
        fault()
        self.advance()
        pairs = list(itertools.pairwise(self.steps[first:]))
        usual = statistics.median((b[0] - a[0]) / (b[1] - a[1]) for a, b in pairs[:STEPS_AROUND])
        return max(b[0] - a[0] - usual for a, b in pairs)

    def signalled(self, role: str, number: signal.Signals) -> float:
        victim = self.nodes[role][0]
        seconds = self.seconds_lost(lambda: self.send(role, number))
        victim.kill()
        return seconds

    def joined(self, role: str) -> float:
        self.send(role, signal.SIGTERM).wait()
        return self.seconds_lost(self.settle)

    def hung(self) -> float:
        victim = self.nodes["worker"].pop(0)
        with contextlib.ExitStack() as stack:
            seconds = self.seconds_lost(lambda: stack.enter_context(hung_step(victim.pid)))
        victim.kill()
        return seconds

    def cut(self) -> float:
        with contextlib.closing(Proxy()) as link:
            self.nodes["server"].append(self.cluster.add("server", "--threads", 1, *link.options))
            self.await_count("server")
            seconds = self.seconds_lost(lambda: link.cut_off(self.nodes["worker"][0].pid))
            self.nodes["server"].pop().kill()
        return seconds

    def steps_per_second(self, seconds: float, victims: Iterator[str] | None = None) -> float:
        began, first = time.monotonic(), self.steps[-1][1]
        for period in range(1, max(round(seconds / KILL_PERIOD_SECONDS), 1) + 1):
            role = next(victims) if victims else None
            if role == "coordinator":
                self.restart_coordinator()
            elif role:
                self.send(role, signal.SIGKILL)
                self.replace_nodes()
            time.sleep(max(began + period * KILL_PERIOD_SECONDS - time.monotonic(), 0))
        return (self.steps[-1][1] - first) / (time.monotonic() - began)


FAULTS: dict[str, Callable[[Bench], float]] = {
    "worker killed": lambda bench: bench.signalled("worker", signal.SIGKILL),
    "server killed": lambda bench: bench.signalled("server", signal.SIGKILL),
    "coordinator restarted": lambda bench: bench.seconds_lost(bench.restart_coordinator),
    "worker drained": lambda bench: bench.signalled("worker", signal.SIGTERM),
    "server drained": lambda bench: bench.signalled("server", signal.SIGTERM),
    "worker joined": lambda bench: bench.joined("worker"),
    "server joined": lambda bench: bench.joined("server"),
    "worker frozen": lambda bench: bench.signalled("worker", signal.SIGSTOP),
    "server frozen": lambda bench: bench.signalled("server", signal.SIGSTOP),
    "step hung": Bench.hung,
    "link cut": Bench.cut,
}


def print_faults(bench: Bench, rounds: int) -> None:
    print(f"{'seconds lost':24}{'median':>8}{'most':>8}")
    for name, fault in FAULTS.items():
        losses = []
        for _ in range(rounds):
            bench.settle()
            losses.append(fault(bench))
        print(f"{name:24}{statistics.median(losses):8.3f}{max(losses):8.3f}", flush=True)


def print_speeds(bench: Bench, rounds: int) -> None:
    victims = itertools.cycle(["worker", "server", "coordinator"])
    calm, disturbed = [], []
    for _ in range(rounds):
        bench.settle()
        calm.append(bench.steps_per_second(3 * KILL_PERIOD_SECONDS))
        disturbed.append(bench.steps_per_second(3 * KILL_PERIOD_SECONDS, victims))
    usual, rough = statistics.mean(calm), statistics.mean(disturbed)
    print(f"undisturbed: {usual:.1f} steps/s")
    print(f"a kill every {KILL_PERIOD_SECONDS} s, of each role in turn:", end=" ")
    print(f"{rough:.1f} steps/s ({rough / usual:.0%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path, help="a job file")
    parser.add_argument("--workers", type=int, default=4, help="from 2 to the job's slots")
    parser.add_argument("--servers", type=int, default=2, help="at least 2")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--lease", default="5s")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if min(options.workers, options.servers) < 2 or options.rounds < 1:
        parser.error("it takes two workers, two servers and one round at least")
    with Cluster("--lease", options.lease) as cluster:
        bench = Bench(cluster, options)
        with bench.watching():
            bench.advance()
            print_faults(bench, options.rounds)
            print_speeds(bench, options.rounds)


if __name__ == "__main__":
    main()
