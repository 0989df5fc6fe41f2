"""An elastic PyTorch program, and the same training as a plain loop."""

import ctypes
import hashlib
import os
import signal
import time

import torch
import torch._dynamo  # which an optimizer would import in every forked process
from jobs import wait_until
from torch import nn

import gradwire.torch

SLOTS = 4


class Net(nn.Module):
    """With all that makes bits hard to keep: dropout, buffers, tied and unused parameters."""

    def __init__(self, width=24):
        super().__init__()
        self.convolution = nn.Conv1d(2, 4, 3)
        self.norm = nn.BatchNorm1d(4)
        self.first, self.second = nn.Linear(24, 24), nn.Linear(24, 24)
        self.second.weight = self.first.weight
        self.rare, self.never = nn.Linear(24, 24), nn.Linear(3, width)
        self.frozen = nn.Parameter(torch.linspace(-1, 1, 24), requires_grad=False)
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))

    def forward(self, x, is_rare):
        x = self.norm(self.convolution(x)).flatten(1) + self.frozen
        x = self.second(nn.functional.dropout(self.first(x).tanh(), 0.2))
        return self.rare(x) if is_rare else x


class Program:
    def __init__(self, seed=0, width=24):
        torch.set_num_threads(1)
        torch.manual_seed(seed << 40)  # any but 0 is as large as that of an unseeded program
        self.model = Net(width)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-2)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [10, 150], 0.5)

    def loss_of(self, step, slot):
        x = torch.randn(5 + slot, 2, 8)
        out = self.model(x, step % 5 == 0 and slot == 2)
        return (out[:, :16] - x.flatten(1)).square().mean(), len(x)

    def update(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 1)
        self.optimizer.step()
        self.scheduler.step()

    def weights(self):
        return {name: tensor.numpy() for name, tensor in self.model.state_dict().items()}


def plain_loop(steps):
    """docs/pytorch.md's rules for seeds and buffers, in one process and without Gradwire."""
    program = Program()
    buffers = [buffer for name, buffer in program.model.named_buffers() if name != "mask"]
    total = sum(5 + slot for slot in range(SLOTS))
    for step in range(1, steps + 1):
        program.optimizer.zero_grad()
        before = [buffer.clone() for buffer in buffers]
        means = [torch.zeros_like(buffer, dtype=torch.float64) for buffer in buffers]
        for slot in range(SLOTS):
            digest = hashlib.sha256(f"0 {step} {slot}".encode()).digest()
            torch.manual_seed(int.from_bytes(digest[:8], "little"))
            loss, weight = program.loss_of(step, slot)
            (loss * weight / total).backward()
            for buffer, old, mean in zip(buffers, before, means, strict=True):
                mean += buffer.double() * weight / total
                buffer.copy_(old)
        for buffer, mean in zip(buffers, means, strict=True):
            buffer.copy_(mean if buffer.is_floating_point() else mean.round())
        program.update()
    return program.weights()


def work(
    name,
    steps,
    *,
    codec="none",
    settings=None,
    harm=None,
    gate=None,
    reproducible=True,
    hold=None,
    advertise=None,
    pause=0.1,
    **model,
):
    """`harm` is (step, what). While the file `gate` exists, steps `pause`. While the file
    `hold` exists, the load of a trained state is stuck, and says so in that file."""
    program = Program(**model)

    def wait_in_load(optimizer):
        if hold and optimizer.state and hold.exists():
            hold.write_text("stuck")
            wait_until(lambda: not hold.exists(), 60)

    program.optimizer.register_load_state_dict_post_hook(wait_in_load)
    when, what = harm or (0, None)
    if what == "other hardware":
        torch.get_num_threads = lambda: 2  # another kind of device, with the same gradients

    def loss_of(step, slot):
        if step >= when and what == "raise":
            raise ValueError("a bad sample")
        loss, weight = program.loss_of(step, slot)
        if step >= when and what == "die in backward":
            program.model.convolution.weight.register_hook(
                lambda _: os.kill(os.getpid(), signal.SIGKILL)
            )
        return loss, weight

    job = gradwire.torch.Elastic(
        name,
        program.model,
        program.optimizer,
        state={"scheduler": program.scheduler},
        steps=steps,
        slots=SLOTS,
        codec=codec,
        reproducible=reproducible,
        advertise=advertise,
        settings={"checkpoint.every": 20, **(settings or {})},
    )
    applied, passes = [], []
    program.model.first.bias.register_hook(lambda _: passes.append("backward"))
    for step in job.run(loss_of):
        if passes or what != "needs a backward pass":
            program.update()
        passes.clear()
        applied.append(step)
        if step == when and what.startswith("drift") and applied.count(step) == 1:
            bias = program.model.first.bias
            places = {
                "drift of a weight": bias.data,
                "drift of a buffer": program.model.norm.running_mean,
                "drift of a moment": program.optimizer.state[bias]["exp_avg"],
            }
            places[what][0] += 0.001
        if what == "other hardware":
            bias = program.model.first.bias.data
            bias.view(torch.int32)[:2] += torch.tensor([1, -1])  # which a plain sum would miss
        if gate and os.path.exists(gate):
            time.sleep(pause)
    return {"digest": job.digest, "applied": applied, "weights": program.weights()}


def work_on(network_namespace, variables, log, *arguments, **options):
    """Works on a host of a lab, and returns the digest."""
    with open(network_namespace) as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.environ.update(variables)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    return work(*arguments, **options)["digest"]
