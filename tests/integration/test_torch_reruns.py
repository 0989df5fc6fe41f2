"""An elastic program that is edited and run again, or run beside another under one name."""

import argparse
import json
import math
import signal
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest
import safetensors.torch
import torch
from jobs import command, tree, wait_until, weights_digest
from programs import Programs, needs_plain_build
from rerun_cases import Script, Training, samples, train
from torch import nn

import gradwire
from gradwire.torch import Elastic

pytestmark = [needs_plain_build, pytest.mark.usefixtures("here")]

FIRST = Script()
RESTART, CONTINUE = {"on_change": "restart"}, {"on_change": "continue"}

EDITS = [
    ({"lr": 0.1}, "initial_lr of the optimizer was 0.05, and is 0.1"),
    ({"weight_decay": 0.01}, "weight_decay of the optimizer was 0, and is 0.01"),
    ({"optimizer": "Adam"}, "the class of the optimizer was SGD, and is Adam"),
    ({"schedule": ("cosine", 60)}, "state[scheduler].T_max was 50, and is 60"),
    ({"schedule": ("linear", 50)}, "state[scheduler] was CosineAnnealingLR, and is LambdaLR"),
    ({"decay": 0.99}, "state[smoother].decay was 0.9, and is 0.99"),
    ({"clip": 1.0}, "script.clip, which the loop uses, was 5.0, and is 1.0"),
    ({"dropout": 0.01}, "Dropout.p was 0, and is 0.01"),
    ({"base": 1.01}, "the frozen parameter 0.weight has changed"),
    ({"base": 1 + 2**-23}, "the digest of the frozen parameter 0.weight was"),
    ({"scale": 2.0}, "the buffer scale has changed"),
    ({"seed": 1}, "PyTorch's seed was 0, and is 1"),
    ({"start": 0.99}, "the set of first weights has changed"),
    ({"target": 1.01}, "the loss of step 1 has changed", "script.target, which loss_of uses"),
    ({"data": 1}, "does if it is not seeded", "script.data, which loss_of uses, was 0"),
    ({"options": {"slots": 3}}, "train.slots was 2, and is 3"),
    ({"options": {"seed": 4}}, "train.seed was 0, and is 4"),
    ({"options": {"codec": "int8"}}, "exchange.codec was none, and is int8"),
    ({"options": {"reproducible": False}}, "reproducible was True, and is False"),
    ({"options": {"config": {"a": 1}}}, "config's keys was empty, and is a"),
]


@pytest.fixture
def programs(cluster):
    with closing(Programs(cluster, "rerun_cases")) as started:
        yield started


def status(cluster, name="job"):
    return command(cluster, "status", name, "--json").result


def refusal(*arguments, **options):
    with pytest.raises(gradwire.Error) as raised:
        train(*arguments, **options)
    assert raised.value.status == "invalid"
    return str(raised.value)


def interrupt(script, step=10):
    with pytest.raises(SystemExit):
        train(script, stop=step - 1, how="SIGTERM")


def leave(cluster, earlier):
    """Leaves a run of FIRST in that condition."""
    if earlier == "finished":
        train(FIRST)
        return
    interrupt(FIRST)
    if earlier == "cancelled":
        assert command(cluster, "cancel", "job").code == 0


@pytest.mark.parametrize("earlier", ["finished", "interrupted", "cancelled"])
def test_each_edit_is_named_and_the_earlier_run_stays_as_it_was(cluster, earlier):
    whole = train(FIRST, "whole")
    leave(cluster, earlier)
    before, state = tree(cluster.state / "jobs/job"), status(cluster)["state"]
    for edits, words, *once_finished in EDITS:
        message = refusal(FIRST.but(**edits))
        assert (once_finished[0] if once_finished and earlier == "finished" else words) in message
        assert 'on_change="restart"' in message
        assert message.endswith('on_change="continue"')
    assert tree(cluster.state / "jobs/job") == before
    assert status(cluster)["state"] == state.replace("cancelled", "failed")
    assert train(FIRST)["digest"] == whole["digest"]


