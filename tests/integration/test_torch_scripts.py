"""Whole scripts, written as users write them, that are edited, interrupted or run again.

A script takes `loop`, which is either an elastic job or the same steps in plain PyTorch.
"""

import argparse
import copy
import functools
import itertools
import math
import os
import random
import signal
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from jobs import command, wait_until
from programs import needs_plain_build
from rerun_cases import samples
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler, swa_utils

import gradwire
from gradwire.torch import Elastic

pytestmark = [needs_plain_build, pytest.mark.usefixtures("here")]

STEPS = 12


def elastic(name="job", stop=None, **options):
    """After the step `stop`, the worker gets a SIGTERM."""

    def loop(model, optimizer, loss_of, steps=STEPS, stage="", **more):
        settings = {"checkpoint.every": 4}
        job = Elastic(
            name + stage,
            model,
            optimizer,
            steps=steps,
            slots=2,
            settings=settings,
            **more,
            **options,
        )
        for step in job.run(loss_of):
            if step == stop:
                os.kill(os.getpid(), signal.SIGTERM)
            yield step

    return loop


def plain(model, optimizer, loss_of, steps=STEPS, stage="", state=None):
    modules = [model, *(each for each in (state or {}).values() if isinstance(each, nn.Module))]
    for step in range(1, steps + 1):
        for module in modules:
            module.zero_grad()
        for slot in range(2):
            (loss_of(step, slot) / 2).backward()
        yield step


def network(*middle, seed=0):
    torch.seed() if seed is None else torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 8), *middle, nn.Tanh(), nn.Linear(8, 1))


def error_on(model, x):
    return (model(x) - x.sum(1, keepdim=True)).square().mean()


def usual_loss(model):
    return lambda step, slot: error_on(model, samples(step, slot))


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)


def interrupt(script, **arguments):
    with pytest.raises(SystemExit):
        script(elastic(stop=6), **arguments)


def refusal(script, **arguments):
    with pytest.raises(gradwire.Error) as raised:
        script(elastic(), **arguments)
    return str(raised.value)


# Edits


def set_rate(optimizer, step, config):
    if step > config.warmup:
        return
    for group in optimizer.param_groups:
        group["lr"] = config.base * step / config.warmup


def rate_in_a_helper(loop, base=0.01, warmup=4, log_every=5):
    config = argparse.Namespace(base=base, warmup=warmup, log_every=log_every)
    model = network()
    optimizer, logs = Adam(model.parameters()), {}
    for step in loop(model, optimizer, usual_loss(model)):
        set_rate(optimizer, step, config)
        optimizer.step()
        if step % config.log_every == 0:
            logs["norm"] = nn.utils.clip_grad_norm_(model.parameters(), math.inf)
            logs["lr"] = optimizer.param_groups[0]["lr"]
            logs["error"] = error_on(model, samples(0, log_every)).detach().sqrt_()
    return weights(model)


def rate_in_loss_of(loop, base=0.01):
    model, config = network(), SimpleNamespace(base=base, warmup=4)
    optimizer = Adam(model.parameters())

    def loss_of(step, slot):
        set_rate(optimizer, step, config)
        return error_on(model, samples(step, slot))

    for _ in loop(model, optimizer, loss_of):
        optimizer.step()
    return weights(model)


def rate_from_a_table(loop, last=0.0):
    model, table = network(), np.linspace(0.05, last, STEPS + 1)
    optimizer = Adam(model.parameters())
    group = optimizer.param_groups[0]
    for step in loop(model, optimizer, usual_loss(model)):
        group["lr"] = float(table[step])
        optimizer.step()
    return weights(model)


def milestones(loop, drops=(9,), frozen_at=8):
    model = network()
    optimizer = Adam(model.parameters(), 0.01)
    for step in loop(model, optimizer, usual_loss(model)):
        optimizer.step()
        if step == frozen_at:
            model[0].requires_grad_(False)
        if step not in drops:
            continue
        for group in optimizer.param_groups:
            group["lr"] *= 0.1
    return weights(model)


def late_decay(loop, start=11):
    model = network()
    optimizer = Adam(model.parameters(), 0.01)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5 if epoch == start else 1)
    for _ in loop(model, optimizer, usual_loss(model)):
        optimizer.step()
        scheduler.step()
    return weights(model)


def average(loop, decay=0.5, is_in_state=True):
    model = network()
    optimizer = Adam(model.parameters(), 0.01)
    mean = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(decay))
    for _ in loop(model, optimizer, usual_loss(model), state={"mean": mean} if is_in_state else {}):
        optimizer.step()
        mean.update_parameters(model)
    return weights(mean)


