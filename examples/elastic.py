"""Start any number of these, and kill or add some at will: the digest stays the same."""

import torch
from torch import nn

import gradwire.torch

torch.manual_seed(0)
torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)


def loss_of(step: int, slot: int) -> torch.Tensor:
    x = torch.randn(32, 8)  # PyTorch has been seeded for this step and slot
    return nn.functional.mse_loss(model(x), x.norm(dim=1, keepdim=True))


job = gradwire.torch.Elastic("elastic-example", model, optimizer, steps=1000, slots=4)
for step in job.run(loss_of):
    optimizer.step()
    if step % 200 == 0:
        print(f"step {step}: loss {job.loss:.4f}")
print(f"digest {job.digest}")