def test_a_finished_job_keeps_its_description_through_a_restart_of_the_coordinator(cluster):
    digest = train(FIRST)["digest"]
    cluster.coordinator.kill()
    cluster.coordinator.wait()
    cluster.start_coordinator()
    assert "was 1.0, and is 2.0" in refusal(FIRST.but(target=2.0))
    assert (status(cluster)["state"], train(FIRST)["digest"]) == ("succeeded", digest)


def test_the_function_of_a_schedule_is_compared():
    train(FIRST.but(schedule=("linear", 50)))
    message = refusal(FIRST.but(schedule=("linear", 100), steps=40))
    assert "the factor of state[scheduler] at epoch 1 was 0.98, and is 0.99" in message


def test_an_unseeded_program_resumes_but_not_from_weights_of_another_size():
    interrupt(FIRST.but(seed=None))
    assert train(FIRST.but(seed=None))["applied"][0] > 5

    def run(deviation):
        torch.seed()
        model = nn.Linear(8, 500)
        nn.init.normal_(model.weight, std=deviation)
        job = Elastic("wide", model, torch.optim.SGD(model.parameters()), steps=2, slots=1)
        return list(job.run(lambda *key: model(samples(*key)).square().mean()))

    assert (run(0.2), run(0.2)) == ([1, 2], [])
    with pytest.raises(gradwire.Error, match="the size of the first weights has changed"):
        run(0.3)


@dataclass
class Arguments:
    data: Path
    sizes: tuple


def test_a_config_may_be_a_namespace_or_a_dataclass_and_its_first_difference_is_named():
    def script(path, **more):
        config = argparse.Namespace(inner=Arguments(Path(path), (1, 2)), tags={"b", "a"}, **more)
        return FIRST.but(options={"config": config})

    train(script("one"))
    assert train(script("one"))["applied"] == []
    assert "config.inner.data was 'one', and is 'two'" in refusal(script("two"))
    assert "config.odd is a builtin_function_or_method" in refusal(script("one", odd=print))
    many = {f"key{index}": index for index in range(2000)}
    train(script("one", **many), "many")
    assert "remaining settings" in refusal(script("one", **many | {"key1999": 0}), "many")


def test_edits_to_the_loop_s_body_are_noticed():
    def make(name, **options):
        torch.manual_seed(0)
        model = nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters())
        job = Elastic(name, model, optimizer, steps=4, slots=1, **options)
        return optimizer, job.run(lambda *key: model(samples(*key)).square().mean())

    def scheduled(warmup):
        def rate(step):
            return 0.1 * min(step / warmup, 1)

        optimizer, steps = make("by-hand")
        for step in steps:
            lr = rate(step)
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()

    scheduled(2)
    scheduled(2)
    with pytest.raises(gradwire.Error, match="warmup, which the loop uses, was 2, and is 3"):
        scheduled(3)

    def twice(**options):
        optimizer, steps = make("job", **options)
        for _ in steps:
            optimizer.step()
            optimizer.step()

    optimizer, steps = make("job")
    for _ in steps:
        optimizer.step()
    with pytest.raises(gradwire.Error, match="the code that updates the state"):
        twice()
    twice(**CONTINUE)


def test_an_edit_needs_no_permission_while_there_is_nothing_to_lose():
    with pytest.raises(ZeroDivisionError):
        train(FIRST, stop=3)
    edited = FIRST.but(lr=0.1)
    assert train(edited)["digest"] == train(edited, "fresh")["digest"]


def test_more_steps_go_on_from_an_interrupted_run():
    interrupt(FIRST)
    longer = FIRST.but(steps=30)
    found = train(longer)
    assert (found["applied"][0] > 5, found["digest"]) == (True, train(longer, "fresh")["digest"])


def test_the_job_s_own_settings_follow_the_script_when_it_is_run_again(cluster):
    interrupt(FIRST)
    train(FIRST.but(options={"settings": {"checkpoint.every": 1, "checkpoint.keep": 3}}))
    saved = sorted(path.name for path in (cluster.state / "jobs/job").glob("step-*"))
    assert saved == ["step-18", "step-19", "step-20"]