def with_a_seed(loop, seed=20240101):
    model = network(seed=seed)
    optimizer = Adam(model.parameters(), 0.01)
    for _ in loop(model, optimizer, usual_loss(model)):
        optimizer.step()
    return weights(model)


def late_loss(loop, beta=1.0, size=8, log_every=5, shrink=0.99):
    model, data = network(), [samples(index, 0) for index in range(size)]
    optimizer, logs = Adam(model.parameters(), 0.01), []

    def loss_of(step, slot):
        loss = error_on(model, data[(2 * step + slot) % len(data)])
        if step % log_every == 0:
            logs.append(loss.item())
        return loss + beta * (step > 3) * model[0].weight.square().sum()

    for _ in loop(model, optimizer, loss_of):
        optimizer.step()
        for parameter in model.parameters():
            parameter.data.mul_(shrink)
    return weights(model)


def tallying(loop, log_every=5):
    """Its counts are only for the log, and its rate is made anew in each step."""
    model, seen, best = network(), 0, math.inf
    optimizer, model.updates = SGD(model.parameters()), 0
    for step in loop(model, optimizer, usual_loss(model)):
        rate = 0.02
        rate /= step
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        seen, model.updates = seen + 32, model.updates + 1
        if (error := error_on(model, samples(0, 0)).item()) < best:
            best = error
        if step % log_every == 0:
            rate = round(rate, 3)
            print(rate, seen, best)
    return weights(model)


@pytest.mark.parametrize(
    ("script", "edit", "words"),
    [
        (rate_in_a_helper, {"base": 0.1}, "config.base, which the loop uses, was 0.01, and is 0.1"),
        (rate_in_a_helper, {"warmup": 9}, "config.warmup, which the loop uses, was 4, and is 9"),
        (rate_in_loss_of, {"base": 0.1}, "config.base, which the loop uses, was 0.01"),
        (rate_from_a_table, {"last": 0.01}, "table, which the loop uses, has changed"),
        (milestones, {"drops": (10,)}, "drops, which the loop uses, has changed"),
        (milestones, {"frozen_at": 2}, "frozen_at, which the loop uses, was 8, and is 2"),
        (late_decay, {"start": 10}, "the schedule of the scheduler from epoch 8 to 11"),
        (average, {"decay": 0.9}, "decay in state[mean].multi_avg_fn was 0.5, and is 0.9"),
        (with_a_seed, {"seed": 20240102}, "seed was 20240101, and is 20240102"),
    ],
)
def test_an_edit_is_named_and_the_unchanged_script_goes_on(script, edit, words):
    interrupt(script)
    assert words in refusal(script, **edit)
    assert_close(script(elastic()), script(plain))
    assert words in refusal(script, **edit)
    assert_close(script(elastic(on_change="restart"), **edit), script(plain, **edit))


def test_a_finished_job_is_not_handed_out_for_another_late_loss_or_update():
    assert_close(late_loss(elastic()), late_loss(plain))
    assert "beta, which loss_of uses, was 1.0, and is 9.0" in refusal(late_loss, beta=9.0)
    assert "the size of data, which loss_of uses, was 8" in refusal(late_loss, size=20)
    assert "shrink, which the loop's update uses, was 0.99" in refusal(late_loss, shrink=0.9)


@pytest.mark.parametrize("script", [rate_in_a_helper, late_loss, tallying])
def test_a_logging_interval_is_no_change(script):
    interrupt(script)
    found = script(elastic(), log_every=3)
    assert torch.equal(script(elastic(), log_every=2), found)


def test_a_print_or_another_name_for_a_variable_is_no_change():
    def with_a_print(loop, seed=20240101):
        net = network(seed=seed)
        adam = Adam(net.parameters(), 0.01)
        for number in loop(net, adam, usual_loss(net)):
            adam.step()
            if number % 2 == 0:
                print(f"step {number}", error_on(net, samples(0, 0)))
        return weights(net)

    assert torch.equal(with_a_seed(elastic()), with_a_print(elastic()))


# Buffers of a script that is not seeded


def unseeded(loop, make):
    model = network(seed=None)
    model.register_buffer("table", make())
    optimizer = Adam(model.parameters(), 0.01)

    def loss_of(step, slot):
        x, table = samples(step, slot), model.table
        return error_on(model, x * table[-8:] if table.is_floating_point() else x[:, table])

    for _ in loop(model, optimizer, loss_of):
        optimizer.step()
    return model.table


