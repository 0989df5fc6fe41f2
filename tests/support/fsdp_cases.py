"""Trains an FSDP2 model on two machines of two ranks, and the same model in one process."""

import contextlib
import functools
import gc
import os
import signal
import weakref

import torch
import torch._dynamo  # which an optimizer would import in every forked process
import torch.distributed as dist
from ddp_cases import refusal_of
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import gradwire.torch

STEPS = 5
WORLD = 4
MESHES = ["sharded", "HSDP"]
FEATURES = [
    "nested",
    "root only",
    "no root",
    "accumulation",
    "accumulation without sync",
    "accumulation without all-reduce",
    "bfloat16 compute",
    "frozen",
    "unused",
    "different starts",
    "clipping",
    "block run twice",
    "checkpointing",
    "reentrant checkpointing",
    "recomputed block run twice",
    "sharded by column",
    "summed",
    "offloaded",
    "evaluated first",
    "compiled",
]


class Recomputed(nn.Sequential):
    def forward(self, hidden):
        return checkpoint(super().forward, hidden, use_reentrant=True)


class Net(nn.Module):
    """Its sizes are odd, so shards are uneven, and the head's one row leaves a rank without any."""

    def __init__(self, feature=""):
        super().__init__()
        self.feature = feature
        self.table = nn.Embedding(11, 6)
        block = Recomputed if "recomputed" in feature else nn.Sequential
        self.blocks = nn.ModuleList(
            block(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 6)) for _ in range(2)
        )
        self.head = nn.Linear(6, 1)
        self.register_buffer("offset", torch.randn(()))
        if feature == "unused":
            self.sometimes, self.never = nn.Linear(6, 6), nn.Linear(6, 1)
        if feature == "frozen":
            self.table.requires_grad_(False)
            self.blocks[1][0].weight.requires_grad_(False)

    def forward(self, tokens, is_special=False):
        hidden = self.table(tokens)
        for block in [*self.blocks, *self.blocks[: "twice" in self.feature]]:
            if self.feature.endswith("checkpointing"):
                hidden = checkpoint(block, hidden, use_reentrant="reentrant" in self.feature)
            else:
                hidden = block(hidden)
        if self.feature == "unused" and is_special:
            hidden = self.sometimes(hidden)
        return (self.head(hidden).float().flatten() + self.offset - tokens.sin()).square().mean()


def make(feature="", seed=0):
    torch.manual_seed(seed)
    return Net(feature)


def batch(step, rank, part=0):
    """Only the second machine's are ever special."""
    generator = torch.Generator().manual_seed(100 * step + 10 * rank + part)
    return torch.randint(11, (5,), generator=generator), rank >= 2 and step % 2 == 1


