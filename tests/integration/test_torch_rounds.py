"""Elastic with local steps."""

import json
import math
import shutil
import signal
from collections import Counter
from contextlib import closing
from functools import partial

import pytest
import torch
from cluster import ROOT
from jobs import command, wait_until
from programs import Programs, needs_plain_build
from round_cases import STEPS, Dies, Slow, decay_by_hand, loss_on, new_model, plain, train
from safetensors.torch import load_file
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
    options = {"steps": 400, "local_steps": 7, "codec": "int4", "before": Slow(gate)}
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
    assert (found["epoch"], status_of(cluster, "job")["steps"]) == (8, 8)
    assert found["digest"] == train("shorter", steps=8)["digest"]
    assert without_weights(train("job", steps=16)) == without_weights(train("longer", steps=16))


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


def run_body(body, name="job", loss_of=loss_on, **options):
    """`body(job, model, optimizer, step)` is the loop's."""
    model = new_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, weight_decay=0.1)
    job = Elastic(name, model, optimizer, **{"steps": 8, "slots": 2, "local_steps": 4} | options)
    for step in job.run(lambda step, slot: loss_of(model, step, slot)):
        body(job, model, optimizer, step)
    return job.digest, model.state_dict()


@pytest.mark.parametrize(("is_guarded", "decays"), [(True, False), (True, True), (False, False)])
def test_weights_that_the_body_puts_back_as_it_stops_are_the_result(cluster, is_guarded, decays):
    best = new_model().state_dict()

    def body(job, model, optimizer, step):
        optimizer.step()
        if decays:
            decay_by_hand(model)
        if step == 6 and not (is_guarded and job.is_local):
            model.load_state_dict(best)
            job.stop()

    run_body(body)
    final = load_file(cluster.state / "jobs/job/final/model.safetensors")
    torch.testing.assert_close(final, best, rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("is_guarded", [True, False])
def test_evaluate_sees_weights_that_are_swapped_in_for_it(is_guarded):
    scores = []

    def body(job, model, optimizer, step):
        optimizer.step()
        if step == 8 and not (is_guarded and job.is_local):
            own = model[3].bias.data.clone()
            model[3].bias.data.fill_(7)
            score = job.evaluate(lambda _: model[3].bias.sum(), [torch.ones(1)])
            scores.extend([] if job.is_local else [score])
            model[3].bias.data.copy_(own)

    digest, _ = run_body(body)
    assert scores == [7]
    assert digest == run_body(lambda _, __, optimizer, ___: optimizer.step(), "plain")[0]


def test_a_write_that_the_local_steps_have_made_counts_once_wherever_it_stands():
    def body(looks_first, job, model, optimizer, _):
        if looks_first:
            assert job.is_local in (True, False)
        optimizer.step()
        decay_by_hand(model)

    first, last = (run_body(partial(body, each), f"job-{int(each)}") for each in (True, False))
    assert first[0] == last[0]


def test_a_constraint_holds_in_the_result_if_it_is_applied_again_after_the_commit():
    def body(job, model, optimizer, _):
        optimizer.step()
        model[0].weight.data.clamp_(-0.125, 0.125)
        if not job.is_local:
            model[0].weight.data.clamp_(-0.125, 0.125)

    assert run_body(body)[1]["0.weight"].abs().max() == 0.125


def test_a_body_that_trains_only_after_the_commit_is_refused():
    with pytest.raises(gradwire.Error, match="The local steps are the ones that train"):
        run_body(lambda job, _, optimizer, __: job.is_local or optimizer.step())


def test_a_slot_without_samples_has_zeros_for_its_loss_and_gradients_and_does_not_move():
    seen = []

    def loss_of(model, step, slot):
        return loss_on(model, step, slot)[0], int((step, slot) != (3, 1))

    def body(job, model, optimizer, step):
        before = model[0].weight.clone()
        optimizer.step()
        if step == 3 and job.is_local:
            norm = model[0].weight.grad.norm().item()
            seen.append((job.loss > 0, norm > 0, not model[0].weight.equal(before)))
            assert math.isfinite(job.loss)

    run_body(body, loss_of=loss_of)
    assert seen == [(True, True, True), (False, False, False)]


def test_evaluating_one_rounds_weights_at_several_steps_gets_a_warning():
    def body(job, model, optimizer, _):
        optimizer.step()
        job.evaluate(lambda x: model(x).mean(), [torch.ones(2, 8)])

    with pytest.warns(RuntimeWarning, match="several steps of one round"):
        run_body(body)
