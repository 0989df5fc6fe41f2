"""Random signals to all three roles, at the worst moments. The job must end with the same bits.

GRADWIRE_CHAOS_FAULTS says how many, and GRADWIRE_CHAOS_SEED which. The seed fixes the choices, but
not where in its work each finds a process.
"""

import os
import random
import re
import signal
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cluster import Cluster, last_json
from faults import descriptors, mappings
from jobs import add_worker, history, wait_until

FAULTS = int(os.environ.get("GRADWIRE_CHAOS_FAULTS", "36"))
SEED = int(os.environ.get("GRADWIRE_CHAOS_SEED", "1"))
LEASE = ("--lease", "1s")
SIZES = {"worker": 3, "server": 2}
STEPS_PER_FAULT = 40
SETTINGS = {
    "train.steps": FAULTS * STEPS_PER_FAULT,
    "train.log_every": 10**6,
    "train.eval_every": 9,
    "checkpoint.every": 12,
    "workers.attempts": 100,
}
MEMORY_NOISE_KIB = 3072


def resources(pid):
    facts = dict(re.findall(r"(\w+):\s+(\d+)", Path(f"/proc/{pid}/status").read_text()))
    found = {"threads": int(facts["Threads"]), "descriptors": len(descriptors(pid))}
    if not any(re.search("lib[at]san", each.file) for each in mappings(pid)):
        found["memory"] = int(facts["RssAnon"])  # a sanitizer keeps what is freed
    return found


class Chaos:
    """It replaces the nodes that it ends. To show growth, the first worker and the first server are
    only ever frozen, and so is the coordinator in the second half."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.random = random.Random(SEED)
        self.nodes = {role: [] for role in SIZES}
        self.exit_codes = {}  # that the processes which we ended must have
        self.thaws = {}
        self.faults = 0
        self.samples = defaultdict(list)
        self.replace_nodes()

    def replace_nodes(self):
        while len(self.nodes["server"]) < SIZES["server"]:
            self.nodes["server"].append(self.cluster.add("server", "--threads", 2))
        while len(self.nodes["worker"]) < SIZES["worker"]:
            self.nodes["worker"].append(add_worker(self.cluster))

    def note(self, words):
        with self.cluster.log.open("a") as log:
            print(f"CHAOS {self.faults}: {words}", file=log)

    def pause(self, most_seconds):
        time.sleep(self.random.uniform(0, most_seconds))

    def freeze(self, process):
        seconds = self.random.choice([0.05, 0.3, 0.95, 1.4])
        self.note(f"for {seconds} s")
        process.send_signal(signal.SIGSTOP)
        self.thaws[process] = threading.Timer(seconds, process.send_signal, [signal.SIGCONT])
        self.thaws[process].start()

    def strike(self, moment, role=None, number=None):
        role = role or self.random.choice(["worker", "worker", "server", "coordinator"])
        number = number or self.random.choice(
            2 * [signal.SIGKILL] + [signal.SIGTERM, signal.SIGSTOP]
        )
        group = self.nodes.get(role, [self.cluster.coordinator])
        spared = role != "coordinator" or self.faults >= FAULTS // 2
        mortals = group[spared:]
        number = number if mortals else signal.SIGSTOP
        process = self.random.choice(group if number == signal.SIGSTOP else mortals)
        self.faults += 1
        self.note(f"{number.name} to {role} {process.pid} in {moment}")
        if number == signal.SIGSTOP:
            return self.freeze(process)
        process.send_signal(number)
        self.exit_codes[process] = -number if number == signal.SIGKILL else 0
        group.remove(process)
        if role == "coordinator":
            process.wait(timeout=30)
            self.pause(0.2)
            self.cluster.start_coordinator(*LEASE)

    def await_checkpoint(self, output):
        """Until one is arriving under its hidden name, if that can be seen soon."""
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline:
            if any(name.startswith(".step-") for name in os.listdir(output)):
                return
            time.sleep(0.0002)

    def disturb(self, output):
        moment = self.random.choice(["a step", "a checkpoint", "a join", "a recovery"])
        if moment == "a checkpoint":
            self.await_checkpoint(output)
        elif moment == "a join":
            self.strike("a step", "worker", signal.SIGKILL)
            self.replace_nodes()
        elif moment == "a recovery":
            self.strike("a step")
        self.pause(0.002 if moment == "a checkpoint" else 0.02)
        self.strike(moment)
        for thaw in self.thaws.values():
            thaw.join()
        self.replace_nodes()

    def measure(self):
        long_lived = {role: group[0] for role, group in self.nodes.items()}
        if self.faults > FAULTS // 2:
            long_lived["coordinator"] = self.cluster.coordinator
        for role, process in long_lived.items():
            for resource, amount in resources(process.pid).items():
                self.samples[role, resource].append(amount)

    def check_that_no_other_process_died(self):
        living = [self.cluster.coordinator, *self.nodes["worker"], *self.nodes["server"]]
        assert {each.pid: each.returncode for each in living if each.poll() is not None} == {}

    def run_job(self, job, name):
        """Disturbs it until it ends, or there have been enough faults."""
        waiting = job.submit(self.cluster, "--wait", settings=SETTINGS | {"name": name})
        reader = ThreadPoolExecutor(1)
        printed = reader.submit(waiting.stdout.read)
        reader.shutdown(wait=False)

        def has_reached(step):
            self.check_that_no_other_process_died()
            return printed.done() or self.cluster.last_step(name) >= step

        wait_until(lambda: has_reached(1))
        while self.faults < FAULTS and not printed.done():
            self.disturb(self.cluster.state / "jobs" / name)
            goal = self.cluster.last_step(name) + 5
            wait_until(lambda goal=goal: has_reached(goal))
            self.measure()
        return last_json(printed.result(timeout=600))


def test_a_job_that_suffers_random_faults_ends_with_the_undisturbed_bits(job):
    expected = job.train(SETTINGS).result
    with Cluster(*LEASE) as cluster:
        chaos = Chaos(cluster)
        while chaos.faults < FAULTS:  # a fast machine may finish a job before they are all done
            name = f"after-{chaos.faults}"
            result = chaos.run_job(job, name)
            print(f"{name} ended after fault {chaos.faults}")
            assert (result.get("error"), result.get("digest")) == (None, expected["digest"])
            assert history(cluster.state / "jobs" / name) == history(job.output)
        chaos.check_that_no_other_process_died()
        assert {each: each.wait(timeout=30) for each in chaos.exit_codes} == chaos.exit_codes

    for (role, resource), amounts in chaos.samples.items():
        third = max(len(amounts) // 3, 1)
        early, late = max(amounts[:third]), min(amounts[-third:])
        print(f"{role} {resource}: at most {early} at first, and {late} in the end")
        assert late <= early + (MEMORY_NOISE_KIB if resource == "memory" else 2), (role, amounts)
