"""Every kind of fault, on an elastic PyTorch job whose nodes have hosts of their own.

The job must end with the undisturbed digest, and may lose steps only when every replica was killed.
GRADWIRE_CHAOS_FAULTS says how many faults there are, and GRADWIRE_CHAOS_SEED which.
"""

import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing

from disks import FaultyDisk, SmallDisk
from elastic_cases import work_on
from jobs import wait_until
from netlab import run
from programs import Programs, needs_plain_build

FAULTS = int(os.environ.get("GRADWIRE_CHAOS_FAULTS", "20"))
SEED = int(os.environ.get("GRADWIRE_CHAOS_SEED", "1"))
OPTIONS = ("--lease", "1s")
MEGABITS = 1000
SERVERS, WORKERS = (1, 2), (3, 4, 5)
NAME = "chaos"
STEPS, PAUSE_SECONDS = 300 + 6 * FAULTS, 0.1
HOLD_LOCK = """
import sqlite3, sys
database = sqlite3.connect(sys.argv[1], timeout=5)
database.execute("BEGIN IMMEDIATE")
print(flush=True)
sys.stdin.read()
"""


class Chaos:
    """Each method whose name begins with `fault_` causes one, and ends it again."""

    def __init__(self, net, programs, disk, directory):
        self.net, self.cluster, self.lab = net, net.cluster, net.lab
        self.programs, self.disk, self.directory = programs, disk, directory
        self.faulty = FaultyDisk(self.cluster.state, directory)
        self.random = random.Random(SEED)
        self.gate = directory / "gate"
        self.servers, self.workers = {}, {}
        self.counts = Counter()
        self.fault_kill_coordinator()

    def start_worker(self, host, name=NAME):
        """One in three is behind NAT, so that nobody answers at the address which it gives."""
        cache = self.directory / f"cache{host}"
        variables = {"GRADWIRE_INSECURE": "1", "XDG_CACHE_HOME": str(cache)}
        is_hidden = self.random.randrange(3) == 0
        self.counts["workers behind NAT"] += is_hidden
        return self.programs.start(
            work_on,
            *(self.lab.namespace_file(host), variables, self.cluster.log),
            *(name, STEPS),
            codec="int8",
            settings={"checkpoint.every": 25, "workers.attempts": 1000},
            gate=self.gate,
            pause=PAUSE_SECONDS,
            advertise=f"{self.lab.address(200)}:7" if is_hidden else None,
        )

    def replace_nodes(self):
        for host in set(SERVERS) - set(self.servers):
            self.servers[host] = self.net.add_server(host)
        for host in set(WORKERS) - set(self.workers):
            self.workers[host] = self.start_worker(host)

    def status(self):
        return self.net.ask("status", NAME)

    def await_status(self, condition):
        def look():
            ended = [each for each in self.workers.values() if not each.process.is_alive()]
            ended += [each for each in self.servers.values() if each.poll() is not None]
            assert not ended, "a node has ended by itself"
            status = self.status()
            return "step" in status and condition(status) and status

        return wait_until(look, 120)

    def settle(self):
        """Until the job moves, with a replica to spare. Other workers may still be joining."""
        self.replace_nodes()
        step = self.await_status(lambda status: status["workers"] > 1)["step"]
        return self.await_status(lambda status: status["workers"] > 1 and status["step"] > step)

    def last(self):
        """For less than a lease, for about a lease, or for longer."""
        time.sleep(self.random.choice([0.05, 0.3, 0.95, 1.4]))

    def end_worker(self, host, number=signal.SIGKILL):
        worker = self.workers.pop(host)
        worker.send_signal(number)
        assert worker.exit_code() is not None

    def end_server(self, number):
        server = self.servers.pop(self.random.choice(SERVERS))
        server.send_signal(number)
        server.communicate(timeout=60)

    def freeze(self, process):
        process.send_signal(signal.SIGSTOP)
        self.last()
        process.send_signal(signal.SIGCONT)

    def start_coordinator(self, *host):
        self.cluster.coordinator.kill()
        self.cluster.coordinator.communicate()
        self.cluster.start_coordinator("--insecure", *OPTIONS, host=[*self.lab.on(0), *host])

    def fault_kill_worker(self):
        self.end_worker(self.random.choice(WORKERS))

    def fault_drain_worker(self):
        self.end_worker(self.random.choice(WORKERS), signal.SIGTERM)

    def fault_freeze_worker(self):
        self.freeze(self.workers[self.random.choice(WORKERS)])

    def fault_kill_server(self):
        self.end_server(signal.SIGKILL)

    def fault_drain_server(self):
        self.end_server(signal.SIGTERM)

    def fault_freeze_server(self):
        self.freeze(self.servers[self.random.choice(SERVERS)])

    def fault_kill_coordinator(self):
        self.start_coordinator(*self.disk.host, *self.faulty.host)

    def fault_freeze_coordinator(self):
        self.freeze(self.cluster.coordinator)

    def fault_kill_every_worker(self):
        for host in WORKERS:
            self.end_worker(host)

    def fault_short_notice(self):
        """All workers are killed before their checkpoint is durable."""

        def count_kept():
            return self.cluster.log.read_text().count("it is kept in")

        kept = count_kept()
        with self.faulty.fault("unsynced"):
            for worker in self.workers.values():
                worker.send_signal(signal.SIGTERM)
            leaving = [worker.process for worker in self.workers.values()]
            wait_until(lambda: count_kept() > kept or not any(p.is_alive() for p in leaving), 60)
            for process in leaving:
                process.kill()
                process.join()
        self.workers.clear()

    def fault_cut_host(self):
        host = self.random.choice([0, *SERVERS, *WORKERS])
        self.lab.cut(host)
        self.last()
        self.lab.mend(host)

    def fault_outage(self):
        hosts = self.random.sample([0, *SERVERS, *WORKERS], 6)
        for host in hosts:
            self.lab.cut(host)
        time.sleep(1.2)
        for host in hosts:
            time.sleep(self.random.uniform(0, 0.2))
            self.lab.mend(host)

    def fault_slow_link(self):
        host = self.random.choice([0, *SERVERS, *WORKERS])
        self.lab.set_rate(host, 0.1)
        time.sleep(2.5)
        self.lab.set_rate(host, MEGABITS)

    def fault_change_address(self):
        host = self.random.choice([*SERVERS, *WORKERS])
        ip = " ".join([*self.lab.on(host), "ip address"])
        old = run(f"{ip} show dev eth0 primary").split("inet ")[1].split()[0]
        own, other = f"{self.lab.address(host)}/16", f"{self.lab.address(100 + host)}/16"
        run(f"{ip} delete {old} dev eth0")
        run(f"{ip} add {other if old == own else own} dev eth0")
        time.sleep(1.2)

    def harm_disk(self, name):
        """A lost server makes the job store a plan meanwhile."""
        with self.faulty.fault(name):
            self.fault_kill_server()
            self.last()

    def fault_stalled_disk(self):
        self.harm_disk("stalled")

    def fault_slow_sync(self):
        self.harm_disk("unsynced")

    def fault_failing_disk(self):
        self.harm_disk("broken")

    def fault_full_disk(self):
        self.disk.fill()
        self.random.choice([self.fault_kill_worker, self.fault_kill_coordinator])()
        self.last()
        self.disk.make_room()

    def fault_locked_database(self):
        path = self.cluster.state / "coordinator.db"
        command = [*self.disk.host, sys.executable, "-c", HOLD_LOCK, path]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            holder.stdout.readline()
            self.fault_kill_server()
            self.last()

    def fault_empty_directory(self):
        """Outside its mount namespace, the coordinator finds its directory without the job."""
        self.start_coordinator()
        self.last()
        self.fault_kill_coordinator()

    def disturb(self):
        kinds = [name for name in dir(self) if name.startswith("fault_")]
        order = []
        before = self.settle()
        for number in range(FAULTS):
            order = order or self.random.sample(kinds, len(kinds))
            kind = order.pop()
            with self.cluster.log.open("a") as log:
                print(f"CHAOS {number}: {kind}", file=log)
            getattr(self, kind)()
            after = self.settle()
            seen = max((event["number"] for event in before["events"]), default=0)
            lost = sum(each["steps_lost"] for each in after["events"] if each["number"] > seen)
            assert lost == 0 or kind == "fault_kill_every_worker", (number, kind, after["events"])
            self.counts.update({kind: 1, "steps lost": lost})
            before = after


@needs_plain_build
def test_a_job_that_suffers_every_kind_of_fault_ends_with_the_undisturbed_digest(network, tmp_path):
    net = network(6, MEGABITS, *OPTIONS)
    with (
        closing(Programs(net.cluster, "elastic_cases")) as programs,
        closing(SmallDisk(net.cluster.state, 64)) as disk,
    ):
        chaos = Chaos(net, programs, disk, tmp_path)
        chaos.gate.touch()
        chaos.disturb()
        print(dict(chaos.counts), "by step", chaos.status()["step"])
        chaos.gate.unlink()
        seconds = 120 + FAULTS
        digests = {worker.result(seconds) for worker in chaos.workers.values()}
        assert digests == {chaos.start_worker(WORKERS[0], "calm").result(seconds)}
        assert digests == {chaos.status()["digest"]}
