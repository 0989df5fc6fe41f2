"""The commands that wait for a job or a node, while the coordinator comes and goes."""

import shutil
import signal
from contextlib import closing

import pytest
from cluster import Cluster, read_json
from jobs import add_worker, gradwire, in_mount_namespace, result_of, wait_until
from proxy import Proxy

FOREVER = {"train.steps": 10**7}
QUEUED = "job=tiny waiting for idle workers"


def status(cluster, *flags):
    return gradwire("status", "tiny", "--coordinator", cluster.address, *flags)


def kill_coordinator(cluster):
    cluster.coordinator.kill()
    cluster.coordinator.wait()


def await_follower(cluster, command):
    cluster.await_log(f"{command} {QUEUED}")


def test_wait_gives_the_result_and_the_exit_code_of_submit(job, cluster):
    cluster.add("server")
    add_worker(cluster)
    wild = FOREVER | {"name": "wild", "optimizer.lr": 1000, "optimizer.weight_decay": 1}
    for settings, code in [({}, 0), (wild, 1)]:
        submitted = result_of(job.submit(cluster, "--wait", settings=settings))
        assert submitted[0] == code
        assert result_of(cluster.spawn("wait", submitted[1]["name"])) == submitted
    code, result = result_of(cluster.spawn("wait", "tiyn"))
    assert (code, result["error"]) == (2, "there is no job named 'tiyn'; did you mean 'tiny'?")


def test_commands_ride_out_a_restart_and_say_what_they_wait_for(job, cluster):
    followers = [job.submit(cluster, "--wait")]
    await_follower(cluster, "submit")
    followers.append(cluster.spawn("wait", "tiny"))
    await_follower(cluster, "wait")
    kill_coordinator(cluster)
    asker = cluster.spawn("status", "tiny", "--connect-timeout", "2m")
    cluster.await_log(f"waiting up to 5m00s for the coordinator at {cluster.address}", 2)
    cluster.await_log("status waiting up to 2m00s for the coordinator")
    cluster.start_coordinator()
    code, result = result_of(asker)
    assert (code, result["state"]) == (0, "queued")
    cluster.add("server")
    add_worker(cluster)
    digest = job.train().result["digest"]
    assert [(code, last["digest"]) for code, last in map(result_of, followers)] == [(0, digest)] * 2


def test_the_patience_with_a_lost_coordinator_ends(job, cluster):
    follower = job.submit(cluster, "--wait", "--connect-timeout", "0.3s")
    await_follower(cluster, "submit")
    kill_coordinator(cluster)
    code, result = result_of(follower)
    assert code == 3
    assert f"lost the coordinator at {cluster.address}" in result["error"]


def test_a_follower_finds_the_coordinator_at_a_new_address_behind_its_name(job, cluster, tmp_path):
    hosts, switch = tmp_path / "hosts", tmp_path / "nsswitch.conf"
    hosts.write_text("127.0.0.1 coordinator.test\n")
    switch.write_text("hosts: files\n")
    host = in_mount_namespace(
        f"mount --bind {hosts} /etc/hosts && mount --bind {switch} /etc/nsswitch.conf"
    )
    port = cluster.address.split(":")[1]
    result_of(job.submit(cluster))
    by_name = ["--coordinator", f"coordinator.test:{port}", "--insecure"]
    follower = cluster.spawn("wait", "tiny", *by_name, host=host)
    await_follower(cluster, "wait")
    kill_coordinator(cluster)
    cluster.await_log("wait waiting up to")
    cluster.address = f"127.0.0.2:{port}"
    cluster.start_coordinator()
    hosts.write_text("127.0.0.2 coordinator.test\n")
    cluster.add("server")
    add_worker(cluster)
    assert result_of(follower)[0] == 0


