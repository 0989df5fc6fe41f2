"""A coordinator whose disk is slow, full or failing, or whose database another process uses."""

import contextlib
import json
import signal
import sqlite3
import subprocess
import time

import pytest
from cluster import PROGRAM, read_json
from disks import FaultyDisk, SmallDisk
from jobs import Job, add_worker, result_of, wait_until, weights_digest

LEASE = ("--lease", "2s")
ENDLESS = {"train.steps": 10**8, "checkpoint.every": 0, "optimizer.schedule": "constant"}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="module")
def digest(job):
    return job.train().result["digest"]


def ask(cluster, *arguments):
    code, result = result_of(cluster.spawn(*arguments))
    assert code == 0, result
    return result


def submit(cluster, job, name, settings=None):
    assert result_of(job.submit(cluster, settings={"name": name, **(settings or {})}))[0] == 0


def advance(cluster, name, steps=10):
    goal = ask(cluster, "status", name)["step"] + steps
    wait_until(lambda: ask(cluster, "status", name)["step"] >= goal, 60)


def await_waiting(cluster, name, words):
    wait_until(lambda: words in ask(cluster, "status", name).get("waiting_for", ""), 60)


def event_kinds(cluster, name):
    return [event["kind"] for event in ask(cluster, "status", name)["events"]]


def job_states(cluster):
    return {each["name"]: each["state"] for each in ask(cluster, "jobs")["jobs"]}


def kill(process):
    process.kill()
    process.wait()


def restart(cluster, host=None):
    kill(cluster.coordinator)
    cluster.start_coordinator(*LEASE, host=host)


def start_endless(cluster, job, workers):
    cluster.add("server", "--threads", 1)
    started = [add_worker(cluster) for _ in range(workers)]
    submit(cluster, job, "endless", ENDLESS)
    advance(cluster, "endless")
    return started


@pytest.fixture
def faulty(cluster, tmp_path):
    disk = FaultyDisk(cluster.state, tmp_path)
    restart(cluster, disk.host)
    return disk.fault


@pytest.fixture
def disk(cluster):
    with contextlib.closing(SmallDisk(cluster.state)) as made:
        restart(cluster, made.host)
        yield made


