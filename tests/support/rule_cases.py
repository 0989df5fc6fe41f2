"""Elastic programs that need processes of their own, to test the loop's rules."""

import os
import random
import signal
import subprocess
import time

import numpy
import torch
import torch._dynamo  # which an optimizer would import in every forked process
from rerun_cases import samples
from torch import nn
from torch.utils.data import DataLoader

from gradwire.torch import Elastic


def augment(name, workers):
    model = nn.Linear(8, 1)
    nn.init.zeros_(model.weight)
    nn.init.zeros_(model.bias)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    job = Elastic(name, model, optimizer, steps=8, slots=2, settings={"workers.min": workers})
    drawn = set()

    def loss_of(step, slot):
        drawn.update(factors := (random.random(), numpy.random.rand(), torch.rand(()).item()))
        return (model(samples(step, slot)) - sum(factors)).square().mean()

    for _ in job.run(loss_of):
        optimizer.step()
        model.bias.data += 0.01 * random.random() * numpy.random.rand()
    return job.digest, len(drawn)


def preempt(reach, user, context):
    """SIGTERM comes once step 30 is committed. `user` says who is then reading from a loader."""
    os.setsid()
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    is_early = user != "a new loader in the body"
    options = {"persistent_workers": is_early, "multiprocessing_context": context}
    loader = DataLoader(torch.ones(64, 8), 8, num_workers=2, **options)
    if is_early:
        list(loader)

    def terminate(batches):
        pids = [process.pid for process in batches._workers]
        targets = "0" if reach == "group" else " ".join(map(str, [*pids, os.getpid()]))
        subprocess.run(["sh", "-c", f"kill -TERM {targets}"], check=False)
        time.sleep(0.2)

    def read():
        next(batches := iter(loader))
        terminate(batches)
        assert len(list(batches)) == 7

    def loss_of(step, slot):
        if (user, step, slot) == ("loss_of", 31, 1):
            read()
        return model(samples(step, slot)).square().mean()

    for step in Elastic("job", model, optimizer, steps=5000, slots=2).run(loss_of):
        optimizer.step()
        if step == 30 and user != "loss_of":
            read() if user else terminate(iter(loader))


def lose_a_loader():
    """Without a SIGTERM to the program, that is as fatal as ever."""
    model = nn.Linear(8, 1)
    batches = iter(DataLoader(torch.ones(64, 8), 8, num_workers=1, multiprocessing_context="fork"))
    job = Elastic("job", model, torch.optim.SGD(model.parameters()), steps=1000, slots=1)
    for step in job.run(lambda *key: model(samples(*key)).sum()):
        if step == 3:
            os.kill(batches._workers[0].pid, signal.SIGKILL)
        time.sleep(0.01)
