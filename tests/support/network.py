"""A cluster whose nodes have hosts of their own, on links that can be slowed and cut."""

from contextlib import ExitStack, closing

import pytest
from cluster import Cluster, last_json
from jobs import add_worker
from netlab import Lab, why_unavailable


class Network(ExitStack):
    """Host 0 is the coordinator's, and the clients'. `options` are the coordinator's."""

    def __init__(self, hosts, megabits, *options, delay_ms=0, loss=0):
        super().__init__()
        if reason := why_unavailable():
            pytest.skip(reason)
        with ExitStack() as made:
            self.lab = made.enter_context(closing(Lab(hosts, megabits, delay_ms, loss)))
            where = {"listen": f"{self.lab.address(0)}:0", "host": self.lab.on(0)}
            self.cluster = made.enter_context(Cluster("--insecure", *options, **where))
            made.callback(lambda: print(self.cluster.log.read_text()[-20000:]))  # shown on failure
            self.push(made.pop_all())

    def add_server(self, host, *options):
        options = ("--insecure", "--name", f"server{host}", "--threads", 1, *options)
        return self.cluster.add("server", *options, host=self.lab.on(host))

    def add_worker(self, host, *options):
        options = ("--insecure", "--name", f"worker{host}", *options)
        return add_worker(self.cluster, *options, host=self.lab.on(host))

    def ask(self, *arguments):
        """What a client's command prints last."""
        return last_json(self.cluster.spawn(*arguments, "--insecure").communicate(timeout=60)[0])