@pytest.mark.parametrize(
    "make",
    [
        lambda top: torch.tensor([1, 0.3, 1, 1, 2, 1, 1, top]),
        lambda top: (1 - torch.linspace(1e-4, top, 50)).cumprod(0),
    ],
    ids=["class weights", "noise schedule"],
)
def test_an_edited_constant_is_refused_or_kept(make):
    interrupt(unseeded, make=lambda: make(0.02))
    assert "the buffer table has changed" in refusal(unseeded, make=lambda: make(0.5))
    assert torch.equal(unseeded(elastic(on_change="continue"), lambda: make(0.5)), make(0.5))


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randperm(8),
        lambda: torch.randint(8, (8,)),
        lambda: torch.randn(8),
        lambda: torch.randn(40).sign(),
    ],
    ids=["permutation", "indices", "normal", "signs"],
)
def test_a_random_buffer_is_the_job_s(make):
    first = make()
    interrupt(unseeded, make=first.clone)
    assert torch.equal(unseeded(elastic(), make), first)


# Two jobs in one script


def two_stages(loop, first_steps=4, seed=0, stops_between=False):
    model = network(seed=seed)
    random.seed(0)
    np.random.seed(0)
    optimizer = Adam(model.parameters(), 0.01)
    for _ in loop(model, optimizer, usual_loss(model), steps=first_steps, stage="-first"):
        optimizer.step()
    if stops_between:
        return None
    model[-1], shift = nn.Linear(8, 1), random.random() + np.random.rand()
    optimizer = Adam(model.parameters(), 0.01)
    for _ in loop(model, optimizer, lambda *key: error_on(model, samples(*key) + shift)):
        optimizer.step()
    return weights(model)


def test_a_second_job_does_not_depend_on_who_trained_the_first():
    whole = two_stages(elastic("whole"))
    assert_close(whole, two_stages(plain))
    two_stages(elastic(), stops_between=True)
    assert torch.equal(two_stages(elastic()), whole)
    assert torch.equal(two_stages(elastic()), whole)


@pytest.mark.parametrize("seed", [0, None])
def test_a_longer_first_job_is_a_change_to_the_second(seed):
    assert torch.equal(two_stages(elastic(), seed=seed), two_stages(elastic(), seed=seed))
    assert "the digest of job job-first" in refusal(two_stages, first_steps=6, seed=seed)


# on_change="continue"


def scheduled(loop, kind, lr=0.1, weight_decay=0.0):
    model = network()
    optimizer = AdamW(model[2].parameters(), lr, weight_decay=weight_decay)
    state = {}
    if kind == "plateau":
        state["warmup"] = lr_scheduler.LinearLR(optimizer, 0.5, total_iters=2)
        state["plateau"] = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
    elif kind != "added group":
        state["restarts"] = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2)
    if kind == "drop":
        state = {"decay": lr_scheduler.ExponentialLR(optimizer, 0.99)}
    rates = []
    for step in loop(model, optimizer, usual_loss(model), state=state):
        rates.append([(group["lr"], group["weight_decay"]) for group in optimizer.param_groups])
        optimizer.step()
        for key, scheduler in state.items():
            scheduler.step(*{"plateau": [1.0], "restarts": [step / 3]}.get(key, []))
        if step == 3 and kind == "drop":
            optimizer.param_groups[0]["lr"] *= 0.1
        if step == 3 and kind == "added group":
            optimizer.add_param_group({"params": model[0].weight})
            optimizer.add_param_group({"params": model[0].bias, "lr": 0.5})
    return rates


@pytest.mark.parametrize(
    ("kind", "edit"),
    [
        ("plateau", {"weight_decay": 0.1}),
        ("fractional epochs", {"weight_decay": 0.1}),
        ("drop", {"weight_decay": 0.1}),
        ("added group", {"lr": 0.001}),
    ],
)
def test_continue_gives_the_rates_of_the_edited_script(kind, edit):
    interrupt(scheduled, kind=kind)
    found = scheduled(elastic(on_change="continue"), kind, **edit)
    assert 4 <= len(found) <= 6
    np.testing.assert_allclose(found, scheduled(plain, kind, **edit)[-len(found) :])


# Gradients that are left to add up


