"""An elastic PyTorch program whose state is far larger than its gradient. It prints its digest.

Its arguments are the job's name, its steps, and a file that makes steps slow while it exists.
"""

import os
import sys
import time

import torch
from torch import nn

import gradwire.torch

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Linear(4, 1)
model.register_buffer("ballast", torch.randn(1_000_000))
optimizer = torch.optim.AdamW([model.weight, model.bias], lr=1e-3)
job = gradwire.torch.Elastic(sys.argv[1], model, optimizer, steps=int(sys.argv[2]), slots=2)
for _ in job.run(lambda step, slot: model(torch.randn(3, 4)).square().mean()):
    optimizer.step()
    if os.path.exists(sys.argv[3]):
        time.sleep(0.2)
print(job.digest)
