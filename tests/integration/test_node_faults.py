"""Faults of one node's machine, or of its way to the coordinator, which must not cost the job."""

import os
import time

import pytest
from cluster import read_json
from jobs import add_worker, in_mount_namespace, result_of, wait_until
from netlab import run

LEASE = ("--lease", "1s")
ENDLESS = {"train.steps": 10**8, "train.log_every": 10**8, "optimizer.schedule": "constant"}


def test_workers_that_cannot_load_a_job_cost_only_themselves(job, cluster, tmp_path):
    (full := tmp_path / "full").mkdir()
    (tmp_path / "file").touch()
    mount = f"mount -t tmpfs -o size=16k small {full} && head -c 16k /dev/zero > {full}/filler"
    add_worker(cluster, "--name", "full", "--cache", full, host=in_mount_namespace(mount))
    add_worker(cluster, "--name", "unwritable", "--cache", tmp_path / "file" / "cache")
    cluster.add("server")
    code, result = result_of(job.submit(cluster, "--wait"))
    assert code != 0
    assert "all 2 workers have failed" in result["error"]

    add_worker(cluster)
    code, result = result_of(job.submit(cluster, "--wait"))
    assert code == 0, result
    assert result["digest"] == job.train().result["digest"]
    notices = " ".join(result["notices"])
    assert "without a worker: full" in notices
    assert "without a worker: unwritable" in notices


def test_a_job_finds_the_worker_that_has_its_data_mounted(job, cluster):
    hide = in_mount_namespace(f"mount -t tmpfs empty {job.directory}")
    add_worker(cluster, "--name", "unmounted", host=hide)
    add_worker(cluster)
    cluster.add("server")
    settings = {"data.mounted": "true", "train.slots": 1}
    code, result = result_of(job.submit(cluster, "--wait", settings=settings))
    assert code == 0, result
    assert "without a worker: unmounted" in result["notices"][0]


def test_a_server_whose_first_address_check_times_out_tries_again(cluster, proxy):
    held = proxy(allowance=0)
    server = cluster.spawn("server", *held.options)
    cluster.await_log("dialling that failed")
    held.allow()
    assert read_json(server)["event"] == "ready"


def test_fixed_ranks_outlast_a_cut_of_the_coordinator_and_of_one_rank(network):
    net = network(4, 20, *LEASE)
    net.add_server(1)
    options = ["--job", "ranks", "--world", 2, "--size", "64KiB", "--steps", 100, "--insecure"]
    ranks = [
        net.cluster.spawn("bench", "reduce", *options, "--rank", rank, host=net.lab.on(2 + rank))
        for rank in (0, 1)
    ]
    for host, losses in ((0, 2), (3, 3)):
        goal = net.ask("status", "ranks").get("step", 0) + 3
        wait_until(lambda goal=goal: net.ask("status", "ranks").get("step", 0) >= goal)
        net.lab.cut(host)
        net.cluster.await_log(": it was silent for", losses)
        time.sleep(2.5)  # a rank that has died is given up after 2 s
        net.lab.mend(host)
    for rank in ranks:
        code, result = result_of(rank)
        assert (code, result.get("wrong")) == (0, 0), result


def ip(net, host, words):
    run(" ".join([*net.lab.on(host), "ip", words]))


def renumber(net, host):
    """Gives the host another address, and returns that."""
    new = net.lab.address(100 + host)
    ip(net, host, f"address delete {net.lab.address(host)}/16 dev eth0")
    ip(net, host, f"address add {new}/16 dev eth0")
    return new


def advance(net, steps=5):
    goal = net.cluster.last_step("tiny") + steps
    wait_until(lambda: net.cluster.last_step("tiny") >= goal, 60)


@pytest.mark.parametrize("listen", [(), ("--listen", "0.0.0.0:0")], ids=["default", "wildcard"])
def test_nodes_whose_addresses_change_serve_at_the_new_ones(network, job, listen):
    net = network(4, 1000, *LEASE)
    server = net.add_server(1, *listen)
    worker = net.add_worker(2, *listen)
    assert result_of(job.submit(net.cluster, "--insecure", settings=ENDLESS))[0] == 0
    advance(net)
    for host, node in ((1, server), (2, worker)):
        new = renumber(net, host)
        wait_until(lambda node=node, new=new: new in read_json(node)["address"])
        advance(net)
    net.add_worker(3, "--cache", job.directory / "another cache")
    wait_until(lambda: net.ask("status", "tiny")["workers"] == 2, 20)
    advance(net)
    assert not [event for event in net.ask("status", "tiny")["events"] if event["steps_lost"]]
    worker.kill()  # or it waits for its last writes from the old address to time out


@pytest.mark.skipif(not os.environ.get("GRADWIRE_FULL_SIZE"), reason="it waits for 20 s")
def test_a_server_that_has_lost_the_address_that_it_was_given_exits(network):
    net = network(2, 1000, *LEASE)
    server = net.add_server(1, "--listen", f"{net.lab.address(1)}:0")
    new = renumber(net, 1)
    code, result = result_of(server)
    assert code == 3
    assert f"this machine's address is now {new}" in result["error"]


def test_nodes_return_to_a_name_with_silent_addresses_and_to_its_new_address(network, job):
    net = network(3, 1000, *LEASE)
    hosts, port = job.directory / "hosts", net.cluster.address.split(":")[1]
    silent = [net.lab.address(host) for host in range(50, 56)]

    def name(address):
        hosts.write_text("".join(f"{each} coordinator.test\n" for each in [*silent, address]))

    name(net.lab.address(0))
    for address in silent:  # frames go out, and not even an error comes back
        ip(net, 1, f"neighbour add {address} lladdr 02:00:00:00:ff:ff dev eth0")
    where = [*net.lab.on(1), *in_mount_namespace(f"mount --bind {hosts} /etc/hosts")]
    options = ["--insecure", "--coordinator", f"coordinator.test:{port}"]
    net.cluster.add("server", *options, host=where)
    add_worker(net.cluster, *options, host=where)
    assert result_of(job.submit(net.cluster, "--insecure", settings=ENDLESS))[0] == 0
    advance(net)
    net.cluster.coordinator.kill()
    net.cluster.coordinator.wait()
    net.lab.cut(0)
    name(net.lab.address(2))
    net.cluster.address = f"{net.lab.address(2)}:{port}"
    net.cluster.start_coordinator("--insecure", host=net.lab.on(2))
    advance(net, 50)
