"""Roles with --metrics, and the standard tools that look at them."""

import http.client
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import dataclass

import pytest
from cluster import Cluster, Process, read_json

ANY_PORT = ("--metrics", "127.0.0.1:0")
ON_THE_CPU = ("--device", "cpu", "--threads", 1)


def find_tool(name):
    """A program that scripts/setup has put beside this Python, or that is on the PATH."""
    return shutil.which(name, path=f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")


def tool_path(name):
    if not (path := find_tool(name)):
        pytest.skip(f"{name} is not installed; scripts/setup --dev tries to")
    return path


def tool(name):
    path = tool_path(name)
    env = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    options = {"capture_output": True, "text": True, "timeout": 60, "env": env}
    return lambda *words, feed="": subprocess.run(
        [path, *words], input=feed, check=False, **options
    )


@dataclass
class Node:
    process: Process
    name: str
    address: str
    metrics: str

    @classmethod
    def once_ready(cls, process):
        ready = read_json(process)
        return cls(process, ready["name"], ready["address"], ready["metrics"])

    def get(self, path, method="GET"):
        with closing(http.client.HTTPConnection(self.metrics, timeout=30)) as connection:
            connection.request(method, path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def page(self):
        status, text = self.get("/metrics")
        assert status == 200
        return text

    def samples(self):
        """By each one's name with its labels, as written but without the quotes."""
        lines = re.findall(r"^([^#].*) (\S+)$", self.page(), re.MULTILINE)
        return {series.replace('"', ""): float(value) for series, value in lines}


class WatchedCluster(Cluster):
    def start_coordinator(self, *options, host=None):
        place = ("--listen", self.address, "--state", self.state)
        self.coordinator = self.spawn("coordinator", *place, *ANY_PORT, *options)
        self.head = Node.once_ready(self.coordinator)
        self.address = self.head.address

    def watch(self, role, *options):
        device = ON_THE_CPU if role == "worker" else ()
        return Node.once_ready(self.spawn(role, *ANY_PORT, *device, *options))