@pytest.mark.parametrize("earlier", ["finished", "interrupted", "cancelled"])
def test_restart_trains_anew_once_and_keeps_the_earlier_output(cluster, earlier, capfd):
    leave(cluster, earlier)
    output = cluster.state / "jobs/job"
    before, edited = tree(output), FIRST.but(target=2.0, options=RESTART)
    found = train(edited)
    assert found["applied"] == list(range(1, 21))
    assert found["weights"] == pytest.approx(
        Training(edited).plain_steps(1, 20).weights(), abs=1e-5
    )
    assert tree(output / "old-1") == before
    assert "starts anew, and its earlier output is moved aside" in capfd.readouterr().err
    assert "the earlier run is kept in old-1/" in status(cluster)["notices"][-1]
    assert train(edited) == found | {"applied": []} | {"lr": found["lr"]}
    assert train(edited.but(steps=7))["applied"] == list(range(1, 8))
    assert weights_digest(output / "old-2/final") == found["digest"]


@pytest.mark.parametrize("options", [RESTART, CONTINUE], ids=["restart", "continue"])
def test_on_change_can_stay_in_a_script_that_many_workers_run(cluster, programs, tmp_path, options):
    """The earlier worker is killed, so the new ones first wait a lease for it to come back."""
    for name in ("alone", "job"):
        earlier = programs.start(train, FIRST, name, 13, "hang")
        wait_until((cluster.state / "jobs" / name / "step-10").exists, 60)
        earlier.send_signal(signal.SIGKILL)
    edited, gate = FIRST.but(lr=0.1, steps=300, options=options), tmp_path / "gate"
    gate.touch()
    alone = programs.start(train, edited, "alone")
    workers = [programs.start(train, edited, gate=gate) for _ in range(3)]
    wait_until(lambda: cluster.last_step("job") > 20, 60)
    for worker in workers:
        worker.send_signal(signal.SIGKILL)
    gate.unlink()
    workers = [programs.start(train, edited) for _ in range(2)]
    expected = alone.result()["digest"]
    assert [worker.result()["digest"] for worker in workers] == [expected] * 2
    kept = [path.name for path in (cluster.state / "jobs/job").glob("old-*")]
    assert kept == (["old-1"] if options == RESTART else [])


def test_no_program_disturbs_a_job_that_has_workers(cluster, programs, tmp_path):
    first, gate = FIRST.but(steps=2000), tmp_path / "gate"
    gate.touch()
    worker = programs.start(train, first, gate=gate)
    wait_until(lambda: cluster.last_step("job") > 0, 60)
    for options in ({}, RESTART, CONTINUE):
        message = refusal(first.but(target=5.0, options=options))
        assert "is under way with another program: the loss of step 1" in message
    assert "optimizer 0.05, and this program has 0.1" in refusal(first.but(lr=0.1))
    assert status(cluster)["events"] == []
    gate.unlink()
    assert worker.result()["applied"] == list(range(1, 2001))


def test_workers_with_seeds_of_their_own_share_a_job_and_come_late_in_any_order(programs):
    both = FIRST.but(options={"settings": {"workers.min": 2}, **RESTART})
    results = [w.result() for w in [programs.start(train, both.but(seed=s)) for s in (1, 2)]]
    results.append(train(both.but(seed=3)))
    assert len({found["digest"] for found in results}) == 1
    assert results[2]["applied"] == []


