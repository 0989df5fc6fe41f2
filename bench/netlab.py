"""Hosts on one machine, each a network namespace behind its own full-duplex link of a set rate.

Nothing in a lab has a route out of it. It needs root and iproute2.
"""

import os
import shutil
import subprocess
from contextlib import ExitStack

from cluster import BUILD

FRAME_BYTES = 1514
QUEUE_BYTES = 256 * 1024


def why_unavailable() -> str | None:
    if not (shutil.which("ip") and shutil.which("tc")):
        return "iproute2 is not installed"
    try:
        Lab(1, 1000).close()
    except subprocess.CalledProcessError as refusal:
        return f"shaped network namespaces cannot be made here: {refusal.stderr.strip()}"
    return None


def run(command: str) -> str:
    return subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout


class Lab:
    """Hosts are numbered from 0. Closing it removes them.

    `delay_ms` and `loss`, which is a share of the packets, are for each direction.
    """

    interface = "eth0"

    def __init__(self, hosts: int, megabits: float, delay_ms: float = 0, loss: float = 0) -> None:
        self._delay_ms, self._loss = delay_ms, loss
        self._name = f"gradwire-{os.getpid()}"
        self._switch = f"{self._name}-switch"
        with ExitStack() as made:
            for namespace in [self._switch, *map(self._namespace, range(hosts))]:
                run(f"ip netns add {namespace}")
                made.callback(run, f"ip netns delete {namespace}")
            for host in range(hosts):
                self._plug_in(host)
                self.set_rate(host, megabits)
            self._join_ports([f"to{host}" for host in range(hosts)], made)
            self._made = made.pop_all()

    def _namespace(self, host: int) -> str:
        return f"{self._name}-{host}"

    def _is_long(self) -> bool:
        return self._delay_ms > 0 or self._loss > 0

    def _plug_in(self, host: int) -> None:
        inside = self._namespace(host)
        own = f"eth0 address 02:00:00:00:{host // 256:02x}:{host % 256:02x}"
        run(f"ip -n {inside} link add {own} up type veth peer name to{host} netns {self._switch}")
        run(f"ip -n {inside} link set lo up")
        run(f"ip -n {inside} address add {self.address(host)}/16 dev eth0")
        run(f"ip -n {self._switch} link set to{host} up")

    def _join_ports(self, ports: list[str], made: ExitStack) -> None:
        if not self._is_long():
            run(f"ip -n {self._switch} link add switch up type bridge")
            for port in ports:
                run(f"ip -n {self._switch} link set {port} master switch")
            return
        program = [str(BUILD / "bin" / "slow_switch"), str(self._delay_ms), str(self._loss), *ports]
        command = ["ip", "netns", "exec", self._switch, *program]
        switch = made.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        made.callback(switch.kill)
        if not (switch.stdout and switch.stdout.readline()):
            raise RuntimeError("the switch that delays frames did not start")

    def set_rate(self, host: int, megabits: float) -> None:
        """A link queues 20 ms and 256 KiB. After a pause, a short one lets the latter pass at once.

        A long link lets only 4 ms pass, since a real one has no such credit for a small gradient.
        """
        bytes_a_ms = megabits * 125
        burst = max(int(4 * bytes_a_ms), 2 * FRAME_BYTES) if self._is_long() else QUEUE_BYTES
        limit = int(20 * bytes_a_ms) + QUEUE_BYTES
        bucket = f"root tbf rate {megabits:g}mbit burst {burst} limit {limit}"
        if self._loss:  # or the switch would lose up to 44 packets as one
            run(f"ip -n {self._namespace(host)} link set eth0 gso_max_segs 1")
        run(f"tc -n {self._namespace(host)} qdisc replace dev eth0 {bucket}")
        run(f"tc -n {self._switch} qdisc replace dev to{host} {bucket}")

    def cut(self, host: int) -> None:
        """The switch drops that host's frames, and neither end sees a link go down."""
        run(f"ip -n {self._switch} link set to{host} nomaster")

    def mend(self, host: int) -> None:
        run(f"ip -n {self._switch} link set to{host} master switch")

    def set_congestion_control(self, host: int, algorithm: str) -> None:
        run(f"ip -n {self._namespace(host)} route add 10.88.0.0/17 dev eth0 congctl {algorithm}")

    @staticmethod
    def address(host: int) -> str:
        return f"10.88.{host // 250}.{host % 250 + 1}"

    def on(self, host: int) -> list[str]:
        """What to put before a command, for it to run on that host."""
        return ["ip", "netns", "exec", self._namespace(host)]

    def namespace_file(self, host: int) -> str:
        """For setns, by which a running process moves to that host."""
        return f"/run/netns/{self._namespace(host)}"

    def bytes_sent(self, host: int) -> int:
        return int(run(" ".join(self.on(host)) + " cat /sys/class/net/eth0/statistics/tx_bytes"))

    def close(self) -> None:
        self._made.close()


class Loopback:
    """Stands for a lab whose hosts are all this machine."""

    interface = "lo"

    @staticmethod
    def address(host: int) -> str:
        return "127.0.0.1"

    @staticmethod
    def on(host: int) -> list[str]:
        return []

    def close(self) -> None:
        pass
