"""Roles that were started by hand, and jobs that are given to them."""

import contextlib
import os
import socket
import sqlite3
import subprocess

import pytest
from cluster import BUILD, Cluster, read_json
from jobs import add_worker, gradwire, result_of, wait_until


def status(cluster, name="tiny"):
    return gradwire("status", name, "--json", "--coordinator", cluster.address).result


def test_a_job_says_what_it_waits_for_and_starts_when_that_comes(job, cluster):
    code, queued = result_of(job.submit(cluster, settings={"workers.min": 2}))
    assert (code, queued["state"]) == (0, "queued")
    add_worker(cluster)
    assert status(cluster)["waiting_for"] == "idle workers (1 of 2) and a server"
    add_worker(cluster)
    cluster.add("server")
    wait_until(lambda: status(cluster)["state"] == "succeeded")
    assert (cluster.state / "jobs/tiny/final/model.safetensors").exists()
    assert "did you mean 'tiny'?" in status(cluster, "tiyn")["error"]


def test_nodes_may_start_before_their_coordinator(job, cluster):
    cluster.coordinator.terminate()
    cluster.coordinator.wait()
    nodes = [cluster.spawn("server"), cluster.spawn("worker", "--device", "cpu")]
    wait_until(lambda: cluster.log.read_text().count("waiting up to") == 2)
    cluster.start_coordinator()
    assert [read_json(node)["event"] for node in nodes] == ["ready", "ready"]
    assert result_of(job.submit(cluster, "--wait"))[0] == 0


def test_slots_default_to_the_workers_at_the_start(job, cluster):
    job.file.write_text(job.file.read_text().replace("slots: 4, ", ""))
    cluster.add("server")
    for _ in range(3):
        add_worker(cluster)
    _, result = result_of(job.submit(cluster, "--wait"))
    assert result["digest"] == job.train({"train.slots": 3}).result["digest"]


def test_jobs_are_remembered_and_generations_rise_across_a_restart(job, cluster):
    nodes = [cluster.add("server"), add_worker(cluster)]
    _, finished = result_of(job.submit(cluster, "--wait"))
    queued = {"name": "queued", "workers.min": 2}
    assert result_of(job.submit(cluster, settings=queued))[1]["state"] == "queued"
    cluster.coordinator.kill()
    cluster.coordinator.wait()

    cluster.start_coordinator()
    assert status(cluster) == finished
    assert [read_json(node)["name"] for node in nodes] == ["server-1", "worker-1"]
    add_worker(cluster)
    assert result_of(cluster.spawn("wait", "queued"))[1]["digest"] == finished["digest"]
    assert "job=queued plan=2" in cluster.log.read_text()


@pytest.mark.parametrize(
    ("version", "words"),
    [
        (1, "format 1, and this Gradwire reads only formats 2 to 3"),
        (1000, "format 1000, from a later Gradwire"),
    ],
)
def test_state_of_an_unknown_format_is_left_alone(tmp_path, version, words):
    database = sqlite3.connect(tmp_path / "coordinator.db")
    database.execute(f"PRAGMA user_version = {version}")
    database.close()
    outcome = gradwire("coordinator", "--listen", "127.0.0.1:0", "--state", tmp_path)
    assert outcome.code == 2
    assert words in outcome.stderr
    with contextlib.closing(sqlite3.connect(tmp_path / "coordinator.db")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (version,)


@pytest.mark.parametrize("codec", ["none", "bf16", "fp16", "int8"])
@pytest.mark.parametrize("size", ["4", "1028", "21000004"])
def test_bench_reduce_gets_every_value_right(cluster, codec, size):
    cluster.add("server", "--threads", 1)
    cluster.add("server", "--threads", 3)
    for rank in cluster.ranks("bench", 3, ["--size", size, "--codec", codec, "--steps", 2]):
        code, result = result_of(rank)
        assert (code, result["wrong"]) == (0, 0)
        assert result["median_ms"] > 0


def test_ranks_that_disagree_all_hear_the_same_words(cluster):
    cluster.add("server")
    common = ["bench", "reduce", "--job", "j", "--world", 2]
    ranks = [cluster.spawn(*common, "--rank", r, "--size", 4000 + 4 * r) for r in range(2)]
    first, second = map(result_of, ranks)
    assert first == second
    assert first[0] == 2
    assert "tensor part.0 has shape" in first[1]["error"]
    assert "[1001] on rank 1" in first[1]["error"]


def test_a_rank_that_never_comes_is_named(cluster):
    cluster.add("server")
    options = ["--job", "j", "--rank", 0, "--world", 2, "--size", 4, "--timeout", "1s"]
    code, result = result_of(cluster.spawn("bench", "reduce", *options))
    assert code == 1
    assert "waiting for rank 1 (1 of 2 ranks have joined)" in result["error"]


def test_ranks_that_are_left_without_a_server_say_so_after_their_timeout(cluster):
    server = cluster.add("server")
    ranks = cluster.ranks("j", 2, ["--size", "4MiB", "--steps", 10**6, "--timeout", "1s"])
    wait_until(lambda: status(cluster, "j").get("step"))
    server.kill()
    for rank in ranks:
        code, result = result_of(rank)
        assert code == 1
        assert "waiting for a server" in result["error"]


def test_a_server_without_the_memory_refuses_the_plan(cluster):
    cluster.add("server", "--memory", "8MiB")
    code, result = result_of(cluster.ranks("j", 1, ["--size", "32MiB"])[0])
    assert code == 1
    assert "8 MiB of its --memory is free" in result["error"]


def test_the_example_averages_through_the_shared_library(cluster):
    cluster.add("server")
    env = {**os.environ, "GRADWIRE_COORDINATOR": cluster.address}
    ranks = [
        subprocess.Popen([BUILD / "bin/average", rank], env=env, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    cluster.processes += ranks
    for rank in ranks:
        lines = rank.communicate(timeout=60)[0].splitlines()
        assert [float(line.split()[-1]) for line in lines] == [10.5, 20.5, 30.5]


def test_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with Cluster(listen="[::1]:0") as cluster:
        cluster.add("server")
        assert result_of(cluster.ranks("j", 1, ["--size", "1MiB"])[0])[1]["wrong"] == 0
        assert "server-1 ([::1]:" in cluster.log.read_text()
