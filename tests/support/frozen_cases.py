"""Elastic programs with frozen parameters. Each runs in its own process."""

import os
import re
import signal
from pathlib import Path

import torch
import torch._dynamo  # which an optimizer would import in every forked process
from torch import nn

from gradwire.torch import Elastic


def memory(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def adapted(name, layers=1, decay=None, dies_at=None, max_norm=None):
    """Trains 16 KiB on top of `layers` frozen ones of 4 MiB. The body may `decay` the first."""
    torch.manual_seed(0)
    base = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(layers)))
    table = nn.Embedding(4, 1024, max_norm=max_norm)
    model = nn.ModuleDict({"base": base, "table": table}).requires_grad_(False)
    model["adapter"] = nn.Linear(1024, 4, bias=False)
    optimizer = torch.optim.AdamW(model["adapter"].parameters())
    job = Elastic(name, model, optimizer, steps=12, slots=2, settings={"checkpoint.every": 4})

    def loss_of(step, slot):
        return (model["adapter"](base(table(torch.randint(4, (2,))))) - 1).square().mean()

    loss_of(1, 0).backward()  # so that PyTorch's own buffers are not counted
    before = memory("VmRSS")
    for step in job.run(loss_of):
        optimizer.step()
        if decay:
            base[0].weight.data.mul_(decay)
        if step == dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
    sums = [each.double().sum().item() for each in model.parameters()]
    return {"digest": job.digest, "sums": sums, "memory": memory("VmHWM") - before}


def stopping(steps):
    """It has written tests/fixtures/stopped-3, with 10 steps. Each moves the weight by -14."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    model.table = nn.Parameter(torch.arange(8.0), requires_grad=False)
    optimizer = torch.optim.SGD([model.weight], lr=0.5)
    job = Elastic("stopped", model, optimizer, steps=steps, slots=1, state={"seen": []})
    for step in job.run(lambda *_: model.weight.sum() * model.table.sum()):
        optimizer.step()
        job.state["seen"].append(step)
        if step == 3:
            job.stop()
    return model.weight.item(), job.state["seen"]
