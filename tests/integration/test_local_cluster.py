"""`train` and its processes: it starts again those that die, saves on Ctrl-C, and leaves none."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from cluster import PROGRAM
from jobs import Job, Outcome, is_running, wait_until

LONG = {"train.steps": 300, "train.slots": 2, "train.log_every": 1}
FOREVER = {"train.steps": 10**7, "train.log_every": 20}


class Train:
    def __init__(self, job, settings, **flags):
        self.log = job.directory / "stderr"
        command = [PROGRAM, *job.arguments(settings, **flags), "--json"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        self.proc = Path(f"/proc/{self.process.pid}")

    def pids(self):
        children = self.proc / f"task/{self.process.pid}/children"
        return [int(pid) for pid in children.read_text().split()]

    def child(self, name):
        for pid in self.pids():
            with contextlib.suppress(OSError):
                if name in Path(f"/proc/{pid}/cmdline").read_text().split("\0"):
                    return pid
        return None

    def kill(self, name, number=signal.SIGKILL):
        pid = wait_until(lambda: self.child(name))
        os.kill(pid, number)
        wait_until(lambda: not is_running(pid))

    def await_step(self, step):
        for line in self.process.stdout:
            if (reached := json.loads(line).get("step", 0)) >= step:
                return reached
        raise AssertionError(self.log.read_text())

    def finish(self):
        output = self.process.communicate(timeout=120)[0]
        return Outcome(self.process.returncode, output, self.log.read_text())


@pytest.fixture
def start(job):
    started = []

    def start(settings, **flags):
        started.append(Train(job, settings, **flags))
        return started[-1]

    yield start
    for train in started:
        train.process.kill()
        train.process.wait()
        train.process.stdout.close()


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("undisturbed")).train(LONG).result["digest"]


@pytest.mark.parametrize(
    ("victim", "number", "kind"),
    [
        ("worker-1", signal.SIGKILL, "worker_lost"),
        ("worker-2", signal.SIGTERM, "node_drained"),
        ("server-1", signal.SIGKILL, "server_lost"),
        ("coordinator", signal.SIGKILL, "coordinator_restarted"),
    ],
)
def test_a_process_that_ends_is_started_again_and_no_bit_changes(
    start, undisturbed, victim, number, kind
):
    train = start(LONG, workers=2)
    train.await_step(5)
    train.kill(victim, number)
    wait_until(lambda: train.child(victim))
    children = train.pids()
    outcome = train.finish()
    assert (outcome.code, outcome.result.get("digest")) == (0, undisturbed), outcome.stderr
    assert not any(map(is_running, children))

    event = next(event for event in outcome.result["events"] if event["kind"] == kind)
    assert event["steps_lost"] == 0
    assert event["first_step_seconds"] >= 0
    assert f"{victim} again: it " in outcome.stderr
    assert outcome.stderr.count(f"event {event['number']}: {event['cause']}") == 1
    assert outcome.stderr.count(f"event {event['number']} is over") == 1
    assert not any("events" in line for line in outcome.lines[:-1])
    steps = [line["step"] for line in outcome.lines[:-1]]
    assert steps == sorted(steps)


def test_deaths_of_a_job_that_moves_on_are_not_counted_and_leave_nothing(start):
    def pipes():
        found = 0
        for descriptor in (train.proc / "fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                found += os.readlink(descriptor).startswith("pipe:")
        return found

    train = start(FOREVER | {"train.log_every": 1}, servers=2)
    step = train.await_step(1)
    before = pipes()
    for _ in range(12):
        train.kill("server-2")
        step = train.await_step(step + 15)
    wait_until(lambda: len(train.pids()) == 4 and all(map(is_running, train.pids())))
    wait_until(lambda: pipes() == before)
    assert train.process.poll() is None


def test_a_process_that_keeps_dying_fails_a_job_that_gets_no_further(start):
    train = start(FOREVER)
    train.await_step(1)
    children = train.pids()
    for _ in range(20):
        wait_until(lambda: train.process.poll() is not None or train.child("server-1"))
        if train.process.returncode is not None:
            break
        os.kill(train.child("worker-1"), signal.SIGSTOP)
        train.kill("server-1")
    outcome = train.finish()
    assert (outcome.code, outcome.result["state"]) == (1, "failed")
    assert "lost server-1 10 times while the job got no further" in outcome.result["error"]
    assert "killed by signal 9" in outcome.result["error"]
    assert not any(map(is_running, children))


@pytest.mark.parametrize(("number", "workers"), [(signal.SIGINT, 3), (signal.SIGTERM, 1)])
def test_an_interruption_saves_and_the_same_command_goes_on(
    job, start, undisturbed, number, workers
):
    """Of three workers, one is a spare."""
    train = start(LONG, workers=workers)
    seen = train.await_step(5)
    children = train.pids()
    train.process.send_signal(number)
    outcome = train.finish()
    saved = outcome.result["step"]
    assert (outcome.code, outcome.result["state"]) == (1, "cancelled"), outcome.stderr
    assert seen <= saved == outcome.result["checkpoint_step"]
    assert f"step {saved} is saved, and the same command goes on" in outcome.stderr
    assert (job.output / f"step-{saved}/model.safetensors").exists()
    assert not any(map(is_running, children))

    result = job.train(LONG, workers=workers, output=job.output).result
    assert (result["resumed_step"], result["digest"]) == (saved, undisturbed)


def test_a_second_interruption_does_not_wait_for_a_save(start):
    train = start(FOREVER, workers=2)
    train.await_step(1)
    children = train.pids()
    os.kill(train.child("coordinator"), signal.SIGSTOP)
    train.process.send_signal(signal.SIGINT)
    wait_until(lambda: "Ctrl-C again stops at once" in train.log.read_text())
    wait_until(lambda: train.process.send_signal(signal.SIGINT) or train.process.poll())
    outcome = train.finish()
    assert (outcome.code, outcome.result["state"]) == (1, "cancelled")
    assert "this run saved nothing" in outcome.result["error"]
    assert not any(map(is_running, children))


def test_no_process_outlives_a_killed_train_and_its_output_can_be_used_again(job, start):
    train = start(FOREVER, workers=2)
    train.await_step(1)
    train.kill("worker-2")
    wait_until(lambda: train.child("worker-2"))
    children = train.pids()
    train.process.kill()
    train.finish()
    wait_until(lambda: not any(map(is_running, children)))
    job.train(output=job.output)
