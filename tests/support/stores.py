"""A cluster whose coordinators share a store, and a job on it."""

import contextlib
import itertools
import json
import os
import re
import socket
import sys

from cluster import Cluster
from jobs import wait_until
from runs import Run

_prefixes = itertools.count()


def _reserve_port():
    """The socket never listens, so connections are refused until a coordinator does."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation


class StoreCluster(Cluster):
    """Has two places for coordinators, whose addresses every node and client is given.

    `route` is the server or a proxy in front of it. Only coordinators get its variables. `tls` is
    a directory that `gradwire certs` has made.
    """

    def __init__(self, server, *options, route=None, prefix=None, starts=True, tls=None):
        self.server, self.route, self.options = server, route or server, options
        self.prefix = prefix or f"runs/{next(_prefixes)} a+b"  # which a URL must escape
        self.url = server.url(self.prefix)
        self._reservations = [_reserve_port(), _reserve_port()]
        self.places = [f"127.0.0.1:{each.getsockname()[1]}" for each in self._reservations]
        self.states, self._starts, self.coordinator = [], starts, None
        self._pki = tls
        super().__init__(listen=",".join(self.places))

    def spawn(self, *arguments, **options):
        role = "node" if arguments[0] in ("coordinator", "server", "worker") else "operator"
        certificates = ("--tls", self._pki / role) if self._pki else ()
        return super().spawn(*arguments, *certificates, **options)

    def start_coordinator(self):
        if self._starts:
            self.activate(self.spawn_coordinator(0))

    def spawn_coordinator(self, place, *options, state=None, route=None, variables=None):
        """On an empty state directory, unless it is given one."""
        self.states.append(state or self.state.with_name(f"state-{len(self.states)}"))
        where = "--listen", self.places[place], "--state", self.states[-1], "--store", self.url
        environment = (route or self.route).environment | (variables or {})
        return self.spawn("coordinator", *where, *self.options, *options, env=environment)

    @staticmethod
    def await_event(process, wanted):
        """A coordinator that finds the lease of a dead one is a standby at first."""
        while (event := json.loads(_read_line(process))).get("event") != wanted:
            assert "error" not in event, event
        return event

    def activate(self, process):
        self.await_event(process, "ready")
        self.coordinator = process
        return process

    def add_standby(self, place, *options, **details):
        standby = self.spawn_coordinator(place, *options, **details)
        standby.metrics = self.await_event(standby, "standby").get("metrics")
        return standby

    def last_step(self, job):
        """The furthest in any coordinator's local copy of the metrics."""
        steps = [0]
        for state in self.states:
            path = state / "scratch/jobs" / job / "metrics.jsonl"
            with contextlib.suppress(FileNotFoundError), path.open("rb") as metrics:
                metrics.seek(max(metrics.seek(0, os.SEEK_END) - 2048, 0))
                steps += map(int, re.findall(rb'{"step": (\d+),', metrics.read()))
        return max(steps)

    def key(self, path):
        return f"{self.prefix}/{path}"

    def keys(self, path):
        """Relative to `path`, which is empty or ends with a slash."""
        return [key.removeprefix(self.key(path)) for key in self.server.keys(self.key(path))]

    def put(self, path, content):
        self.server.client.put_object(Bucket=self.server.bucket, Key=self.key(path), Body=content)

    def read(self, path):
        return self.server.read(self.key(path))

    def uploads(self):
        """MinIO lists the uploads of one key or of all, but not those below a prefix."""
        found = self.server.client.list_multipart_uploads(Bucket=self.server.bucket)
        keys, prefix = (each["Key"] for each in found.get("Uploads", [])), self.key("")
        return sorted(key.removeprefix(prefix) for key in keys if key.startswith(prefix))

    def download(self, path, target):
        """As any S3 tool would."""
        for name in self.keys(f"{path}/"):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(self.server.client.exceptions.NoSuchKey):  # it was pruned
                (target / name).write_bytes(self.read(f"{path}/{name}"))
        return target

    def checkpoints(self, job="tiny"):
        names = (
            re.fullmatch(r"step-(\d+)/checkpoint.json", key) for key in self.keys(f"jobs/{job}/")
        )
        return sorted(int(found[1]) for found in names if found)

    def __exit__(self, *exception):
        print(self.log.read_text()[-20000:], file=sys.stderr)  # shown if the test has failed
        super().__exit__(None, None, None)
        for each in self._reservations:
            each.close()


def _read_line(process):
    """Without a buffer, since two events may come at once."""
    descriptor, line = process.stdout.fileno(), b""
    os.set_blocking(descriptor, False)

    def has_line():
        nonlocal line
        with contextlib.suppress(BlockingIOError):
            while not line.endswith(b"\n"):
                byte = os.read(descriptor, 1)
                assert byte, "the coordinator has ended"
                line += byte
        return line.endswith(b"\n")

    wait_until(has_line, 60)
    os.set_blocking(descriptor, True)
    return line


class StoredRun(Run):
    """Each worker has a host of its own, and so saves a stripe."""

    def add_worker(self, *options, **more):
        host = f"host-{len(self.workers)}"
        variables = {"GRADWIRE_HOST": host, "XDG_CACHE_HOME": str(self.cluster.caches / host)}
        return super().add_worker(*options, env=variables | {"no_proxy": "*"} | more)

    def save(self):
        step = super().save()
        self.output = self.cluster.download("jobs/tiny", self.job.directory / f"stored-{step}")
        return step
