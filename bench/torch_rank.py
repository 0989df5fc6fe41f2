"""One rank of the PyTorch peers. For each request on stdin it prints a line of JSON.

reduce TYPE VALUES STEPS     Gloo's all-reduce alone
by-host TYPE VALUES STEPS    a reduce within each host, an all-reduce among hosts, and a broadcast
train STEPS JOB CONTENDER    whole steps of DDP, plain or with a hook
shard STEPS JOB CONTENDER    whole steps of HSDP, plain or with the hook
"""

import functools
import gc
import json
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch_gpt2 import Model, Shape

import gradwire.torch

SHAPE = Shape(layers=6, heads=6, width=384, vocab=256, context=64, batch=1)


@functools.cache
def reduce_by_host() -> Callable[[torch.Tensor], None]:
    per_host = int(os.environ["LOCAL_WORLD_SIZE"])
    first = dist.get_rank() // per_host * per_host
    host, _ = dist.new_subgroups(per_host)
    firsts = dist.new_group(list(range(0, dist.get_world_size(), per_host)))

    def all_reduce(gradient: torch.Tensor) -> None:
        dist.reduce(gradient, first, group=host)
        if isinstance(firsts, dist.ProcessGroup):  # only its members get a group
            dist.all_reduce(gradient, group=firsts)
        dist.broadcast(gradient, first, group=host)

    return all_reduce


def reduce(
    all_reduce: Callable[[torch.Tensor], object],
    kind: str,
    values: int,
    steps: int,
    warm_up: int = 2,
) -> dict[str, float]:
    """Only the sum is timed: filling, any change of type, the division and the check are not."""
    rank, world = dist.get_rank(), dist.get_world_size()
    gradient = torch.empty(values, dtype=getattr(torch, kind))
    seconds = []
    for _ in range(warm_up + steps):
        gradient.fill_(rank + 1)
        dist.barrier()
        began = time.perf_counter()
        all_reduce(gradient)
        seconds.append(time.perf_counter() - began)
        dist.barrier()
    if not bool((gradient == world * (world + 1) // 2).all()):
        raise RuntimeError("Gloo's sum is wrong")
    return {"ms": 1000 * statistics.median(seconds[warm_up:])}


def wrap(job: str, contender: str) -> DistributedDataParallel:
    torch.manual_seed(0)
    # On Gloo, the PowerSGD hook orders its collectives alike on all ranks only within one bucket.
    bucket_mb = 100 if contender == "PowerSGD" else None
    model = DistributedDataParallel(Model(SHAPE), bucket_cap_mb=bucket_mb)
    if contender == "bf16_compress":
        model.register_comm_hook(None, default_hooks.bf16_compress_hook)
    elif contender == "PowerSGD":
        state = powerSGD_hook.PowerSGDState(
            None, matrix_approximation_rank=4, start_powerSGD_iter=2
        )
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif contender != "plain":
        gradwire.torch.register(model, job, codec=contender)
    return model


@functools.cache
def mesh_by_host() -> DeviceMesh:
    per_host = int(os.environ["LOCAL_WORLD_SIZE"])
    shape = dist.get_world_size() // per_host, per_host
    return init_device_mesh("cpu", shape, mesh_dim_names=("host", "shard"))


def shard(job: str, contender: str) -> torch.nn.Module:
    torch.manual_seed(0)
    model = Model(SHAPE)
    policy = MixedPrecisionPolicy(
        reduce_dtype=torch.bfloat16 if contender == "bf16_reduce" else None
    )
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh_by_host(), mp_policy=policy)
    if contender not in ("plain", "bf16_reduce"):
        gradwire.torch.register(model, job, codec=contender)
    return model


def train(model: torch.nn.Module, steps: int, warm_up: int = 4) -> dict[str, float]:
    """Learns one batch by heart. In the warm-up DDP rebuilds its buckets, and PowerSGD begins."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    torch.manual_seed(1 + dist.get_rank())
    windows = torch.randint(SHAPE.vocab, (SHAPE.batch, SHAPE.context + 1))
    seconds = []
    dist.barrier()
    for _ in range(warm_up + steps):
        began = time.perf_counter()
        loss = model(windows)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - began)
    whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    return {
        "ms": 1000 * statistics.median(seconds[warm_up:]),
        "loss": loss.item(),
        "checksum": sum(parameter.double().sum().item() for parameter in whole),
    }


def main() -> None:
    torch.set_num_threads(1)
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", os.environ["MEETING"], rank=rank, world_size=world)
    for request in sys.stdin:
        task, first, second, third = request.split()
        if task in ("train", "shard"):
            result = train((wrap if task == "train" else shard)(second, third), int(first))
        else:
            all_reduce = reduce_by_host() if task == "by-host" else dist.all_reduce
            result = reduce(all_reduce, first, int(second), int(third))
        gc.collect()  # a sharded model has cycles, and would keep its memory and its jobs
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
