"""Elastic with local steps."""

import json
import shutil
import signal
from collections import Counter
from contextlib import closing

import pytest
import torch
from cluster import ROOT
from jobs import command, wait_until
from programs import Programs, needs_plain_build
from round_cases import STEPS, Dies, Slow, loss_on, new_model, plain, train
from torch import nn

import gradwire
from gradwire.torch import Elastic

pytestmark = [needs_plain_build, pytest.mark.usefixtures("here")]


@pytest.fixture
def programs(cluster):
    with closing(Programs(cluster, "round_cases", "torch._dynamo")) as started:
        yield started


def status_of(cluster, name):
    return command(cluster, "status", name, "--json").result


def without_weights(result):
    assert not isinstance(result, Exception), result
    return {key: value for key, value in result.items() if key != "weights"}


def assert_near_plain(found, kind, tolerance):
    weights, losses = plain(kind)
    for name, expected in weights.items():
        torch.testing.assert_close(
            torch.from_numpy(found["weights"][name]), expected, rtol=0, atol=tolerance
        )
    assert found["losses"] == pytest.approx(losses, rel=tolerance)


@pytest.mark.parametrize(("kind", "tolerance"), [("adamw", 1e-5), ("sgd", 1e-5), ("muon", 5e-3)])
def test_an_unchanged_loop_follows_plain_pytorch(cluster, kind, tolerance):
    """PyTorch's Muon rounds to bf16, which makes much of a small difference."""
    found = train("job", kind)
    assert_near_plain(found, kind, tolerance)
    model = new_model().eval()
    model.load_state_dict({name: torch.from_numpy(each) for name, each in found["weights"].items()})
    assert (found["epoch"], found["scores"][1]) == (
        STEPS,
        pytest.approx(model(torch.ones(2, 8)).mean().item()),
    )
    lines = list(
        map(json.loads, (cluster.state / "jobs/job/metrics.jsonl").read_text().splitlines())
    )
    assert [line["step"] for line in lines] == [4, 8, 12, 14]
    assert json.dumps(lines[-1]).count('"norm"') == 1


def test_after_the_commit_the_body_sees_the_slots_mean_gradient_norm():
    model, norms = new_model(), []
    for slot in range(4):
        model.zero_grad()
        loss, weight = loss_on(model, 1, slot)
        loss.backward()
        norms += [nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()] * weight
    assert train("job")["norms"][0] == pytest.approx(sum(norms) / len(norms), rel=1e-5)


def test_one_digest_comes_of_any_workers_and_of_a_resume(cluster, programs):
    alone = without_weights(train("alone", codec="int8"))
    for count in (2, 3, 4):
        options = {"codec": "int8", "settings": {"workers.min": count}}
        workers = [programs.start(train, f"job-{count}", **options) for _ in range(count)]
        assert [without_weights(each.result()) for each in workers] == [alone] * count
    left = train("resumed", codec="int8", after=lambda job, step: step == 11)
    assert (left["digest"], left["epoch"], status_of(cluster, "resumed")["checkpoint_step"]) == (
        None,
        8,
        8,
    )
    assert without_weights(train("resumed", codec="int8")) == alone


@pytest.mark.parametrize("deadly_slot", [1, 3])
def test_a_kill_in_mid_round_costs_only_the_lost_slots(programs, tmp_path, deadly_slot):
    log, options = tmp_path / "log", {"codec": "int8", "settings": {"workers.min": 2}}
    alone = without_weights(train("alone", codec="int8"))
    workers = [
        programs.start(train, "job", before=Dies(log, deadly_slot), **options) for _ in range(2)
    ]
    wait_until(lambda: not all(each.process.is_alive() for each in workers), 90)
    workers.append(programs.start(train, "job", before=Dies(log, deadly_slot), **options))
    survivors = [each for each in workers if each.process.is_alive()]
    assert [without_weights(each.result()) for each in survivors] == [alone] * 2
    counts = Counter(log.read_text().split())
    kept = [
        f"{step}/{slot}" for step in (5, 6, 7, 8) for slot in (3 - deadly_slot, 4 - deadly_slot)
    ]
    assert [counts[each] for each in kept] == [1] * 8


def test_a_newcomer_replays_rounds_and_a_drained_worker_leaves_in_the_middle_of_one(
    cluster, programs, tmp_path
):
    gate = tmp_path / "gate"
    options = {"steps": 400, "local_steps": 10, "codec": "int4", "before": Slow(gate)}
    alone = without_weights(train("alone", **options))
    gate.touch()
    first = programs.start(train, "job", **options)
    wait_until(lambda: status_of(cluster, "job").get("step", 0) >= 10, 60)
    second = programs.start(train, "job", **options)
    wait_until(lambda: status_of(cluster, "job")["workers"] == 2, 60)
    first.send_signal(signal.SIGTERM)
    assert first.exit_code() == 143
    gate.unlink()
    assert without_weights(second.result()) == alone
    assert not any(event.get("steps_lost") for event in status_of(cluster, "job")["events"])


