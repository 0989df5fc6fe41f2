"""Data that changes between runs, between workers or under a running job."""

import hashlib
import json
import os
import stat

import numpy as np
import pytest
from jobs import add_worker, command, in_mount_namespace, result_of, wait_until

READING = "for its digest"
UNSAMPLED = 20_000  # lies between the first two blocks of the sample, in data of 2^27 tokens
SMALL = {"model.layers": 1, "model.width": 6, "train.batch": 2, "train.slots": 2}
SMALL |= {"data.validation": 0, "train.steps": 3}
ENDLESS = {"train.steps": 10**9, "data.mounted": "true"}


def make_data(path, size=2**27):
    """All but its start is a hole, and takes no space."""
    path.parent.mkdir(exist_ok=True)
    path.write_text("the sums of the slot " * 4000)
    os.truncate(path, size)
    return path


def rewrite(path, offset=UNSAMPLED, content=b"#"):
    """Keeps the size and the time of modification. Returns what was there."""
    facts = path.stat()
    with path.open("r+b", buffering=0) as file:
        before = os.pread(file.fileno(), len(content), offset)
        os.pwrite(file.fileno(), content, offset)
    os.utime(path, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    return before


@pytest.fixture
def large(tmp_path):
    return make_data(tmp_path / "volume/large.txt")


def train(job, data, steps=3, cache="cache", output="output"):
    """The outcome, and whether the worker read all of the data."""
    log = job.directory / output / "cluster.log"
    log.unlink(missing_ok=True)
    settings = {**SMALL, "data.path": data, "train.steps": steps}
    environment = {"XDG_CACHE_HOME": str(job.directory / cache)}
    outcome = job.attempt(settings, environment, output=log.parent)
    return outcome, READING in log.read_text()


def assert_trains(run, has_read):
    assert run[0].code == 0, run[0].stderr
    assert run[1] == has_read


def test_the_digest_of_all_tokens_is_the_documented_one(job):
    tokens, value = np.fromfile(job.data, np.uint8), 0
    for token in tokens.tolist():
        value = (value * 0x13C6EF372FE94F8E + token) % (2**61 - 1)
    for name, part in zip(["a1", "a2", "held"], np.split(tokens, [7, 9000]), strict=True):
        np.save(job.directory / f"{name}.npy", part.astype(">i4"))
    shards = {"data.path": job.directory / "a*.npy", "data.validation": job.directory / "held.npy"}
    for settings in {}, shards:
        job.train(settings)
        checkpoint = json.loads((job.output / "final/checkpoint.json").read_text())
        assert int(checkpoint["digests"]["tokens"], 16) == value + 1


def test_one_changed_token_of_large_data_is_refused_on_resume(job, large):
    assert_trains(train(job, large), has_read=True)
    before = rewrite(large)
    for steps in 3, 6:
        outcome, _ = train(job, large, steps)
        assert outcome.code == 2
        assert "the data has changed" in outcome.result["error"]
    rewrite(large, content=before)
    assert_trains(run := train(job, large, 6), has_read=True)
    assert run[0].result["resumed_step"] == 3


def test_data_is_read_once_and_a_lost_cache_costs_only_time(job, large):
    assert_trains(train(job, large), has_read=True)
    assert_trains(train(job, large, 6, cache="of a fresh machine"), has_read=False)
    assert_trains(train(job, large, output="another job"), has_read=False)

    [record] = (job.directory / "cache").rglob("digests-v1/*")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (record, record.parent)] == [0o600, 0o700]
    rewrite(record, 8, bytes(byte ^ 1 for byte in record.read_bytes()[8:16]))
    assert_trains(train(job, large, output="damaged cache"), has_read=True)

    large.touch()
    (job.directory / "no directory").touch()
    assert_trains(train(job, large, 9, cache="no directory"), has_read=True)


def test_a_checkpoint_with_only_the_sampled_digest_resumes(job, large):
    assert_trains(train(job, large), has_read=True)
    for path in (job.directory / "output").glob("*/checkpoint.json"):
        checkpoint = json.loads(path.read_text())
        del checkpoint["checksum"], checkpoint["digests"]["tokens"], checkpoint["digests"]["stamps"]
        text = json.dumps(checkpoint, sort_keys=True, separators=(",", ":"))
        checksum = hashlib.sha256(text.encode()).hexdigest()
        path.write_text(json.dumps({**checkpoint, "checksum": checksum}))
    assert train(job, large, 6)[0].result["resumed_step"] == 3