@pytest.mark.parametrize(
    "edits",
    [
        {"lr": 0.1},
        {"weight_decay": 0.1},
        {"schedule": ("cosine", 20)},
        {"schedule": ("linear", 25)},
        {"optimizer": "Adam"},
        {"base": 2.0, "scale": 0.5},
        {"target": 2.0, "decay": 0.5},
    ],
    ids=lambda edits: "+".join(edits),
)
def test_continue_takes_the_checkpoint_s_progress_and_the_script_s_settings(edits, capfd):
    train(FIRST.but(steps=10))
    edited = FIRST.but(**edits, options=CONTINUE)
    assert "raise the steps" in refusal(edited.but(steps=10))
    found = train(edited)
    expected = Training(edited).plain_steps(1, 10)  # which brings its schedule to step 10
    expected.optimizer.state.clear()
    earlier = Training(FIRST).plain_steps(1, 10)
    expected.model[3].load_state_dict(earlier.model[3].state_dict())
    expected.plain_steps(11, 20)
    assert found["applied"] == list(range(11, 21))
    assert found["lr"] == pytest.approx(expected.optimizer.param_groups[0]["lr"], abs=1e-12)
    assert found["weights"] == pytest.approx(expected.weights(), abs=1e-5)
    assert found["smoother"] == {"decay": edited.decay, "value": 20}
    assert "goes on from step-10 with a change" in capfd.readouterr().err
    assert train(edited.but(options={}))["digest"] == found["digest"]


def test_another_model_cannot_be_continued_and_on_change_is_checked():
    def run(width, **options):
        model = nn.Linear(8, width)
        job = Elastic("job", model, torch.optim.SGD(model.parameters()), slots=1, **options)
        return list(job.run(lambda *key: model(samples(*key)).sum()))

    run(1, steps=2)
    with pytest.raises(gradwire.Error, match=r"weight was \[1, 8\], and is \[2, 8\].*restart.$"):
        run(2, steps=4, **CONTINUE)
    with pytest.raises(gradwire.Error, match="'again' is not one of: error, restart, continue"):
        run(2, steps=4, on_change="again")


def test_every_resume_is_announced(capfd):
    train(FIRST.but(steps=10))
    assert "resumes" not in capfd.readouterr().err
    train(FIRST)
    assert "job=job resumes after step 10, from its checkpoint" in capfd.readouterr().err
    train(FIRST)
    assert "job=job has succeeded without this worker" in capfd.readouterr().err


def test_settings_that_were_edited_between_two_runs_of_one_elastic_are_not_undone():
    training = Training(FIRST)
    job = Elastic("job", training.model, training.optimizer, steps=9, slots=1)
    for _ in job.run(training.loss_of):
        break
    training.optimizer.param_groups[0]["lr"] = 1.0
    with pytest.raises(gradwire.Error, match="settings were changed since the last `run`"):
        next(job.run(training.loss_of))


def diverge(bad_step, skips=False):
    torch.manual_seed(0)
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    job = Elastic("job", model, optimizer, steps=20, slots=2, settings={"checkpoint.every": 5})

    def loss_of(step, slot):
        return model(samples(step, slot)).square().mean() * (math.nan if step == bad_step else 1)

    for _ in job.run(loss_of):
        if math.isfinite(job.loss) or not skips:
            optimizer.step()
    return job.digest


@pytest.mark.parametrize(("bad_step", "saved"), [(11, 10), (15, 10), (20, 15)])
def test_weights_that_are_not_finite_are_never_saved_and_never_succeed(cluster, bad_step, saved):
    for _ in range(2):
        with pytest.raises(gradwire.Error, match=f"weight is not finite after step {bad_step}"):
            diverge(bad_step)
        found = wait_until(lambda: (now := status(cluster))["state"] != "running" and now)
        assert (found["state"], found["checkpoint_step"]) == ("failed", saved)
    output = cluster.state / "jobs/job"
    assert not (output / "final").exists()
    for file in output.glob("step-*/*.safetensors"):
        assert all(each.isfinite().all() for each in safetensors.torch.load_file(file).values())
    assert diverge(None) == status(cluster)["digest"]


def test_a_step_that_is_not_finite_may_be_skipped(cluster):
    assert diverge(11, skips=True) == status(cluster)["digest"]
    lines = (cluster.state / "jobs/job/metrics.jsonl").read_text().splitlines()
    assert json.loads(lines[10])["loss"] is None
