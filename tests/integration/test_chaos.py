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

FAULTS = int(os.environ.get("GRADWIRE_CHAOS_FAULTS", "24"))
SEED = int(os.environ.get("GRADWIRE_CHAOS_SEED", "1"))
LEASE = ("--lease", "1s")
STEPS_PER_FAULT = 30
SETTINGS = {
    "train.log_every": 10**6,
    "train.eval_every": 9,
    "checkpoint.every": 12,
    "workers.attempts": 100,
}
MEMORY_NOISE_KIB = 5120  # a worker's memory may rise by 4 MiB before it levels off


def resources(pid):
    facts = dict(re.findall(r"(\w+):\s+(\d+)", Path(f"/proc/{pid}/status").read_text()))
    found = {"threads": int(facts["Threads"]), "descriptors": len(descriptors(pid))}
    if not any(re.search("lib[at]san", each.file) for each in mappings(pid)):
        found["memory"] = int(facts["RssAnon"])  # a sanitizer keeps what is freed
    return found


class Chaos:
    """It replaces the nodes that it ends. With `has_veterans`, the first worker and the first
    server are only ever frozen, and so is the coordinator in the second half."""

    def __init__(self, cluster, fault_count, has_veterans):
        self.cluster = cluster
        self.fault_count, self.has_veterans = fault_count, has_veterans
        self.sizes = {"worker": 2 + has_veterans, "server": 1 + has_veterans}
        self.random = random.Random(SEED)
        self.nodes = {role: [] for role in self.sizes}
        self.exit_codes = {}  # that the processes which we ended must have
        self.thaws = {}
        self.faults = 0
        self.samples = defaultdict(list)
        self.replace_nodes()

    def replace_nodes(self):
        while len(self.nodes["server"]) < self.sizes["server"]:
            self.nodes["server"].append(self.cluster.add("server", "--threads", 2))
        while len(self.nodes["worker"]) < self.sizes["worker"]:
            self.nodes["worker"].append(add_worker(self.cluster))

    def is_in_second_half(self):
        return self.faults > self.fault_count // 2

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
        roles = ["worker", "worker", "server", "coordinator"]
        role = role or self.random.choice([each for each in roles if self.nodes.get(each) != []])
        number = number or self.random.choice(
            2 * [signal.SIGKILL] + [signal.SIGTERM, signal.SIGSTOP]
        )
        group = self.nodes.get(role, [self.cluster.coordinator])
        spared = self.has_veterans and (role != "coordinator" or self.is_in_second_half())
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
        deadline = time.monotonic() + 0.5
        while time.monotonic() < deadline:
            if any(output.glob(".step-*")):
                return
            time.sleep(0.0002)

    def disturb(self, output):
        moments = ["a step", "a checkpoint", "a join", "a recovery"]
        moment = self.random.choice(moments if self.has_veterans else [*moments, "a reload"])
        if moment == "a checkpoint":
            self.await_checkpoint(output)
        elif moment == "a join":
            self.strike("a step", "worker", signal.SIGKILL)
            self.replace_nodes()
        elif moment == "a reload":
            while self.nodes["worker"]:
                self.strike("a step", "worker", signal.SIGKILL)
            self.replace_nodes()
            time.sleep(0.9)  # for most of a lease, the job hopes for a replica to come back
            self.pause(0.1)
        elif moment == "a recovery":
            self.strike("a step")
        self.pause(0.002 if moment == "a checkpoint" else 0.02)
        self.strike(moment)
        for thaw in self.thaws.values():
            thaw.join()
        self.replace_nodes()

    def measure(self):
        """A checkpoint on its way holds three descriptors. A short run is judged by its last sample
        alone, so that is the least of several readings."""
        long_lived = {role: group[0] for role, group in self.nodes.items()}
        if self.is_in_second_half():
            long_lived["coordinator"] = self.cluster.coordinator
        readings = defaultdict(list)
        for _ in range(1 if self.faults < self.fault_count else 15):
            time.sleep(0.02)
            for role, process in long_lived.items():
                for resource, amount in resources(process.pid).items():
                    readings[role, resource].append(amount)
        for key, amounts in readings.items():
            self.samples[key].append(min(amounts))

    def check_that_no_other_process_died(self):
        living = [self.cluster.coordinator, *self.nodes["worker"], *self.nodes["server"]]
        assert {each.pid: each.returncode for each in living if each.poll() is not None} == {}

    def run_job(self, job, settings):
        """Disturbs it until it ends, or there have been enough faults."""
        name = settings["name"]
        waiting = job.submit(self.cluster, "--wait", settings=settings)
        reader = ThreadPoolExecutor(1)
        printed = reader.submit(waiting.stdout.read)
        reader.shutdown(wait=False)

        def has_reached(step):
            self.check_that_no_other_process_died()
            return printed.done() or self.cluster.last_step(name) >= step

        self.cluster.await_log(f"job={name} submitted")
        first = self.random.randrange(10)
        wait_until(lambda: has_reached(first))
        while self.faults < self.fault_count:
            self.disturb(self.cluster.state / "jobs" / name)
            goal = self.cluster.last_step(name) + 5
            wait_until(lambda goal=goal: has_reached(goal))
            self.measure()
            if printed.done():
                break
        return last_json(printed.result(timeout=600))

    def run_jobs(self, job, settings):
        """As many as it takes to place all faults."""
        expected = job.train(settings).result
        while self.faults < self.fault_count:
            name = f"after-{self.faults}"
            result = self.run_job(job, settings | {"name": name})
            print(f"{name} ended after fault {self.faults}")
            assert (result.get("error"), result.get("digest")) == (None, expected["digest"])
            assert result["val_loss"] == expected["val_loss"]
            assert history(self.cluster.state / "jobs" / name) == history(job.output)
        self.check_that_no_other_process_died()
        assert {each: each.wait(timeout=30) for each in self.exit_codes} == self.exit_codes


def test_a_job_that_suffers_random_faults_ends_with_the_same_bits_and_nothing_grows(job):
    with Cluster(*LEASE) as cluster:
        chaos = Chaos(cluster, FAULTS, has_veterans=True)
        chaos.run_jobs(job, SETTINGS | {"train.steps": FAULTS * STEPS_PER_FAULT})

    for (role, resource), amounts in chaos.samples.items():
        third = max(len(amounts) // 3, 1)
        early, late = max(amounts[:third]), min(amounts[-third:])
        print(f"{role} {resource}: at most {early} at first, and {late} in the end")
        assert late <= early + (MEMORY_NOISE_KIB if resource == "memory" else 2), (role, amounts)


def test_so_does_a_job_with_local_steps(job):
    settings = {"train.steps": FAULTS * STEPS_PER_FAULT // 2, "train.local_steps": 3}
    with Cluster(*LEASE) as cluster:
        Chaos(cluster, FAULTS // 2, has_veterans=False).run_jobs(job, SETTINGS | settings)


def test_so_do_brief_jobs_that_are_hit_as_they_begin_and_end_and_lose_every_replica(job):
    with Cluster(*LEASE) as cluster:
        chaos = Chaos(cluster, FAULTS // 2, has_veterans=False)
        chaos.run_jobs(job, SETTINGS | {"train.steps": 8, "checkpoint.every": 3})