def submit(job, cluster, data, *flags, **settings):
    return job.submit(cluster, *flags, settings={**SMALL, **ENDLESS, "data.path": data, **settings})


def await_more_steps(cluster, count=30):
    goal = cluster.last_step("tiny") + count
    wait_until(lambda: cluster.last_step("tiny") >= goal, 180)


def notices_about(cluster, words):
    notices = command(cluster, "status", "tiny", "--json").result.get("notices", [])
    return [notice for notice in notices if words in notice]


def add_worker_with_copy(cluster, copy, data):
    mount = f"mount --bind {copy.parent} {data.parent}"
    add_worker(cluster, host=in_mount_namespace(mount))


def test_workers_with_different_copies_are_found_out(job, cluster, large):
    copy = make_data(job.directory / "copy/large.txt")
    cluster.add("server")
    add_worker(cluster)
    add_worker_with_copy(cluster, copy, large)
    both = {"workers.min": 2, "train.steps": 3}
    assert result_of(submit(job, cluster, large, "--wait", name="same", **both))[0] == 0
    rewrite(copy)
    code, result = result_of(submit(job, cluster, large, "--wait", **both))
    assert code == 2
    assert "read different data" in result["error"]


def test_a_latecomer_with_another_copy_is_turned_away_and_the_job_says_so(job, cluster, large):
    rewrite(copy := make_data(job.directory / "copy/large.txt"))
    cluster.add("server")
    add_worker(cluster)
    submit(job, cluster, large)
    await_more_steps(cluster)
    add_worker_with_copy(cluster, copy, large)
    notices = wait_until(lambda: notices_about(cluster, "read different data"))
    assert "a worker was turned away" in notices[0]
    await_more_steps(cluster)


def test_a_paused_job_whose_data_has_changed_fails_when_it_is_resumed(job, cluster, large):
    cluster.add("server")
    add_worker(cluster)
    submit(job, cluster, large)
    await_more_steps(cluster)
    assert command(cluster, "pause", "tiny").code == 0
    rewrite(large)
    assert command(cluster, "resume", "tiny").code == 0
    code, result = result_of(cluster.spawn("wait", "tiny"))
    assert code == 2
    assert "read different data" in result["error"]


def test_a_fresh_worker_on_the_same_mount_reads_nothing(job, cluster, large):
    cluster.add("server")
    add_worker(cluster)
    submit(job, cluster, large)
    await_more_steps(cluster)
    add_worker(cluster, "--cache", job.directory / "empty")
    wait_until(lambda: command(cluster, "status", "tiny", "--json").result["workers"] == 2)
    await_more_steps(cluster)
    assert cluster.log.read_text().count(f"{large} {READING}") == 1


@pytest.mark.parametrize("prefetch", [0, 3])
def test_a_running_job_bears_a_touch_and_a_chmod_but_not_a_rewrite(job, cluster, prefetch):
    cluster.add("server")
    add_worker(cluster)
    waiting = submit(job, cluster, job.data, "--wait", **{"data.prefetch": prefetch})
    await_more_steps(cluster)
    for disturb in job.data.touch, lambda: job.data.chmod(0o600):
        disturb()
        await_more_steps(cluster)
    rewrite(job.data, 5)
    code, result = result_of(waiting)
    assert code == 2
    assert f"{job.data} has other tokens now" in result["error"]


def test_a_reading_that_outlasts_the_timeout_is_progress(job, cluster):
    data = make_data(job.directory / "large.txt", 2**31)
    cluster.add("server")
    add_worker(cluster)
    submit(job, cluster, data, **{"exchange.timeout": "1s"})
    await_more_steps(cluster)
    data.touch()
    cluster.await_log(f"{data} {READING}", count=2)
    await_more_steps(cluster)
    assert command(cluster, "status", "tiny", "--json").result["events"] == []


def test_the_first_reading_of_a_terabyte_can_be_interrupted(job, cluster):
    data = make_data(job.directory / "huge.txt", 2**40)
    cluster.add("server")
    worker = add_worker(cluster)
    submit(job, cluster, data)
    cluster.await_log(f"{data} {READING}")
    assert command(cluster, "cancel", "tiny").code == 0
    cluster.await_log("job=tiny left")

    submit(job, cluster, data, name="second")
    cluster.await_log(f"{data} {READING}", count=2)
    worker.terminate()
    assert worker.wait(20) == 0
