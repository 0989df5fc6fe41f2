"""A small elastic program with everything that a user might edit, and the same as a plain loop."""

import os
import signal
import time
from dataclasses import dataclass, field, replace

import torch
import torch._dynamo  # which an optimizer would import in every forked process
from torch import nn
from torch.optim import lr_scheduler

import gradwire.torch

SLOTS = 2


def samples(step, slot, seed=0):
    """The same with any version of PyTorch, for the checkpoints in tests/fixtures."""
    return (torch.arange(128.0).square() * 0.37 + 1000 * seed + 10 * step + slot).sin().view(16, 8)


class Smoother:
    """State of the program's own, with a setting and some progress."""

    def __init__(self, decay):
        self.decay, self.value = decay, 0.0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


@dataclass(frozen=True)
class Script:
    steps: int = 20
    seed: int | None = 0
    start: float = 1.0
    base: float = 1.0
    scale: float = 1.0
    dropout: float = 0.0
    optimizer: str = "SGD"
    lr: float = 0.05
    weight_decay: float = 0.0
    schedule: tuple = ("cosine", 50)
    decay: float = 0.9
    clip: float = 5.0
    target: float = 1.0
    data: int = 0
    forgets_scheduler: bool = False
    options: dict = field(default_factory=dict)

    def but(self, **edits):
        return replace(self, **edits)


class Training:
    def __init__(self, script):
        self.script = script
        torch.set_num_threads(1)
        torch.seed() if script.seed is None else torch.manual_seed(script.seed)
        layers = nn.Linear(8, 8), nn.Tanh(), nn.Dropout(script.dropout), nn.Linear(8, 1)
        self.model = model = nn.Sequential(*layers)
        model[0].requires_grad_(False)
        model[0].weight.copy_(torch.eye(8) * script.base)
        model[0].bias.zero_()
        model[3].weight.data *= script.start
        model.register_buffer("scale", torch.full((8,), script.scale))
        kind = getattr(torch.optim, script.optimizer)
        self.optimizer = kind(model[3].parameters(), script.lr, weight_decay=script.weight_decay)
        shape, length = script.schedule
        self.scheduler = (
            lr_scheduler.CosineAnnealingLR(self.optimizer, length)
            if shape == "cosine"
            else lr_scheduler.LambdaLR(self.optimizer, lambda step: 1 - step / length)
        )
        self.smoother = Smoother(script.decay)

    def loss_of(self, step, slot):
        x = samples(step, slot, self.script.data)
        wanted = self.script.target * x.sum(1, keepdim=True)
        return (self.model(x * self.model.scale) - wanted).square().mean()

    def plain_steps(self, first, last):
        for step in range(first, last + 1):
            self.optimizer.zero_grad()
            for slot in range(SLOTS):
                (self.loss_of(step, slot) / SLOTS).backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), self.script.clip)
            self.optimizer.step()
            self.scheduler.step()
        return self

    def weights(self):
        return torch.cat([p.detach().flatten() for p in self.model.parameters()]).tolist()


def train(script, name="job", stop=None, how="raise", gate=None):
    """Leaves after the step `stop`. While the file `gate` exists, steps are slow."""
    training, applied = Training(script), []
    state = {"scheduler": training.scheduler, "smoother": training.smoother}
    if script.forgets_scheduler:
        del state["scheduler"]
    options = {"slots": SLOTS, "settings": {"checkpoint.every": 5}, **script.options}
    job = gradwire.torch.Elastic(
        name, training.model, training.optimizer, steps=script.steps, state=state, **options
    )
    for step in job.run(training.loss_of):
        nn.utils.clip_grad_norm_(training.model.parameters(), script.clip)
        training.optimizer.step()
        training.scheduler.step()
        training.smoother.value += 1
        applied.append(step)
        if gate and os.path.exists(gate):
            time.sleep(0.05)
        if step == stop and how == "raise":
            raise ZeroDivisionError
        if step == stop and how == "hang":
            time.sleep(600)
        if step == stop:
            os.kill(os.getpid(), getattr(signal, how))
    return {
        "applied": applied,
        "digest": job.digest,
        "weights": training.weights(),
        "lr": training.optimizer.param_groups[0]["lr"],
        "smoother": training.smoother.state_dict(),
    }
