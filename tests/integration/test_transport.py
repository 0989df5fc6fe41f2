"""Which way gradients go between real processes, and on how many threads."""

import subprocess
from pathlib import Path

import pytest
from cluster import PROGRAM, Cluster, last_json
from jobs import wait_until

OPTIONS = ["--size", "8MiB", "--threads", 4]


def regions(process):
    return Path(f"/proc/{process.pid}/maps").read_text().count("memfd:gradwire-payloads")


def helpers(process):
    names = [each.read_text() for each in Path(f"/proc/{process.pid}/task").glob("*/comm")]
    return names.count("gw-transfer\n")


@pytest.mark.parametrize("shared_memory", ["0", "1"])
def test_several_network_threads_give_the_right_mean_under_tls(tmp_path, shared_memory):
    subprocess.run([PROGRAM, "certs", tmp_path / "pki"], check=True, stdout=subprocess.DEVNULL)
    with Cluster(tls=tmp_path / "pki" / "node") as cluster:
        env = {"GRADWIRE_SHARED_MEMORY": shared_memory}
        servers = [cluster.add("server", "--threads", 4, env=env) for _ in range(2)]
        for rank in cluster.ranks("job", 3, [*OPTIONS, "--steps", 5]):
            assert last_json(rank.communicate(timeout=120)[0])["wrong"] == 0
        assert list(map(helpers, servers)) == [3, 3]


def test_only_one_host_shares_memory_and_a_killed_worker_leaves_none(network):
    net = network(3, 10_000)
    near, far = net.add_server(1), net.add_server(2)
    options = ["--job", "job", "--rank", 0, "--world", 1, "--steps", 10**6, "--insecure"]
    rank = net.cluster.spawn("bench", "reduce", *options, *OPTIONS, host=net.lab.on(1))
    wait_until(lambda: regions(near) and regions(rank))
    wait_until(lambda: net.ask("status", "job")["step"] > 1)
    assert regions(far) == 0
    rank.kill()
    wait_until(lambda: regions(near) == 0)
    assert near.poll() is None
