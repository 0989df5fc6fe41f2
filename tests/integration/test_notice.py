"""Workers that are told to leave, and have less time than a checkpoint takes to upload.

A job's gradients are compressed and its server has a fast link, so its steps are quick. Only the
link to the coordinator is slow.
"""

import os
import re
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import add_worker, in_mount_namespace, result_of, wait_until, weights_digest
from programs import environment, needs_plain_build

# 460,000 parameters, and so a checkpoint of 5.5 MB, which takes 44 s at the SLOW rate.
SETTINGS = {
    "model.width": 132,
    "model.context": 4,
    "data.validation": 0,
    "train.batch": 2,
    "train.slots": 2,
    "train.steps": 10**8,
    "train.log_every": 10**8,
    "optimizer.schedule": "constant",
    "checkpoint.every": 0,
}
FAST, SLOW = 10_000, 1
SERVER = 1


class Spot:
    """A job whose workers have hosts of their own, from 2 on, each with its own disk."""

    def __init__(self, job, network, lease="3s"):
        self.job, self.lease = job, lease
        self.net = network(4, FAST, "--lease", lease)
        self.cluster, self.lab = self.net.cluster, self.net.lab
        self.output = self.cluster.state / "jobs/tiny"
        self.net.add_server(SERVER)

    def cache(self, host):
        return self.job.directory / f"cache{host}"

    def kept(self, host):
        """The whole local checkpoints on that host's disk."""
        found = self.cache(host).glob("local-checkpoints/*/step-*/checkpoint.json")
        return [metadata.parent for metadata in found]

    def add_worker(self, host, *options):
        return self.net.add_worker(host, "--cache", self.cache(host), *options)

    def submit(self, settings=None):
        self.settings = SETTINGS | (settings or {})
        assert (
            result_of(self.job.submit(self.cluster, "--insecure", settings=self.settings))[0] == 0
        )
        self.advance()

    def advance(self, steps=5):
        goal = self.cluster.last_step("tiny") + steps
        wait_until(lambda: self.cluster.last_step("tiny") >= goal, 60)

    def status(self):
        return self.net.ask("status", "tiny")

    def events(self, kind):
        return [event for event in self.status()["events"] if event["kind"] == kind]

    def lose_last_worker(self, *options):
        """Returns the step that it has left on its disk."""
        worker = self.add_worker(2, *options)
        self.submit()
        self.lab.set_rate(0, SLOW)
        worker.terminate()
        self.cluster.await_log("is not yet saved at the coordinator; it is kept in")
        worker.kill()
        self.lab.set_rate(0, FAST)
        return wait_until(lambda: self.events("steps_unsaved"))[0]["step"]

    def check_bits(self, step):
        digest = weights_digest(self.output / f"step-{step}")
        self.cluster.stop()
        assert digest == self.job.train(self.settings | {"train.steps": step}).result["digest"]

    def check_nothing_was_lost(self, step):
        saved = self.net.ask("checkpoint", "tiny")["checkpoint_step"]
        assert saved > step
        assert not self.events("rolled_back")
        self.check_bits(saved)


@pytest.fixture
def spot(job, network):
    return Spot(job, network)


def test_checkpoints_come_by_time_and_change_neither_the_job_nor_its_bits(job, cluster):
    cluster.add("server", "--threads", 1)
    add_worker(cluster)
    endless = SETTINGS | {"model.width": 48, "checkpoint.keep": 1000}
    result_of(job.submit(cluster, settings=endless | {"checkpoint.interval": "200ms"}))
    output = cluster.state / "jobs/tiny"
    wait_until(lambda: len(list(output.glob("step-*"))) >= 2)
    assert result_of(cluster.spawn("cancel", "tiny"))[0] == 0
    step = max(int(path.name.removeprefix("step-")) for path in output.glob("step-*"))

    short = endless | {"train.steps": step + 3}
    code, rerun = result_of(job.submit(cluster, "--wait", settings=short))
    assert (code, rerun["resumed_step"]) == (0, step)
    assert rerun["digest"] == job.train(short).result["digest"]