@pytest.mark.parametrize(
    ("is_replaced", "words"), [(True, "another job has taken the name"), (False, "no longer knows")]
)
def test_a_follower_says_when_its_job_is_gone(job, cluster, is_replaced, words):
    follower = job.submit(cluster, "--wait")
    await_follower(cluster, "submit")
    follower.send_signal(signal.SIGSTOP)
    kill_coordinator(cluster)
    shutil.rmtree(cluster.state)
    cluster.start_coordinator()
    if is_replaced:
        assert result_of(job.submit(cluster))[0] == 0
    follower.send_signal(signal.SIGCONT)
    code, result = result_of(follower)
    assert code == 1
    assert words in result["error"]


class LosingProxy(Proxy):
    """Cuts the connection that carries the first status of a job."""

    has_cut = False

    def _meddle(self, data):
        if b"jobs/tiny" in data and not self.has_cut:
            self.has_cut = True
            raise ConnectionResetError
        return data


def test_a_submit_whose_answer_was_lost_makes_one_job(job):
    with closing(LosingProxy()) as proxy, Cluster(listen=proxy.options[1]) as cluster:
        code, result = result_of(job.submit(cluster, "--coordinator", proxy.address))
        assert proxy.has_cut
        assert (code, result["state"]) == (0, "queued")
        assert cluster.log.read_text().count("job=tiny submitted") == 1


@pytest.fixture
def workers(job, cluster):
    """Those of a job that has begun, and does not end."""
    cluster.add("server")
    workers = [add_worker(cluster, "--name", name) for name in ("stays", "goes")]
    follower = job.submit(cluster, "--wait", settings=FOREVER)
    read_json(follower)
    follower.kill()
    yield workers
    for worker in workers:  # which would wait to save the job, with the coordinator gone
        worker.kill()


def test_a_drained_worker_exits_and_status_has_the_event(cluster, workers):
    assert result_of(cluster.spawn("drain", "goes")) == (0, {"name": "goes", "state": "drained"})
    assert workers[1].wait(30) == 0
    wait_until(lambda: "first step" in status(cluster).stdout)
    result = status(cluster, "--json").result
    assert (result["state"], result["workers"], result["slow_workers"]) == ("running", 1, [])
    event = next(event for event in result["events"] if event["kind"] == "node_drained")
    assert "goes" in event["cause"]
    row = next(row for row in status(cluster).stdout.splitlines() if event["cause"] in row)
    assert row.split()[:2] == ["event", str(event["number"])]
    assert row.count(f"after step {event['step']}") == 1
    assert set(event) == {"number", "time", "kind", "cause", "step", "steps_lost"} | {
        f"{phase}_seconds" for phase in ("detect", "plan", "transfer", "first_step")
    }
    code, result = result_of(cluster.spawn("drain", "goes"))
    assert code == 2
    assert "goes" in result["error"]


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_drain_is_asked_again_of_a_restarted_coordinator(cluster, workers, comes_back):
    """The frozen worker holds the step up, and so the drain."""
    workers[1].send_signal(signal.SIGSTOP)
    drain = cluster.spawn("drain", "goes")
    cluster.await_log("waiting for goes to hand over")
    kill_coordinator(cluster)
    cluster.await_log("drain waiting up to")
    cluster.start_coordinator()
    cluster.await_log(f"drain the coordinator at {cluster.address} answers")
    workers[1].send_signal(signal.SIGCONT if comes_back else signal.SIGKILL)
    assert result_of(drain)[0] == 0
    assert workers[1].wait(30) == (0 if comes_back else -signal.SIGKILL)


def test_a_checkpoint_is_asked_again_of_a_restarted_coordinator(cluster, workers):
    workers[1].send_signal(signal.SIGSTOP)
    saving = cluster.spawn("checkpoint", "tiny")
    cluster.await_log("waiting for its next step to be saved")
    kill_coordinator(cluster)
    cluster.await_log("checkpoint waiting up to")
    cluster.start_coordinator()
    workers[1].send_signal(signal.SIGCONT)
    code, result = result_of(saving)
    assert code == 0
    assert (cluster.state / f"jobs/tiny/step-{result['checkpoint_step']}").is_dir()
