"""One worker of useful_time.py: the same model and batches, under Gradwire or under torchft.

For each step that it commits, it appends the time, the step and the number of batches to a file.
"""

import argparse
import importlib
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import nn

BATCH, WIDTH, LAYERS = 32, 256, 4


class Training:
    def __init__(self, device_seconds: float) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(LAYERS)]
        self.model = nn.Sequential(*blocks, nn.Linear(WIDTH, 1))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-3)
        self.device_seconds = device_seconds

    def loss(self) -> torch.Tensor:
        time.sleep(self.device_seconds)
        x = torch.randn(BATCH, WIDTH)
        return nn.functional.mse_loss(self.model(x), x.norm(dim=1, keepdim=True))


def under_gradwire(training: Training, options: argparse.Namespace) -> Iterator[tuple[int, int]]:
    import gradwire.torch

    job = gradwire.torch.Elastic(
        "useful-time",
        training.model,
        training.optimizer,
        steps=10**8,
        slots=options.workers,
        coordinator=options.address,
    )
    for step in job.run(lambda step, slot: training.loss()):
        training.optimizer.step()
        yield step, options.workers


def under_torchft(training: Training, options: argparse.Namespace) -> Iterator[tuple[int, int]]:
    """Each worker is a replica group of one rank, with a store of its own.

    It asks the manager for the average itself. With Gloo, the DistributedDataParallel of torchft
    0.2.0 fails an assertion in every survivor when a peer dies, and the job loses all its work.
    """
    torchft = importlib.import_module("torchft")

    def save() -> dict[str, Any]:
        return {"model": training.model.state_dict(), "optimizer": training.optimizer.state_dict()}

    def load(state: dict[str, Any]) -> None:
        training.model.load_state_dict(state["model"])
        training.optimizer.load_state_dict(state["optimizer"])

    timeout = timedelta(seconds=options.timeout)
    distributed: Any = torch.distributed
    store = distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=timeout),
        load_state_dict=load,
        state_dict=save,
        min_replica_size=1,
        timeout=timeout,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=options.address,
        replica_id=f"worker_{options.number}",
        hostname="127.0.0.1",
    )
    parameters = list(training.model.parameters())
    sizes = [parameter.numel() for parameter in parameters]
    while True:
        manager.start_quorum()
        gradients = torch.autograd.grad(training.loss(), parameters)
        average = torch.cat([gradient.flatten() for gradient in gradients])
        manager.allreduce(average).wait()
        if manager.should_commit():
            for parameter, part in zip(parameters, torch.split(average, sizes), strict=True):
                parameter.grad = part.view_as(parameter)
            training.optimizer.step()
            yield manager.current_step(), manager.num_participants()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", choices=["gradwire", "torchft"])
    parser.add_argument("address", help="of the coordinator or the lighthouse")
    parser.add_argument("commits", type=Path)
    parser.add_argument("--number", type=int, required=True)
    parser.add_argument("--workers", type=int, required=True)
    parser.add_argument("--device-seconds", type=float, required=True)
    parser.add_argument("--timeout", type=float, default=60, help="of torchft's collectives")
    options = parser.parse_args()
    loop = under_gradwire if options.system == "gradwire" else under_torchft
    with options.commits.open("a", buffering=1) as commits:
        for step, batches in loop(Training(options.device_seconds), options):
            commits.write(f"{time.monotonic()} {options.number} {step} {batches}\n")


if __name__ == "__main__":
    main()