def updating(loop, is_used, by_hand=False, clears=False):
    model = network()
    optimizer = SGD(model.parameters(), 0.02)
    for step in loop(model, optimizer, usual_loss(model)):
        if is_used(step) and by_hand:
            for parameter in model.parameters():
                parameter.data -= 0.02 * parameter.grad
        elif is_used(step):
            optimizer.step()
        if clears or is_used(step):
            optimizer.zero_grad()
    return weights(model)


class Total:
    def __init__(self, model):
        self.sums = [torch.zeros_like(parameter) for parameter in model.parameters()]

    def state_dict(self):
        return {"sums": self.sums}

    def load_state_dict(self, state):
        self.sums = state["sums"]


def accumulating_in_state(loop):
    model = network()
    optimizer, total = SGD(model.parameters(), 0.02), Total(model)
    for step in loop(model, optimizer, usual_loss(model), state={"total": total}):
        for parameter, kept in zip(model.parameters(), total.sums, strict=True):
            parameter.grad = kept.add_(parameter.grad).clone()
            kept.mul_(step % 3 != 0)
        if step % 3 == 0:
            optimizer.step()
    return weights(model)


def alternating(loop):
    first, second = network(), nn.Linear(1, 1)
    state = {"second": second, "other": SGD(second.parameters(), 0.02)}
    optimizer = SGD(first.parameters(), 0.02)
    for step in loop(first, optimizer, usual_loss(lambda x: second(first(x))), state=state):
        (state["other"] if step % 3 else optimizer).step()
    return weights(first)


def scaled(loop):
    model = network()
    optimizer, scaler = SGD(model.parameters(), 0.02), torch.amp.GradScaler("cpu")

    def loss_of(step, slot):
        return scaler.scale(usual_loss(model)(step, slot) * (1 if step % 2 == 0 else math.inf))

    for _ in loop(model, optimizer, loss_of, state={"scaler": scaler}):
        scaler.step(optimizer)
        scaler.update()
    return weights(model)


# Values outside `state`


def reshuffling(loop):
    model, data, order = network(), samples(0, 0), torch.randperm(16)
    optimizer = SGD(model.parameters(), 0.02)

    def loss_of(step, slot):
        return error_on(model, data[order[slot::8]])

    for step in loop(model, optimizer, loss_of):
        optimizer.step()
        if step % 4 == 0:
            order = torch.randperm(16)


