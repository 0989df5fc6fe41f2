"""Stands before a node. It holds back, delays or damages what that sends, or cuts one peer off."""

import contextlib
import socket
import threading
import time
from collections.abc import Sequence

from faults import local_ports

# For the environment of a server whose gradients must pass through its proxy.
OVER_TCP = {"GRADWIRE_SHARED_MEMORY": "0"}


class Proxy:
    """The node listens on the same port of another loopback address: give it `options`."""

    def __init__(
        self,
        allowance: float = float("inf"),
        damage_at: Sequence[int] = (),
        bytes_per_second: float | None = None,
    ) -> None:
        self.passed = 0
        self._allowance = allowance
        self._damage_at = list(damage_at)
        self._bytes_per_second = bytes_per_second
        self._cut_off: int | None = None
        self._changed = threading.Condition()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self._port = self._listener.getsockname()[1]
        self.address = f"127.0.0.1:{self._port}"
        self.options = ["--listen", f"127.0.0.2:{self._port}", "--advertise", self.address]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                near, (_, port) = self._listener.accept()
                far = socket.socket()
                self._sockets += [near, far]
                for end in (near, far):  # or each piece's tail waits 40 ms for an acknowledgement
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                far.connect_ex(("127.0.0.2", self._port))
                for ends in ((near, far, port, False), (far, near, port, True)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source: socket.socket, sink: socket.socket, port: int, meddles: bool) -> None:
        spared = None
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if (pid := self._cut_off) not in (None, spared):
                    spared = self._hold_if_cut_off(pid, port)
                sink.sendall(self._meddle(data) if meddles else data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _hold_if_cut_off(self, pid: int | None, port: int) -> int | None:
        """Returns `pid` if the connection from `port` is not that process's."""
        if pid is None or port not in local_ports(pid):
            return pid
        with self._changed:
            self._changed.wait_for(lambda: self._cut_off != pid)
        return None

    def _meddle(self, data: bytes) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self.passed < self._allowance)
            self.passed += len(data)
            if self._bytes_per_second:
                time.sleep(len(data) / self._bytes_per_second)
            # The middle of a long read is a piece's own bytes, not a frame's header.
            if self._damage_at and self.passed > self._damage_at[0] and len(data) > 30000:
                self._damage_at.pop(0)
                at = len(data) // 2 + 101
                data = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
            self._changed.notify_all()
        return data

    def await_passed(self, count: int) -> None:
        with self._changed:
            assert self._changed.wait_for(lambda: self.passed >= count, timeout=60)

    def allow(self, allowance: float = float("inf")) -> None:
        with self._changed:
            self._allowance = allowance
            self._changed.notify_all()

    def cut_off(self, pid: int | None) -> None:
        """Passes nothing to or from that process, and closes nothing. None mends the link."""
        with self._changed:
            self._cut_off = pid
            self._changed.notify_all()

    def close(self) -> None:
        self.cut_off(None)
        self.allow()
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
