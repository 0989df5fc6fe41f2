"""Hosts on one machine, each a network namespace behind its own full-duplex link of a set rate.

Nothing in a lab has a route out of it. It needs root and iproute2.
"""

import os
import shutil
import subprocess
from contextlib import ExitStack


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
    """Hosts are numbered from 0. Closing it removes them."""

    def __init__(self, hosts: int, megabits: float) -> None:
        self._name = f"gradwire-{os.getpid()}"
        self._switch = f"{self._name}-switch"
        with ExitStack() as made:
            for namespace in [self._switch, *map(self._namespace, range(hosts))]:
                run(f"ip netns add {namespace}")
                made.callback(run, f"ip netns delete {namespace}")
            run(f"ip -n {self._switch} link add switch up type bridge")
            for host in range(hosts):
                self._plug_in(host)
                self.set_rate(host, megabits)
            self._made = made.pop_all()

    def _namespace(self, host: int) -> str:
        return f"{self._name}-{host}"

    def _plug_in(self, host: int) -> None:
        inside = self._namespace(host)
        run(f"ip -n {inside} link add eth0 up type veth peer name to{host} netns {self._switch}")
        run(f"ip -n {inside} link set lo up")
        run(f"ip -n {inside} address add {self.address(host)}/16 dev eth0")
        run(f"ip -n {self._switch} link set to{host} up master switch")

    def set_rate(self, host: int, megabits: float) -> None:
        bucket = f"root tbf rate {megabits:g}mbit burst 256kb latency 20ms"
        run(f"tc -n {self._namespace(host)} qdisc replace dev eth0 {bucket}")
        run(f"tc -n {self._switch} qdisc replace dev to{host} {bucket}")

    @staticmethod
    def address(host: int) -> str:
        return f"10.88.{host // 250}.{host % 250 + 1}"

    def on(self, host: int) -> list[str]:
        """What to put before a command, for it to run on that host."""
        return ["ip", "netns", "exec", self._namespace(host)]

    def bytes_sent(self, host: int) -> int:
        return int(run(" ".join(self.on(host)) + " cat /sys/class/net/eth0/statistics/tx_bytes"))

    def close(self) -> None:
        self._made.close()