def caching(loop, shuffle):
    model, data, orders = network(), samples(0, 0), {}
    optimizer = SGD(model.parameters(), 0.02)

    def loss_of(step, slot):
        if step // 4 not in orders:
            orders[step // 4] = shuffle(step // 4)
        return error_on(model, data[orders[step // 4][slot::8]])

    for _ in loop(model, optimizer, loss_of):
        optimizer.step()
    return weights(model)


def seeded_order(epoch):
    return torch.randperm(16, generator=torch.Generator().manual_seed(epoch))


def memoizing(loop):
    @functools.cache
    def batch(step):
        return samples(next(numbers), 0)

    model, numbers = network(), itertools.count()
    optimizer = SGD(model.parameters(), 0.02)
    for _ in loop(model, optimizer, lambda step, slot: error_on(model, batch(step)[slot::2])):
        optimizer.step()


class Warmup:
    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = 0.002 * self.count


class SavedWarmup(Warmup):
    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def own_scheduler(loop, is_in_state):
    model = network()
    optimizer = SGD(model.parameters())
    warmup = (SavedWarmup if is_in_state else Warmup)(optimizer)
    for _ in loop(model, optimizer, usual_loss(model), state={"w": warmup} if is_in_state else {}):
        warmup.step()
        optimizer.step()
    return weights(model)


class Counts:
    def __init__(self):
        self.of = {"updates": 0}

    def state_dict(self):
        return self.of

    def load_state_dict(self, state):
        self.of = state


def counting_in_state(loop):
    model, counts = network(), Counts()
    optimizer = SGD(model.parameters())
    for _ in loop(model, optimizer, usual_loss(model), state={"counts": counts}):
        counts.of["updates"] += 1
        optimizer.param_groups[0]["lr"] = 0.002 * counts.of["updates"]
        optimizer.step()
    return weights(model)


def rate_in_a_variable(loop):
    model, rate = network(), 0.1
    optimizer = SGD(model.parameters(), rate)
    for step in loop(model, optimizer, usual_loss(model)):
        optimizer.step()
        if step % 3 == 0:
            rate /= 2
            optimizer.param_groups[0]["lr"] = rate


def rate_from_enumerate(loop):
    model = network()
    optimizer = SGD(model.parameters())
    for index, _ in enumerate(loop(model, optimizer, usual_loss(model))):
        optimizer.param_groups[0]["lr"] = 0.002 * index
        optimizer.step()


def with_a_teacher(loop, every):
    model = network()
    optimizer, teacher = Adam(model.parameters()), copy.deepcopy(model).requires_grad_(False)
    for step in loop(model, optimizer, usual_loss(lambda x: model(x) - teacher(x) / 2)):
        optimizer.step()
        if every == 1:
            for old, new in zip(teacher.parameters(), model.parameters(), strict=True):
                old.lerp_(new.detach(), 0.01)
        elif step % every == 0:
            teacher.load_state_dict(model.state_dict())


class Tempered(nn.Linear):
    """No source that is followed shows what it reads or counts."""

    temperature, calls, patience = 1.0, 0, math.inf

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / self.temperature + (self.calls > self.patience)


def cooling(loop, in_loss_of=False):
    torch.manual_seed(0)
    model = Tempered(8, 1)
    optimizer = SGD(model.parameters(), 0.02)

    def loss_of(step, slot):
        if in_loss_of:
            model.temperature = 1 + step / 10
        return error_on(model, samples(step, slot))

    for step in loop(model, optimizer, loss_of):
        optimizer.step()
        if step % 3 == 0 and not in_loss_of:
            model.temperature = 1 + step / 10
    return model(samples(0, 0)).detach()


def counting_calls(loop):
    model = Tempered(8, 1)
    optimizer, model.patience = SGD(model.parameters(), 0.02), 16
    for _ in loop(model, optimizer, usual_loss(model)):
        optimizer.step()


def bad_validation(loop):
    model = network(nn.BatchNorm1d(8))
    optimizer = SGD(model.parameters(), 0.02)
    for step in loop(model, optimizer, usual_loss(model)):
        optimizer.step()
        if step == 6:
            model(torch.full((4, 8), math.nan))


@pytest.mark.parametrize(
    ("script", "arguments"),
    [
        (updating, {"is_used": lambda step: step not in (1, 2, 3, 9)}),
        (updating, {"is_used": lambda step: step % 2 == 0, "clears": True}),
        (updating, {"is_used": lambda step: True, "by_hand": True}),
        (accumulating_in_state, {}),
        (alternating, {}),
        (scaled, {}),
        (caching, {"shuffle": seeded_order}),
        (own_scheduler, {"is_in_state": True}),
        (counting_in_state, {}),
        (tallying, {}),
        (cooling, {"in_loss_of": True}),
    ],
)
def test_an_honest_script_trains_as_a_plain_loop_through_a_restart(script, arguments):
    interrupt(script, **arguments)
    assert_close(script(elastic(), **arguments), script(plain, **arguments))


@pytest.mark.parametrize(
    ("script", "arguments", "saved", "words"),
    [
        (updating, {"is_used": lambda step: step % 4 == 0}, 4, "micro-batches"),
        (updating, {"is_used": lambda step: step % 2 == 0, "by_hand": True}, 0, "micro-batches"),
        (updating, {"is_used": lambda step: step == 8}, 8, "micro-batches"),
        (reshuffling, {}, 0, "loss_of reads order, which"),
        (own_scheduler, {"is_in_state": False}, 0, "self.count changes from step to step"),
        (rate_in_a_variable, {}, 0, "rate changes from step to step"),
        (rate_from_enumerate, {}, 0, "index changes from step to step"),
        (with_a_teacher, {"every": 1}, 0, "teacher changes from step to step"),
        (with_a_teacher, {"every": 5}, 4, "teacher changes from step to step"),
        (average, {"is_in_state": False}, 0, "mean changes from step to step"),
        (cooling, {}, 0, "loss_of reads model.temperature, which"),
        (counting_calls, {}, 4, "loss_of reads something, such as an attribute of a module"),
        (bad_validation, {}, 4, "1.running_mean is not finite"),
    ],
)
def test_a_broken_rule_fails_the_job(cluster, script, arguments, saved, words):
    assert words in refusal(script, **arguments)

    def ended():
        status = command(cluster, "status", "job", "--json").result
        return status["state"] == "failed" and status

    assert wait_until(ended).get("checkpoint_step", 0) <= saved  # its upload may be cut short


def test_a_cache_that_depends_on_the_order_of_the_calls_is_refused():
    message = refusal(caching, shuffle=lambda _: torch.randperm(16))
    assert "depends on what earlier calls have left in orders" in message
    assert "depends on what earlier calls have left in batch" in refusal(memoizing)