def test_a_disk_that_stands_still_costs_no_lease_and_no_step(job, cluster, faulty, tmp_path):
    cluster.add("server", "--threads", 1)
    add_worker(cluster)
    submit(cluster, job, "old")
    ask(cluster, "wait", "old")
    submit(cluster, job, "endless", ENDLESS)
    advance(cluster, "endless")
    with faulty("stalled"):
        calls = [
            cluster.spawn("delete", "old"),
            cluster.spawn("logs", "endless"),
            cluster.spawn("checkpoint", "endless"),
            cluster.spawn("fetch", "endless", tmp_path / "fetched"),
            job.submit(cluster, settings={"name": "new"}),
        ]
        before = ask(cluster, "status", "endless")
        two_leases_later = time.monotonic() + 4
        while time.monotonic() < two_leases_later:
            advance(cluster, "endless")
        assert [call.poll() for call in calls] == [None] * len(calls)
    assert [result_of(call)[0] for call in calls] == [0] * len(calls)
    assert job_states(cluster) == {"endless": "running", "new": "queued"}
    assert event_kinds(cluster, "endless") == []
    advance(cluster, "endless")
    ask(cluster, "cancel", "endless")
    lines = (cluster.state / "jobs/endless/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(1, len(lines) + 1))
    assert len(lines) > before["step"]


@pytest.mark.parametrize(("fault", "words"), [("unsynced", "is slow"), ("broken", "I/O error")])
def test_a_new_plan_waits_for_its_record_and_blames_nobody(job, cluster, faulty, fault, words):
    doomed, _ = start_endless(cluster, job, 2)
    with faulty(fault):
        kill(doomed)
        await_waiting(cluster, "endless", words)
        step = ask(cluster, "status", "endless")["step"]
        cluster.await_log("changes to jobs are waiting for the coordinator's disk")
        cluster.await_log(f"job=endless step={step} waiting for the coordinator's disk")
        assert ask(cluster, "status", "endless")["step"] == step
    advance(cluster, "endless")
    assert event_kinds(cluster, "endless") == ["worker_lost"]
    assert not ask(cluster, "status", "endless").get("waiting_for")


def test_no_change_is_confirmed_before_it_is_synced(job, cluster, faulty):
    for name in ("cancelled", "deleted"):
        submit(cluster, job, name)
    ask(cluster, "cancel", "deleted")
    wanted = {"cancelled": "cancelled", "submitted": "queued"}
    with faulty("unsynced"):
        calls = [
            cluster.spawn("cancel", "cancelled"),
            cluster.spawn("delete", "deleted"),
            job.submit(cluster, settings={"name": "submitted", "data.mounted": "true"}),
        ]
        wait_until(lambda: job_states(cluster) == wanted)
        await_waiting(cluster, "submitted", "the coordinator's disk")
        assert [call.poll() for call in calls] == [None] * len(calls)
    assert [result_of(call)[0] for call in calls] == [0] * len(calls)
    restart(cluster)
    assert job_states(cluster) == wanted


def test_a_reader_of_the_database_holds_nothing_up(job, cluster):
    submit(cluster, job, "first")
    with contextlib.closing(sqlite3.connect(cluster.state / "coordinator.db")) as reader:
        reader.execute("BEGIN")
        assert reader.execute("SELECT name FROM jobs").fetchall() == [("first",)]
        submit(cluster, job, "second")
        restart(cluster)
        ask(cluster, "cancel", "first")
        assert job_states(cluster) == {"first": "cancelled", "second": "queued"}


def test_a_lock_on_the_database_is_waited_for(job, cluster):
    submit(cluster, job, "first")
    path = cluster.state / "coordinator.db"
    with contextlib.closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        cancel = cluster.spawn("cancel", "first")
        await_waiting(cluster, "first", "database is locked")
        assert cancel.poll() is None
    assert result_of(cancel)[0] == 0

    kill(cluster.coordinator)
    with contextlib.closing(sqlite3.connect(path)) as other:
        other.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
        arguments = ("coordinator", "--listen", cluster.address, "--state", cluster.state)
        impatient = cluster.spawn(*arguments)
        cluster.await_log("waiting for another process to unlock the database")
        impatient.terminate()
        assert impatient.wait(30) == 0
        cluster.coordinator = cluster.spawn(*arguments)
        cluster.await_log("waiting for another process to unlock the database", 2)
    assert read_json(cluster.coordinator)["event"] == "ready"
    assert job_states(cluster) == {"first": "cancelled"}


def test_jobs_recover_and_end_on_a_full_disk_through_a_restart(job, cluster, disk):
    doomed, _ = start_endless(cluster, job, 2)
    disk.fill()
    kill(doomed)
    advance(cluster, "endless")
    disk.fill()
    restart(cluster, disk.host)
    advance(cluster, "endless")
    assert "rolled_back" not in event_kinds(cluster, "endless")
    disk.fill()
    ask(cluster, "cancel", "endless")
    restart(cluster, disk.host)
    assert job_states(cluster) == {"endless": "cancelled"}


def test_delete_makes_room_on_a_disk_that_has_none_at_all(job, cluster, disk):
    cluster.add("server", "--threads", 1)
    add_worker(cluster)
    submit(cluster, job, "old")
    ask(cluster, "wait", "old")
    submit(cluster, job, "endless", ENDLESS)
    advance(cluster, "endless")
    submit(cluster, job, "spare")
    cluster.coordinator.terminate()
    cluster.coordinator.wait()
    disk.use_up_reserve()
    cluster.start_coordinator(*LEASE, host=disk.host)
    await_waiting(cluster, "endless", "room on the coordinator's disk")
    assert job_states(cluster) == {"old": "succeeded", "endless": "running", "spare": "queued"}
    cancel = cluster.spawn("cancel", "spare")
    cluster.await_log("it has made the change, but cannot store it yet")
    ask(cluster, "delete", "old")
    assert result_of(cancel)[0] == 0
    advance(cluster, "endless")
    assert "rolled_back" not in event_kinds(cluster, "endless")
    restart(cluster, disk.host)
    assert job_states(cluster) == {"endless": "running", "spare": "cancelled"}


def test_the_last_checkpoint_and_the_final_model_wait_for_room(job, digest, cluster, disk):
    for name in ("cancelled", "patient"):
        submit(cluster, job, name)
    disk.fill()
    cluster.add("server", "--threads", 1)
    add_worker(cluster)
    await_waiting(cluster, "cancelled", "room on the coordinator's disk, to save step 12")
    ask(cluster, "cancel", "cancelled")

    await_waiting(cluster, "patient", "room on the coordinator's disk, to save step 12")
    weights_bytes = (job.output / "final/model.safetensors").stat().st_size
    disk.fill(leaving=int(3.6 * weights_bytes))  # a checkpoint also has AdamW's two moments
    await_waiting(cluster, "patient", "room on the coordinator's disk, to save final/")
    disk.make_room()
    assert ask(cluster, "wait", "patient")["digest"] == digest
    assert weights_digest(disk.path / "jobs/patient/final") == digest
    assert event_kinds(cluster, "patient") == ["save_delayed", "save_delayed"]


@pytest.mark.parametrize("cause", ["pause", "drain"])
def test_the_last_replica_is_kept_until_its_step_fits(job, cluster, disk, cause):
    [worker] = start_endless(cluster, job, 1)
    disk.fill()
    waiting = cluster.spawn("pause", "endless") if cause == "pause" else worker
    if cause == "drain":
        worker.send_signal(signal.SIGTERM)
    await_waiting(cluster, "endless", "room on the coordinator's disk, to save step")
    assert waiting.poll() is None
    disk.make_room()
    assert waiting.wait(60) == 0
    status = ask(cluster, "status", "endless")
    assert status["checkpoint_step"] == status["step"] > 0


def test_train_waits_for_room_and_says_so(job, digest, tmp_path):
    (volume := tmp_path / "volume").mkdir()
    said = tmp_path / "said"
    arguments = ["train", job.file, "--device=cpu", "--threads=1", "--output", volume / "run"]
    with contextlib.closing(SmallDisk(volume)) as disk, said.open("w") as log:
        disk.fill(leaving=2**19)
        command = [*disk.host, PROGRAM, *arguments, "--json"]
        train = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        try:
            wait_until(lambda: "waiting for room on the coordinator's" in said.read_text(), 60)
            disk.make_room()
            code, result = result_of(train)
        finally:
            kill(train)
    assert (code, result["digest"]) == (0, digest)
