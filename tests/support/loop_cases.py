"""Elastic programs that use loaders, evaluations, logs and stops. Each runs in its own process."""

import dataclasses
import math
import multiprocessing
import os
import random
import signal
import time
import types
import warnings

import numpy
import torch
import torch._dynamo  # which an optimizer would import in every forked process
from torch import nn
from torch.utils.data import DataLoader, Dataset

from gradwire.torch import Elastic

SLOTS = 4
SAMPLES = 43  # in batches of 5: two whole steps, and one with a short batch and three empty slots


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def pause_while(gate):
    if gate and gate.exists():
        time.sleep(0.05)


class Numbered(Dataset):
    """Its augmentation draws from all three generators."""

    def __init__(self, count=SAMPLES):
        self.x = torch.randn(count, 3, generator=torch.Generator().manual_seed(count))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.rand(()) + random.random() + numpy.random.rand()
        return index, self.x[index] + 0.1 * noise


def loading(name, epochs=4, loader_workers=0, gate=None, dies_at=None):
    """The gradient of `seen` counts each sample of the step, divided by their number."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.2), nn.Linear(8, 1))
    model.seen = nn.Parameter(torch.zeros(SAMPLES))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    job = Elastic(name, model, optimizer, epochs=epochs, slots=SLOTS)
    # A fork server starts the loader's workers, which would import PyTorch again in each epoch.
    workers = {"num_workers": loader_workers, "persistent_workers": loader_workers > 0}
    loader = job.loader(Numbered(), 5, **workers)

    def loss_of(step, slot):
        indices, x = loader(step, slot)
        return model(x).square().mean() + model.seen[indices].mean()

    shares = {}
    for step in job.run(loss_of):
        shares[step] = model.seen.grad.tolist()
        optimizer.step()
        if step == dies_at:
            die()
        pause_while(gate)
    return {"digest": job.digest, "shares": shares}


def curriculum(name, is_persistent):
    """Returns the level of each step's samples, which rises within the epochs of 4 steps."""
    multiprocessing.set_start_method("fork", force=True)  # as in a script, for its loaders
    model, lesson = nn.Linear(1, 1, bias=False), types.SimpleNamespace(level=0)

    class Lessons(Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return torch.tensor([float(lesson.level)])

    optimizer = torch.optim.SGD(model.parameters())
    job = Elastic(name, model, optimizer, epochs=2, slots=2, state={"lesson": lesson})
    loader = job.loader(Lessons(), num_workers=1, persistent_workers=is_persistent)
    levels = []
    for step in job.run(lambda step, slot: model(loader(step, slot)).sum()):
        levels.append(model.weight.grad.item())
        optimizer.step()
        lesson.level = step // 3
    return levels


@dataclasses.dataclass
class Record:
    bad_checks: int = 0


def held_out():
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(203, 3, generator=generator)
    return x, x.sum(1, keepdim=True) + torch.randn(203, 1, generator=generator)


def validating(
    name,
    steps=400,
    patience=2,
    gate=None,
    dies_at=None,
    dies_if_leader_at=None,
    breaks=False,
    on_change="error",
    delay=0.0,
):
    """Stops once `patience` validations, one every 5 steps, have found no better loss."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.002)
    record, step, measured = Record(), 0, []
    state = {"best": math.inf, "record": record}
    options = {"state": state, "config": {"patience": patience}, "on_change": on_change}
    job = Elastic(name, model, optimizer, steps=steps, slots=SLOTS, **options)
    validation = DataLoader(list(zip(*held_out(), strict=True)), batch_size=10)

    def loss_of(step, slot):
        x = torch.randn(8, 3)
        return (model(x) - x.sum(1, keepdim=True)).square().mean()

    def measure(batch):
        if step == dies_at:
            die()
        time.sleep(delay)
        measured.append(step)
        error = model(batch[0]) - batch[1]
        return {"squared": error.square().mean(), "absolute": error.abs().mean()}

    led, results = [], {}
    for step in job.run(loss_of):
        optimizer.step()
        led += [step] * job.is_leader
        if step == dies_if_leader_at and job.is_leader:
            die()
        pause_while(gate)
        if step % 5:
            continue
        results[step] = result = job.evaluate(measure, validation)
        job.log({"error/absolute": result["absolute"]}, val_loss=result["squared"])
        record.bad_checks = 0 if result["squared"] < job.state["best"] else record.bad_checks + 1
        job.state["best"] = min(job.state["best"], result["squared"])
        if record.bad_checks >= patience:
            job.stop()
            if breaks:
                break
    x, y = held_out()
    whole = (model.eval()(x) - y).double().square().mean().item()
    return {
        "digest": job.digest,
        "results": results,
        "best": job.state["best"],
        "led": led,
        "leads": job.is_leader,
        "measured": measured,
        "whole": whole,
    }


def counting(name, steps=40):
    torch.manual_seed(0)
    model = nn.Linear(3, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.9)
    job = Elastic(name, model, optimizer, steps=steps, slots=2, state={"scheduler": scheduler})
    return job, optimizer, scheduler, lambda *_: model(torch.randn(4, 3)).square().mean()


def leaving(name, after=None, between=None, gate=None):
    """Breaks after the whole of one step, or between its two updates."""
    job, optimizer, scheduler, loss_of = counting(name)
    applied, leaves_at = [], {"after": lambda: after, "between": lambda: between}
    with warnings.catch_warnings(record=True) as caught:
        for step in job.run(loss_of):
            applied.append(step)
            optimizer.step()
            if step == leaves_at["between"]():
                break
            scheduler.step()
            if step == leaves_at["after"]():
                break
            pause_while(gate)
    return {"digest": job.digest, "applied": applied, "warnings": [str(w.message) for w in caught]}


def stopping_alone(name, flag, is_watching):
    """Only a worker that `is_watching` sees that the job is to stop."""
    job, optimizer, scheduler, loss_of = counting(name, steps=100_000)
    should_stop = flag.exists if is_watching else bool
    for _ in job.run(loss_of):
        optimizer.step()
        scheduler.step()
        time.sleep(0.01)
        if should_stop():
            job.stop()
    return job.digest