def test_workers_whose_grace_ends_say_so_and_either_disk_brings_the_step_back(spot):
    workers = [spot.add_worker(host, "--grace", "6s") for host in (2, 3)]
    spot.submit({"workers.min": 2})
    spot.lab.cut(SERVER)  # so that neither hands over to the other
    spot.lab.set_rate(0, SLOW)
    for worker in workers:
        worker.terminate()
    assert [worker.wait(60) for worker in workers] == [1, 1]
    spot.lab.set_rate(0, FAST)
    spot.lab.mend(SERVER)

    (event,) = wait_until(lambda: spot.events("steps_unsaved"))
    step, (kept,), (other,) = event["step"], spot.kept(2), spot.kept(3)
    assert step >= 5
    assert f"before step {step} was saved, and there is no checkpoint" in event["cause"]
    assert str(kept) in event["cause"] or str(other) in event["cause"]
    said = f"leaving before step {step} of job tiny was saved at the coordinator; it is kept in"
    assert f"{said} {kept}," in spot.cluster.log.read_text()
    for path in [kept.parents[1], *kept.parents[1].rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path

    shutil.rmtree(spot.cache(2))
    spot.add_worker(3)
    spot.add_worker(2)
    wait_until(lambda: spot.status()["checkpoint_step"] > step, 60)  # without being asked
    wait_until(lambda: not list(spot.cache(3).glob("local-checkpoints/*")))
    spot.check_nothing_was_lost(step)


def test_a_step_outlasts_a_kill_before_the_grace_ends_and_a_restart_of_the_coordinator(spot):
    step = spot.lose_last_worker()
    spot.cluster.coordinator.kill()
    spot.cluster.coordinator.wait()
    spot.cluster.start_coordinator("--insecure", "--lease", spot.lease)
    spot.add_worker(2)
    spot.advance()
    spot.check_nothing_was_lost(step)


def test_a_worker_without_a_coordinator_keeps_its_step(spot):
    worker = spot.add_worker(2, "--grace", "3s")
    spot.submit()
    spot.cluster.coordinator.kill()
    spot.cluster.coordinator.wait()
    worker.terminate()
    assert worker.wait(60) == 1
    (kept,) = spot.kept(2)
    spot.cluster.start_coordinator("--insecure", "--lease", spot.lease)
    spot.add_worker(2)
    spot.advance()
    spot.check_nothing_was_lost(int(kept.name.removeprefix("step-")))


def test_a_damaged_local_checkpoint_is_removed_and_the_loss_is_reported(spot):
    step = spot.lose_last_worker()
    with (spot.kept(2)[0] / "optimizer.safetensors").open("r+b") as file:
        file.seek(100_000)
        byte = file.read(1)[0]
        file.seek(100_000)
        file.write(bytes([byte ^ 1]))
    spot.add_worker(2)
    (event,) = wait_until(lambda: spot.events("rolled_back"), 90)
    assert event["steps_lost"] == step
    assert "optimizer.safetensors does not match its digest" in spot.cluster.log.read_text()
    assert not spot.kept(2)


def test_a_disk_without_room_is_named_in_the_event(spot):
    disk = spot.cache(2) / "local-checkpoints"
    disk.mkdir(parents=True)
    small = in_mount_namespace(f"mount -t tmpfs -o size=1m small {disk}")
    options = ("--insecure", "--cache", spot.cache(2), "--grace", "3s")
    worker = add_worker(spot.cluster, *options, host=[*spot.lab.on(2), *small])
    spot.submit()
    spot.lab.set_rate(0, SLOW)
    worker.terminate()
    assert worker.wait(60) == 1
    spot.lab.set_rate(0, FAST)
    (event,) = wait_until(lambda: spot.events("steps_unsaved"))
    assert re.search("could not take it: it takes 5.* has room for 512 KiB", event["cause"])


def test_every_host_uploads_a_stripe_and_one_may_die_meanwhile(spot):
    workers = [spot.add_worker(host) for host in (2, 3)]
    spot.submit({"workers.min": 2, "model.width": 192})
    spot.lab.cut(SERVER)
    wait_until(lambda: spot.status().get("waiting_for"))
    for host in (2, 3):
        spot.lab.set_rate(host, 10)
    before = [spot.lab.bytes_sent(host) for host in (2, 3)]
    for worker in workers:
        worker.terminate()
    wait_until(lambda: spot.lab.bytes_sent(2) - before[0] > 4_000_000, 60)
    workers[0].kill()
    assert workers[1].wait(60) == 0

    status = spot.status()
    assert status["checkpoint_step"] == status["step"]
    assert not spot.events("steps_unsaved")
    assert not spot.kept(3)
    size = sum(path.stat().st_size for path in (spot.output / f"step-{status['step']}").iterdir())
    assert 0.3 * size < spot.lab.bytes_sent(3) - before[1] < 0.95 * size
    spot.check_bits(status["step"])


def test_a_grace_period_that_is_too_short_is_named_beforehand(spot):
    spot.add_worker(2, "--grace", "1s")
    spot.submit()
    spot.lab.set_rate(0, 20)
    spot.net.ask("checkpoint", "tiny")
    spot.cluster.await_log("to upload a checkpoint, and this worker's grace period is 1")
    (notice,) = spot.status()["notices"]
    assert "takes longer to upload than the workers' grace period of 1" in notice


@needs_plain_build
def test_a_killed_pytorch_program_goes_on_from_its_own_disk(spot):
    def start(name, steps):
        script = Path(__file__).parents[1] / "support/heavy_program.py"
        own = {"GRADWIRE_INSECURE": "1", "XDG_CACHE_HOME": str(spot.job.directory / "cache")}
        with spot.cluster.log.open("a") as log:
            program = subprocess.Popen(
                [*spot.lab.on(2), sys.executable, script, name, str(steps), hold],
                env=os.environ | environment(spot.cluster) | own,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        spot.cluster.processes.append(program)
        return program

    hold = spot.job.directory / "hold"
    hold.touch()
    first = start("tiny", 600)
    spot.advance()
    spot.lab.set_rate(0, SLOW)
    first.terminate()
    spot.cluster.await_log("is not yet saved at the coordinator; it is kept in")
    first.kill()
    spot.lab.set_rate(0, FAST)
    step = wait_until(lambda: spot.events("steps_unsaved"))[0]["step"]
    hold.unlink()

    digests = [
        each.communicate(timeout=120)[0] for each in (start("tiny", 600), start("calm", 600))
    ]
    assert f"resumes after step {step}, from this worker's own disk" in spot.cluster.log.read_text()
    assert not spot.events("rolled_back")
    assert digests[0] == digests[1] == f"{spot.status()['digest']}\n"
    assert not list((spot.job.directory / "cache").rglob("position.json"))


@pytest.mark.skipif(not os.environ.get("GRADWIRE_FULL_SIZE"), reason="needs GRADWIRE_FULL_SIZE=1")
def test_a_notice_of_25_s_saves_50m_parameters_at_100_mbit(job, network):
    spot = Spot(job, network, lease="5s")
    worker = spot.add_worker(2)
    spot.submit({"model.width": 1020, "model.layers": 4, "train.slots": 1, "train.batch": 1})
    for host in range(4):
        spot.lab.set_rate(host, 100)
    worker.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        worker.wait(25)
    worker.kill()
    for host in range(4):
        spot.lab.set_rate(host, FAST)
    step = wait_until(lambda: spot.events("steps_unsaved"))[0]["step"]
    spot.add_worker(2)
    spot.advance(1)
    spot.check_nothing_was_lost(step)
