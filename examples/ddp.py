"""A DDP script whose gradients go through Gradwire: torchrun --nproc-per-node 2 ddp.py"""

import torch
import torch.distributed as dist
from torch import nn

import gradwire.torch

dist.init_process_group("gloo")
net = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1))
model = nn.parallel.DistributedDataParallel(net)
gradwire.torch.register(model, job="ddp-example", codec="int8")  # the one line
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

torch.manual_seed(dist.get_rank())
for step in range(1, 201):
    x = torch.randn(32, 8)
    loss = (model(x) - x.norm(dim=1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 50 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}")
dist.destroy_process_group()
