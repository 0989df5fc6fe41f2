"""One of torchft's workers in local_steps.py, with the model, data and optimizer of a job file."""

import argparse
import importlib
import math
import os
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch_gpt2 import Model, Shape

# Those of the job file.
DEFAULTS = {"lr": 1e-3, "min_lr": 0, "warmup": 0, "beta1": 0.9, "beta2": 0.999}
DEFAULTS |= {"weight_decay": 0.01, "clip": 1}


class Recipe:
    """The job must give its model, its data, its steps and its batch."""

    def __init__(self, path: Path) -> None:
        job = importlib.import_module("yaml").safe_load(path.read_text())
        sizes, self.steps = job["model"], job["train"]["steps"]
        self.shape = Shape(
            sizes["layers"],
            sizes["heads"],
            sizes["width"],
            256,
            sizes["context"],
            job["train"]["batch"],
        )
        given = {k: float(v) for k, v in job["optimizer"].items() if k != "schedule"}
        self.settings = DEFAULTS | given
        tokens = torch.tensor(list((path.parent / job["data"]["path"]).read_bytes()))
        parts = tokens.tensor_split([round(len(tokens) * (1 - job["data"]["validation"]))])
        context = self.shape.context
        self.training, self.validation = (each.unfold(0, context + 1, context) for each in parts)

    def new_model(self) -> Model:
        """With the initial distribution of the built-in trainer's."""
        torch.manual_seed(0)
        model = Model(self.shape)
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif name.endswith(("attention_out.weight", "mlp.3.weight")):
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * self.shape.layers))
        return model

    def new_optimizer(self, model: Model) -> torch.optim.AdamW:
        decay, betas = (
            self.settings["weight_decay"],
            (self.settings["beta1"], self.settings["beta2"]),
        )
        groups = [
            {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": decay},
            {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0},
        ]
        return torch.optim.AdamW(groups, betas=betas, fused=True)

    def rate(self, step: int) -> float:
        peak, floor, warmup = (self.settings[key] for key in ("lr", "min_lr", "warmup"))
        if step <= warmup:
            return peak * step / warmup
        done = min((step - 1 - warmup) / (self.steps - warmup), 1)
        return floor + (peak - floor) * (1 + math.cos(math.pi * done)) / 2

    def batch(self, step: int, slot: int, slots: int) -> Tensor:
        epoch, first = divmod((step - 1) * self.shape.batch, len(self.training))
        order = torch.randperm(len(self.training), generator=torch.Generator().manual_seed(epoch))
        return self.training[order.roll(-first)[: self.shape.batch].tensor_split(slots)[slot]]

    @torch.no_grad()
    def validate(self, model: Model) -> float:
        total = sum(len(part) * model(part).item() for part in torch.split(self.validation, 32))
        return float(total / len(self.validation))


def join(state: dict[str, Any], lighthouse: str) -> Any:
    """A newcomer gets `state` from a peer, and with it that peer's Adam moments."""
    torchft, timeout = importlib.import_module("torchft"), timedelta(seconds=30)
    distributed: Any = torch.distributed
    store = distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def load(saved: dict[str, Any]) -> None:
        for name, part in state.items():
            part.load_state_dict(saved[name])

    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=timeout),
        load_state_dict=load,
        state_dict=lambda: {name: part.state_dict() for name, part in state.items()},
        min_replica_size=1,
        use_async_quorum=False,
        init_sync=False,  # the weights are seeded
        timeout=timeout,
        rank=0,
        world_size=1,
        store_addr=os.uname().nodename,
        store_port=store.port,
        lighthouse_addr=f"http://{lighthouse}",
        replica_id=f"worker_{os.getpid()}",
    )
    return manager, store


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path)
    parser.add_argument("lighthouse")
    parser.add_argument("shared", type=Path, help="where the weights are saved for validation")
    for name in ("workers", "local_steps", "save_every", "host"):
        parser.add_argument(name, type=int)
    options = parser.parse_args()
    recipe = Recipe(options.job)
    model = recipe.new_model()
    inner = recipe.new_optimizer(model)
    outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    manager, _store = join({"model": model, "inner": inner}, options.lighthouse)
    (options.shared / f"ready-{options.host}").touch()
    while len(list(options.shared.glob("ready-*"))) < options.workers:
        time.sleep(0.05)
    diloco = importlib.import_module("torchft.local_sgd").DiLoCo
    with diloco(
        manager,
        [model],
        inner,
        outer,
        options.local_steps,
        pin_memory=False,
        use_bucketization=True,
    ):
        while True:
            first = manager.current_step() * options.local_steps + 1
            for step in range(first, first + options.local_steps):
                inner.zero_grad()
                model(recipe.batch(step, options.host, options.workers)).backward()
                nn.utils.clip_grad_norm_(model.parameters(), recipe.settings["clip"])
                for group in inner.param_groups:
                    group["lr"] = recipe.rate(step)
                inner.step()
            done = manager.current_step() * options.local_steps
            path = options.shared / f"{done}.pt"
            if done > 0 and done % options.save_every == 0 and not path.exists():
                staged = path.with_suffix(f".{options.host}")
                torch.save((time.monotonic(), model.state_dict()), staged)
                staged.rename(path)


if __name__ == "__main__":
    main()
