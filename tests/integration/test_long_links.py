"""Jobs on links with delay and loss. The tests assert what a job decides, and never its speed."""

import signal
import socket

import pytest
from cluster import Cluster
from jobs import command, result_of, wait_until
from netlab import run
from proxy import OVER_TCP

# A step's two gradients are about twice what a link of 10 Mbit/s holds in a round trip of 200 ms.
SETTINGS = {
    "model.context": 4,
    "train.steps": 6,
    "train.batch": 2,
    "train.slots": 2,
    "train.eval_every": 0,
    "exchange.codec": "none",
}


def has_bbr():
    with socket.socket() as probe:
        try:
            probe.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"bbr")
        except OSError:
            return False
    return True


def test_only_a_node_that_is_gone_is_lost_on_a_long_and_lossy_link(network, job):
    net = network(4, 10, delay_ms=100, loss=0.01)
    net.add_server(1)
    frozen = net.add_worker(2)
    net.add_worker(3)
    submitted = job.submit(net.cluster, "--wait", "--insecure", settings=SETTINGS)
    wait_until(lambda: net.cluster.last_step("tiny") >= 4, 120)
    assert "lost" not in net.cluster.log.read_text()
    frozen.send_signal(signal.SIGSTOP)
    code, result = result_of(submitted)
    assert code == 0, result
    assert result["digest"] == job.train(SETTINGS).result["digest"]
    events = net.ask("status", "tiny")["events"]
    (event,) = [each for each in events if each["kind"] not in ("worker_joined", "slots_dealt")]
    assert event["kind"] == "worker_lost"
    assert "worker2" in event["cause"]


def test_a_link_on_which_a_chunk_takes_longer_than_the_lease_is_not_broken(proxy):
    with Cluster("--lease", "1500ms") as cluster:
        cluster.add("server", *proxy(bytes_per_second=120e3).options, env=OVER_TCP)
        cluster.ranks("slow", 1, ["--size", "1MiB"])  # in chunks of 256 KiB
        wait_until(lambda: command(cluster, "status", "slow", "--json").result.get("step"), 60)
        assert command(cluster, "status", "slow", "--json").result["events"] == []


def algorithms(net, host):
    words = run(" ".join([*net.lab.on(host), "ss --tcp --info state established"])).split()
    return {"bbr", "reno", "cubic"} & set(words)


def test_both_ends_of_a_quiet_connection_turn_to_bbr_unless_that_is_turned_off(network):
    if not has_bbr():
        pytest.skip("this kernel has no BBR")
    net = network(3, 100, delay_ms=20)
    for host in range(3):
        net.lab.set_congestion_control(host, "reno")
    net.cluster.add("server", "--insecure", env={"GRADWIRE_BBR": "0"}, host=net.lab.on(1))
    net.add_server(2)
    wait_until(lambda: algorithms(net, 0) == algorithms(net, 2) == {"bbr"})
    assert algorithms(net, 1) == {"reno"}