def train(model, feature, backward):
    """With weight decay, a gradient of zeros has another effect than none."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5, weight_decay=0.1)
    parts = 3 if feature.startswith("accumulation") else 1
    for step in range(STEPS):
        optimizer.zero_grad()
        for part in range(parts):
            backward(step, part, part == parts - 1)
        if feature == "clipping":
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
    return weights(model)


def weights(model):
    whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    return torch.cat([each.detach().flatten() for each in whole]).numpy()


def in_one_process(feature):
    """The weights before and after."""
    model = make(feature)
    kind = torch.bfloat16 if feature == "bfloat16 compute" else torch.float32

    def backward(step, part, is_last):
        for rank in range(WORLD):
            cast = {name: each.to(kind) for name, each in model.named_parameters()}
            forward = functools.partial(torch.func.functional_call, model, cast)
            inputs = batch(step, rank, part)
            loss = model(*inputs) if kind == torch.float32 else forward(inputs)
            (loss / WORLD).backward()

    return weights(model), train(model, feature, backward)


def shard(model, mesh, feature=""):
    options = {"mesh": mesh}
    if feature == "bfloat16 compute":
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    if feature == "sharded by column":
        options["shard_placement_fn"] = lambda each: Shard(1) if each.shape[1:] == (6,) else None
    if feature == "offloaded":
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=False)
    inner = [] if feature == "root only" else list(model.blocks)
    for module in inner + ([model.table, model.head] if feature == "no root" else [model]):
        fully_shard(module, **options)
        if feature == "summed":
            module.set_force_sum_reduction_for_comms(True)
    return model


def with_the_hook(mesh, feature, job):
    rank = dist.get_rank()
    model = shard(make(feature, rank // 2 if feature == "different starts" else 0), mesh, feature)
    if feature == "evaluated first":
        with torch.no_grad():
            model(*batch(0, rank))
    run = torch.compile(model, backend="eager") if feature == "compiled" else model

    def backward(step, part, is_last):
        if feature == "accumulation without sync":
            model.set_requires_gradient_sync(is_last)
        if feature == "accumulation without all-reduce":
            model.set_requires_all_reduce(is_last)
        run(*batch(step, rank, part)).backward()

    with contextlib.closing(gradwire.torch.register(run, job)) as hook:
        return train(model, feature, backward), hook.statistics().steps


def meet(directory, rank):
    os.environ["GRADWIRE_HOST"] = f"host-{rank // 2}"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/meeting", rank=rank, world_size=WORLD)
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("machine", "shard"))


def train_every_case(directory, rank):
    """Also counts the all-reduces between the machines, of which HSDP should have none left."""
    mesh = meet(directory, rank)
    all_reduce, between_machines = dist.all_reduce, []

    def counting(tensor, op=dist.ReduceOp.SUM, group=None, **options):
        between_machines.append(group is mesh.get_group("machine"))
        return all_reduce(tensor, op, group, **options)

    dist.all_reduce = counting
    shard(make(), mesh)(*batch(0, rank)).backward()
    found = {"all-reduces of plain HSDP": sum(between_machines)}
    between_machines.clear()
    for name, chosen in zip(MESHES, (mesh["shard"], mesh), strict=True):
        for number, feature in enumerate(FEATURES):
            found[name, feature] = with_the_hook(chosen, feature, f"{name}-{number}")
    return found | {"all-reduces": sum(between_machines)}


def die_at_step_3(directory, rank):
    """Rank 2 waits, so that its failure in Gloo does not reach the others first."""
    mesh = meet(directory, rank)
    model = shard(make(), mesh["shard"], "root only")
    hook = gradwire.torch.register(model, "job")
    for step in (1, 2, 3):
        if (step, rank) == (3, 2):
            signal.pause()
        if (step, rank) == (3, 3):
            os.kill(os.getpid(), signal.SIGKILL)
        model(*batch(step, rank)).backward()
    return hook.outcome


def misuse(directory, rank):
    mesh = meet(directory, rank)
    within = mesh["shard"]
    register = gradwire.torch.register

    def step(model):
        model(*batch(0, rank)).backward()

    def registered(job, feature=""):
        model = shard(make(feature), within)
        hook = register(model, job)
        dist.barrier()  # so that no rank fails the job while another is still joining it
        return model, hook

    def all_ranks():
        register(shard(make(), init_device_mesh("cpu", (WORLD,))), "job")

    def unequal_machines():
        groups = [dist.new_group(ranks) for ranks in ([0], [1, 2, 3])]
        register(shard(make(), DeviceMesh.from_group(groups[rank > 0], "cpu")), "job")

    def not_sharded():
        model = make()
        fully_shard(model.blocks[0], mesh=within)
        register(model, "job")

    def two_meshes():
        model = make()
        fully_shard(model.head, mesh=mesh)
        register(fully_shard(model, mesh=within), "job")

    def tensor_parallel():
        model = parallelize_module(nn.Linear(4, 4), within, ColwiseParallel())
        register(fully_shard(model, mesh=mesh["machine"]), "job")

    def other_model():
        register(shard(make("unused" if rank >= 2 else ""), within), "job")

    def on_meta():
        with torch.device("meta"):
            model = make()
        register(shard(model, within), "job")

    def unfrozen():
        model, _ = registered("unfrozen", "frozen")
        step(model.requires_grad_(True))

    def optimizer_in_backward():
        model, _ = registered("in-backward")
        model.head.bias.register_post_accumulate_grad_hook(lambda parameter: None)
        step(model)

    def manual_finalization():
        model, _ = registered("manual")
        model.set_manual_backward_finalization(True)
        step(model)

    def failed_backward():
        model, _ = registered("failed")
        model.table.register_forward_hook(
            lambda module, inputs, output: output.register_hook(lambda gradient: 1 / 0) and None
        )
        with contextlib.suppress(ZeroDivisionError):
            step(model)
        dist.barrier()
        step(model)

    def closed():
        model, hook = registered("closed")
        hook.close()
        step(model)

    def registered_again():
        model, _ = registered("again", "frozen")
        step(model)
        hook = register(model.requires_grad_(True), "again")
        step(model)
        return hook.statistics().steps, model.table.weight.grad.full_tensor().tolist()

    def dropped():
        model, _ = registered("dropped")
        step(model)
        weight = weakref.ref(model.head.weight)
        del model, _
        gc.collect()
        return weight() is None

    def overflow():
        model, hook = registered("overflow")
        (model(*batch(0, rank)) * (torch.inf if rank >= 2 else 1)).backward()
        return hook.outcome

    def compressed():
        gradients = []
        for codec in ("none", "int8"):
            torch.manual_seed(0)
            model = fully_shard(nn.Linear(256, 256).bfloat16(), mesh=mesh)
            hook = register(model, "compressed", codec=codec)
            torch.manual_seed(rank)
            model(torch.randn(8, 256).bfloat16()).square().sum().backward()
            gradients.append(model.weight.grad.full_tensor().float())
        error = (gradients[1] - gradients[0]).norm() / gradients[0].norm()
        return error.item(), hook.statistics().bytes_sent

    attempts = [all_ranks, unequal_machines, not_sharded, two_meshes, tensor_parallel, other_model]
    attempts += [on_meta, unfrozen, optimizer_in_backward, manual_finalization, failed_backward]
    attempts += [closed, registered_again, dropped, overflow, compressed]
    return {attempt.__name__: refusal_of(attempt) for attempt in attempts}
