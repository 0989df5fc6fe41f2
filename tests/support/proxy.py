"""Stands before a node that serves artifacts, and holds back, delays or damages what it sends."""

import contextlib
import socket
import threading
import time


class Proxy:
    """The node listens on the same port of another loopback address: give it `options`."""

    def __init__(self, allowance=float("inf"), damage_at=(), bytes_per_second=None):
        self.passed = 0
        self._allowance = allowance
        self._damage_at = list(damage_at)
        self._bytes_per_second = bytes_per_second
        self._changed = threading.Condition()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self._port = self._listener.getsockname()[1]
        self.address = f"127.0.0.1:{self._port}"
        self.options = ["--listen", f"127.0.0.2:{self._port}", "--advertise", self.address]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.socket()
                self._sockets += [near, far]
                for end in (near, far):  # or each piece's tail waits 40 ms for an acknowledgement
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                far.connect_ex(("127.0.0.2", self._port))
                for ends in ((near, far, lambda data: data), (far, near, self._meddle)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    @staticmethod
    def _pump(source, sink, meddle):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(meddle(data))
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _meddle(self, data):
        with self._changed:
            self._changed.wait_for(lambda: self.passed < self._allowance)
            self.passed += len(data)
            if self._bytes_per_second:
                time.sleep(len(data) / self._bytes_per_second)
            # The middle of a long read is a piece's own bytes, not a frame's header.
            if self._damage_at and self.passed > self._damage_at[0] and len(data) > 30000:
                self._damage_at.pop(0)
                data = bytearray(data)
                data[len(data) // 2 + 101] ^= 1
            self._changed.notify_all()
        return data

    def await_passed(self, count):
        with self._changed:
            assert self._changed.wait_for(lambda: self.passed >= count, timeout=60)

    def allow(self, allowance=float("inf")):
        with self._changed:
            self._allowance = allowance
            self._changed.notify_all()

    def close(self):
        self.allow()
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