def test_stop_ends_the_job_with_its_round(cluster):
    found = train("job", after=lambda job, step: step == 6 and job.stop())
    assert (found["epoch"], status_of(cluster, "job")["steps"]) == (6, 8)
    assert found["digest"] == train("shorter", steps=8)["digest"]


def test_a_job_goes_on_with_other_local_steps_only_if_told_to():
    train("job", steps=6, local_steps=1)
    with pytest.raises(gradwire.Error, match=r"train\.local_steps was 1, and is 4"):
        train("job")
    assert len(train("job", on_change="continue")["losses"]) == STEPS
    with pytest.raises(gradwire.Error, match=r"outer\.lr was 0\.7, and is 1"):
        train("job", steps=20, settings={"outer.lr": 1})
    assert train("job", steps=20, local_steps=1, on_change="continue")["epoch"] == 20


def test_a_state_of_format_4_goes_on_with_its_outer_momentum(cluster):
    shutil.copytree(ROOT / "tests/fixtures/rounds-4", cluster.state / "jobs/rounds")
    assert_near_plain(train("rounds"), "adamw", 1e-4)
    assert status_of(cluster, "rounds")["resumed_step"] == 8


class Counting(torch.optim.SGD):
    """It keeps what nobody has told Gradwire about, and never changes a weight."""

    def __init__(self, parameters, extra=None):
        super().__init__(parameters, lr=0.1)
        self.extra = extra

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                state = self.state[parameter]
                state["total"] = state.get("total", 0) + parameter.grad
                state["calls"] = state.get("calls", 0) + 1
                if self.extra is not None:
                    state["extra"] = self.extra


def run_small(make_optimizer, state=None, **options):
    """A slot's gradient is its number."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = make_optimizer(list(model.parameters()))
    job = Elastic(
        "small", model, optimizer, steps=6, slots=4, state=state, **{"local_steps": 3} | options
    )
    for _ in job.run(lambda _, slot: slot * model.weight.sum()):
        optimizer.step()
    return optimizer.state[model.weight]


def test_state_that_we_do_not_know_is_averaged():
    assert run_small(Counting) == {"total": 6 * 1.5, "calls": 6}


@pytest.mark.parametrize(
    "name", ["RMSprop", "Adagrad", "Adadelta", "Adamax", "NAdam", "Adafactor", "ASGD"]
)
def test_pytorchs_other_optimizers_are_carried_over(name):
    state = run_small(getattr(torch.optim, name), codec="int8")
    assert state["step"] == 6
    assert all(each.isfinite().all() for each in state.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"make_optimizer": lambda p: Counting(p, [1])}, "optimizer's extra for weight .* a list"),
        ({"make_optimizer": lambda p: Counting(p, torch.ones(1).byte())}, "tensor of torch.uint8"),
        ({"make_optimizer": torch.optim.LBFGS}, "trial step .*closure"),
        ({"state": {"scaler": torch.amp.GradScaler("cpu")}}, r"state\[scaler\], a GradScaler"),
        ({"local_steps": 0}, "local_steps must be from 1"),
        ({"local_steps": 2.5}, "local_steps must be a whole number"),
        ({"settings": {"outer.lr": "fast"}}, r"outer\.lr must be a number"),
        ({"settings": {"outer.momentum": 1}}, r"outer\.momentum"),
        ({"settings": {"train.local_steps": 2}}, "has an argument of its own"),
    ],
)
def test_what_cannot_be_carried_over_is_refused_by_name(options, message):
    with pytest.raises(gradwire.Error, match=message):
        run_small(**{"make_optimizer": Counting} | options)


def test_a_parameter_that_the_loop_freezes_is_not_moved_by_the_outer_momentum():
    model = new_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    job = Elastic("job", model, optimizer, steps=8, slots=2, local_steps=2)
    for step in job.run(lambda step, slot: loss_on(model, step, slot)):
        optimizer.step()
        if step == 4 and not job.is_local:
            then = [each.clone() for each in (model[0].weight, model[3].weight)]
            model[0].requires_grad_(False)
    assert (model[0].weight.equal(then[0]), model[3].weight.equal(then[1])) == (True, False)


def test_a_break_after_stop_is_refused_in_a_local_step_and_works_after_it(cluster):
    def stop_at_three(name, is_guarded):
        model = new_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        job = Elastic(name, model, optimizer, steps=8, slots=2, local_steps=4)
        for step in job.run(lambda step, slot: loss_on(model, step, slot)):
            optimizer.step()
            if step == 3 and not (is_guarded and job.is_local):
                job.stop()
                break
        return job.digest

    with pytest.raises(gradwire.Error, match=r"if not job\.is_local"):
        stop_at_three("unguarded", False)
    assert stop_at_three("guarded", True) == status_of(cluster, "guarded")["digest"]
