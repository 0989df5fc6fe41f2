"""No committed step is lost while a replica lives, and every loss is reported."""

import shutil
import signal
import time
from contextlib import closing

import pytest
from cluster import Cluster
from elastic_cases import work
from jobs import add_worker, command, history, result_of, wait_until, weights_digest
from programs import Programs, needs_plain_build

LEASE = ("--lease", "1s")
ENDLESS = {
    "train.steps": 10**8,
    "train.slots": 2,
    "train.log_every": 10**8,
    "train.eval_every": 7,
    "optimizer.schedule": "constant",
    "checkpoint.every": 0,
}


@pytest.fixture
def cluster():
    with Cluster(*LEASE) as started:
        started.server = started.add("server", "--threads", 1)
        yield started


def status(cluster):
    return command(cluster, "status", "tiny", "--json").result


def steps_lost(job_status):
    return sum(event["steps_lost"] for event in job_status["events"])


def await_step(cluster, step):
    wait_until(lambda: cluster.last_step("tiny") >= step, 120)


def kill(*processes):
    for process in processes:
        process.kill()
        process.wait()


def start_on(cluster, state):
    kill(cluster.coordinator)
    cluster.state = state
    cluster.start_coordinator(*LEASE)


def check_bits(job, cluster, has_all_metrics=True):
    step = command(cluster, "checkpoint", "tiny", "--json").result["checkpoint_step"]
    output = cluster.state / "jobs/tiny"
    digest, lines = weights_digest(output / f"step-{step}"), history(output)
    cluster.stop()
    assert digest == job.train(ENDLESS | {"train.steps": step}).result["digest"]
    if has_all_metrics:
        assert lines[: step - 1] == history(job.output)[:-1]  # its last step validates


def test_a_spare_that_is_back_first_from_an_outage_waits_for_the_replicas(job, network):
    hosts = network(5, 1000, "--lease", "3s")
    hosts.add_server(1)
    hosts.add_worker(2)
    hosts.add_worker(3)
    assert result_of(job.submit(hosts.cluster, "--insecure", settings=ENDLESS))[0] == 0
    await_step(hosts.cluster, 20)
    hosts.add_worker(4)
    for host in range(1, 5):
        hosts.lab.cut(host)
    hosts.cluster.await_log("it was silent for", 4)
    time.sleep(3.5)  # the outage lasts for more than a lease after the loss
    reached = hosts.ask("status", "tiny")["step"]
    for host in (1, 4):
        hosts.lab.mend(host)
    wait_until(lambda: hosts.ask("status", "tiny")["workers"] == 1)
    for host in (2, 3):
        hosts.lab.mend(host)
    await_step(hosts.cluster, reached + 10)
    assert steps_lost(hosts.ask("status", "tiny")) == 0


def test_a_holder_that_returns_after_a_rollback_brings_back_its_steps_and_their_metrics(
    job, cluster
):
    holder = add_worker(cluster)
    assert result_of(job.submit(cluster, settings=ENDLESS))[0] == 0
    await_step(cluster, 50)
    holder.send_signal(signal.SIGSTOP)
    kill(cluster.server)  # so that the job stays where it has gone back to
    cluster.await_log("it was silent for")
    reached = status(cluster)["step"]
    add_worker(cluster)
    wait_until(lambda: steps_lost(status(cluster)) == reached, 120)
    assert status(cluster)["step"] == 0

    holder.send_signal(signal.SIGCONT)
    cluster.await_log("came back with step")
    cluster.add("server", "--threads", 1)
    await_step(cluster, reached + 10)
    assert steps_lost(status(cluster)) == 0
    check_bits(job, cluster)


def test_workers_keep_their_replicas_through_an_empty_directory_and_an_old_copy(
    job, cluster, tmp_path
):
    own = cluster.state
    assert result_of(job.submit(cluster, settings=ENDLESS))[0] == 0
    shutil.copytree(own, tmp_path / "copy")  # in which the job is still queued
    add_worker(cluster)
    add_worker(cluster)
    await_step(cluster, 50)

    start_on(cluster, tmp_path / "empty")
    cluster.await_log("does not have that job", 3)  # the coordinator says so, and each worker
    assert "workers have come back for job tiny with step" in status(cluster)["error"]
    start_on(cluster, own)
    await_step(cluster, cluster.last_step("tiny") + 10)
    assert steps_lost(status(cluster)) == 0

    kill(cluster.coordinator)
    reached = cluster.last_step("tiny")
    shutil.rmtree(own)
    (tmp_path / "copy").rename(own)
    cluster.start_coordinator(*LEASE)
    await_step(cluster, reached + 10)
    assert history(own / "jobs/tiny")[0]["step"] >= reached
    check_bits(job, cluster, has_all_metrics=False)


@needs_plain_build
def test_so_does_an_elastic_program(cluster, tmp_path):
    own, gate = cluster.state, tmp_path / "gate"
    gate.touch()
    with closing(Programs(cluster, "elastic_cases")) as programs:
        program = programs.start(work, "tiny", 200, gate=gate, settings={"checkpoint.every": 0})
        await_step(cluster, 5)
        start_on(cluster, tmp_path / "empty")
        cluster.await_log("does not have that job")
        start_on(cluster, own)
        gate.unlink()
        assert program.result()["applied"] == list(range(1, 201))


def test_a_rollback_after_the_loss_of_every_process_shows_in_the_status(job, cluster):
    worker = add_worker(cluster)
    assert result_of(job.submit(cluster, settings=ENDLESS))[0] == 0
    await_step(cluster, 50)
    kill(cluster.coordinator, worker, cluster.server)
    reached = cluster.last_step("tiny")
    cluster.start_coordinator(*LEASE)
    assert status(cluster)["step"] == reached
    add_worker(cluster)
    wait_until(lambda: steps_lost(status(cluster)) == reached, 120)
    assert status(cluster)["step"] == 0
    cluster.add("server", "--threads", 1)
    await_step(cluster, 10)
    check_bits(job, cluster)
