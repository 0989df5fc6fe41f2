"""An elastic program with slow slots, one of which kills the first worker that computes it."""

import os
import signal
import time

import torch
from jobs import wait_until
from torch import nn

import gradwire.torch

DEADLY_STEP = 5


def train(name, log, codec, workers=1, deadly_slot=None):
    """`log` gets a line for each slot of the deadly step whose backward pass has ended."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 300), nn.BatchNorm1d(300), nn.Linear(300, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    died = log.with_suffix(".died")

    def die_once_the_other_has_finished():
        died.touch()
        wait_until(lambda: len(log.read_text().split()) == 2, 60)
        time.sleep(1)  # for its flush
        os.kill(os.getpid(), signal.SIGKILL)

    def note(slot):
        with log.open("a") as lines:
            print(slot, file=lines)

    def loss_of(step, slot):
        time.sleep(0.03)
        if (step, slot) == (DEADLY_STEP, deadly_slot) and not died.exists():
            die_once_the_other_has_finished()
        x = torch.randn(4 + slot, 8)
        loss = nn.functional.mse_loss(model(x), x.norm(dim=1, keepdim=True))
        if step == DEADLY_STEP:
            loss.register_hook(lambda _: note(slot))
        return loss, len(x)

    job = gradwire.torch.Elastic(
        name, model, optimizer, steps=8, slots=4, codec=codec, settings={"workers.min": workers}
    )
    for _ in job.run(loss_of):
        optimizer.step()
    return job.digest
