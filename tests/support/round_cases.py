"""Elastic programs with local steps."""

import os
import signal
import time

import torch
from jobs import wait_until
from plain_rounds import train_in_rounds
from torch import nn

import gradwire.torch

STEPS, SLOTS, LOCAL_STEPS = 14, 4, 4

OPTIMIZERS = {
    "adamw": lambda model: [
        torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4, weight_decay=0.1)
    ],
    "sgd": lambda model: [torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)],
    "muon": lambda model: [
        torch.optim.Muon([model[0].weight], 0.02),
        torch.optim.Adam(list(model.parameters())[1:], 0.01, eps=1e-4),
    ],
}


def new_model():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    return nn.Sequential(nn.Linear(8, 40), nn.Tanh(), nn.BatchNorm1d(40), nn.Linear(40, 1))


def loss_on(model, step, slot):
    x = torch.randn(
        4 + slot + step % 3, 8, generator=torch.Generator().manual_seed(100 * step + slot)
    )
    return nn.functional.mse_loss(model(x), x.norm(dim=1, keepdim=True)), len(x)


def rate_factor(done):
    return 1 / (1 + 0.1 * done)


def decay_by_hand(model):
    with torch.no_grad():
        model[3].bias.mul_(0.9)


def plain(kind):
    """Returns the final state, and each step's loss."""
    model = new_model()
    optimizers = OPTIMIZERS[kind](model)
    rate = optimizers[0].param_groups[0]["lr"]

    def take_step(step, slot):
        loss, weight = loss_on(model, step, slot)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizers[0].param_groups[0]["lr"] = rate * rate_factor(step - 1)
        for optimizer in optimizers:
            optimizer.step()
        decay_by_hand(model)
        return loss.item(), weight

    outer = 0.7, 0.8 if kind == "muon" else 0.9
    losses = train_in_rounds(model, optimizers, take_step, STEPS, SLOTS, LOCAL_STEPS, outer)
    return model.state_dict(), [loss for loss, _ in losses]


def train(name, kind="adamw", *, steps=STEPS, before=None, after=None, **options):
    """A loop as people write it without local steps. It is left if `after(job, step)` is true."""
    model = new_model()
    optimizer, *others = OPTIMIZERS[kind](model)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_factor)
    state = {
        "losses": [],
        "norms": [],
        "scores": [],
    }
    state |= {"other": others[0]} if others else {}
    job = gradwire.torch.Elastic(
        name,
        model,
        optimizer,
        steps=steps,
        slots=SLOTS,
        state=state,
        **{"local_steps": LOCAL_STEPS} | options,
    )

    def loss_of(step, slot):
        if before:
            before(step, slot)
        return loss_on(model, step, slot)

    for step in job.run(loss_of):
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        for each in others:
            each.step()
        decay_by_hand(model)
        scheduler.step()
        job.state["losses"].append(job.loss)
        job.state["norms"].append(float(norm))
        job.log(norm=norm)
        if step % 7 == 0:
            job.state["scores"].append(
                job.evaluate(lambda x: model(x).mean(), [torch.ones(2, 8)] * 5)
            )
        if after and after(job, step):
            break
    weights = {name: each.numpy() for name, each in model.state_dict().items()}
    return {"digest": job.digest, "weights": weights, "epoch": scheduler.last_epoch} | {
        key: state[key] for key in ("losses", "norms", "scores")
    }


class Dies:
    """The first worker to reach step 7 of the deadly slot is killed, while the other is in step 6.

    `log` gets a line for each local step of that round that is begun.
    """

    def __init__(self, log, deadly_slot):
        self.log, self.died, self.deadly_slot = log, log.with_suffix(".died"), deadly_slot

    def __call__(self, step, slot):
        if not 5 <= step <= 8:
            return
        with self.log.open("a") as lines:
            print(f"{step}/{slot}", file=lines)
        if self.died.exists() or slot % 2 == 0:
            return
        if (step, slot) == (7, self.deadly_slot):
            wait_until(lambda: f"6/{4 - slot}" in self.log.read_text(), 60)
            self.died.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if step == 6 and slot != self.deadly_slot:
            wait_until(self.died.exists, 60)
            time.sleep(1)  # for the coordinator to call the round off


class Slow:
    """Holds each local step up while a file exists."""

    def __init__(self, gate):
        self.gate = gate

    def __call__(self, step, slot):
        if self.gate.exists():
            time.sleep(0.02)
