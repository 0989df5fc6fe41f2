"""Where a comparison runs: the hosts, their links, and a cluster with its servers on them."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from cluster import BUILD, ROOT, Cluster, Process
from netlab import Lab, Loopback

# Ethernet's, IP's and TCP's headers, on frames of the usual size.
FRAME_OVERHEAD = 1514 / 1448


@dataclass(frozen=True)
class Hosts:
    workers: int = 4
    servers: int = 4
    megabits: float = 1000  # 0 for loopback
    delay_ms: float = 0
    shared: int = 0  # of the servers, on the workers' own hosts
    congestion_control: str = ""  # in place of this machine's
    per_host: int = 1  # workers
    loss: float = 0  # as a share of the packets

    def host_of(self, worker: int) -> int:
        return worker // self.per_host

    def count(self) -> int:
        return self.host_of(self.workers) + self.servers - self.shared

    def server_hosts(self) -> list[int]:
        return [*range(self.shared), *range(self.host_of(self.workers), self.count())]

    def wire_ms(self, size: float) -> float:
        """For that many bytes to pass one link."""
        return size * FRAME_OVERHEAD * 8 / self.megabits / 1000


class Testbed:
    """The workers have the first hosts. The coordinator shares the last server's."""

    def __init__(self, hosts: Hosts, lab: Lab | Loopback) -> None:
        self.hosts, self.lab = hosts, lab

    @contextmanager
    def cluster(self, tls: Path | None = None) -> Iterator[Cluster]:
        servers = self.hosts.server_hosts()
        listen, host = f"{self.lab.address(servers[-1])}:0", self.lab.on(servers[-1])
        with Cluster("--insecure", listen=listen, host=host, tls=tls) as cluster:
            for server in servers:  # they share the cores with the workers
                cluster.add("server", "--insecure", "--threads", 1, host=self.lab.on(server))
            yield cluster

    def add_workers(self, cluster: Cluster, *more: object) -> None:
        for host in map(self.hosts.host_of, range(self.hosts.workers)):
            options = ["--insecure", "--device", "cpu", "--threads", "1", *more]
            cluster.add("worker", *options, host=self.lab.on(host))

    @contextmanager
    def torch_ranks(
        self, *arguments: object, env: dict[str, str] | None = None
    ) -> Iterator[list[Process]]:
        """A Python script on every worker's host, which meets the others at $MEETING."""
        with tempfile.TemporaryDirectory() as directory, ExitStack() as running:
            shared = (
                os.environ
                | (env or {})
                | {
                    "MEETING": f"file://{directory}/meeting",
                    "WORLD_SIZE": str(self.hosts.workers),
                    "LOCAL_WORLD_SIZE": str(self.hosts.per_host),
                    "GLOO_SOCKET_IFNAME": self.lab.interface,
                    "GRADWIRE_INSECURE": "1",
                    "GRADWIRE_LIBRARY": str(BUILD / "lib" / "libgradwire.so"),
                    "PYTHONPATH": str(ROOT / "python"),
                }
            )
            ranks = []
            for rank in range(self.hosts.workers):
                command = [
                    *self.lab.on(self.hosts.host_of(rank)),
                    sys.executable,
                    *map(str, arguments),
                ]
                process = subprocess.Popen(
                    command,
                    env=shared | {"RANK": str(rank)},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
                ranks.append(running.enter_context(process))
                running.callback(process.kill)
            yield ranks


@contextmanager
def testbed(hosts: Hosts) -> Iterator[Testbed]:
    count = hosts.count()
    lab = Lab(count, hosts.megabits, hosts.delay_ms, hosts.loss) if hosts.megabits else Loopback()
    with closing(lab):
        if isinstance(lab, Lab) and hosts.congestion_control:
            for host in range(count):
                lab.set_congestion_control(host, hosts.congestion_control)
        yield Testbed(hosts, lab)


def ask(ranks: list[Process], request: str) -> list[str]:
    """Each rank's one line in answer to one line."""
    for rank in ranks:
        print(request, file=rank.stdin, flush=True)
    answers = [rank.stdout.readline() for rank in ranks if rank.stdout]
    if not all(answers):
        raise RuntimeError(f"a rank failed at {request!r}")
    return answers
