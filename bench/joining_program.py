"""An elastic PyTorch program of 50M parameters, for joining.py. It prints the job's digest."""

import sys

import torch
from torch import Tensor, nn

import gradwire.torch

WIDTH, LAYERS, BATCH = 2048, 12, 32


def main() -> None:
    name, (steps, slots, workers) = sys.argv[1], map(int, sys.argv[2:])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = (each for _ in range(LAYERS) for each in (nn.Linear(WIDTH, WIDTH), nn.Tanh()))
    model = nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def loss_of(step: int, slot: int) -> Tensor:
        x = torch.randn(BATCH, WIDTH)
        return nn.functional.mse_loss(model(x), x.tanh())

    job = gradwire.torch.Elastic(
        name,
        model,
        optimizer,
        steps=steps,
        slots=slots,
        codec="int8",
        settings={"workers.min": workers},
    )
    for _ in job.run(loss_of):
        optimizer.step()
    print(job.digest)


if __name__ == "__main__":
    main()
