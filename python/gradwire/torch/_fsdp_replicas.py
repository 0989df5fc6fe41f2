"""Which ranks of an FSDP2 model hold the same shard, and making their shards equal at the start."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from gradwire._connection import Error


def mesh_of(parameters: Mapping[str, Tensor]) -> DeviceMesh:
    """The one mesh of them all: the ranks of a machine, or for HSDP a row of those for each."""
    meshes: dict[DeviceMesh, str] = {}
    for name, parameter in parameters.items():
        if not isinstance(parameter, DTensor):
            raise Error(
                f"parameter {name} is trained but not sharded, so nothing averages it within a"
                " machine: call fully_shard on the whole model, and leave it out of ignored_params"
            )
        *outer, inner = parameter.placements
        if not inner.is_shard() or [each.is_replicate() for each in outer] not in ([], [True]):
            raise Error(
                f"parameter {name} is placed as {parameter.placements}: only fully_shard on its own"
                " is supported, and not tensor parallelism or replicate"
            )
        meshes.setdefault(parameter.device_mesh, name)
    if len(meshes) > 1:
        first, second, *_ = meshes.values()
        raise Error(f"parameters {first} and {second} are sharded over different meshes: use one")
    return next(iter(meshes))


def replica_group(mesh: DeviceMesh) -> dist.ProcessGroup:
    """The ranks that hold this rank's shard, one on each machine. Every rank must call it."""
    if mesh.ndim == 2:
        return mesh.get_group(0)
    if mesh.size() == dist.get_world_size() > 1:
        raise Error(
            f"the model is sharded over all {mesh.size()} ranks, so no two of them have a shard to"
            " average: give fully_shard a mesh of the shape (machines, ranks of a machine)"
        )
    machines = sorted(set(_gather(tuple(mesh.mesh.tolist()), None)))
    sizes = [len(machine) for machine in machines]
    if min(sizes) != max(sizes):
        raise Error(
            f"the model is sharded over {min(sizes)} ranks on one machine and over {max(sizes)} on"
            " another: all machines need the same number"
        )
    group, _ = dist.new_subgroups_by_enumeration(
        [list(ranks) for ranks in zip(*machines, strict=True)]
    )
    assert isinstance(group, dist.ProcessGroup)  # since every rank is in one of them
    return group


@torch.no_grad()
def copy_from_first(tensors: Mapping[str, Tensor], group: dist.ProcessGroup, device: str) -> None:
    """Sends only those that differ, since a frozen base may be large and the links slow."""
    shards = {
        name: each.to_local() if isinstance(each, DTensor) else each
        for name, each in tensors.items()
    }
    ranks = dist.get_process_group_ranks(group)
    layouts = _gather({(name, each.shape, each.dtype) for name, each in shards.items()}, group)
    for rank, layout in zip(ranks, layouts, strict=True):
        if different := layout ^ layouts[0]:
            name = min(name for name, _, _ in different)
            raise Error(f"ranks {ranks[0]} and {rank} have different models: they differ in {name}")
    digests = _gather({name: _digest(each) for name, each in shards.items()}, group)
    for name in sorted(shards):
        if any(theirs[name] != digests[0][name] for theirs in digests):
            staged = shards[name].to(device).contiguous()  # it may be offloaded
            dist.broadcast(staged, ranks[0], group)
            shards[name].copy_(staged)


def _digest(tensor: Tensor) -> bytes:
    flat = tensor.detach().cpu().contiguous().view(-1)
    return hashlib.sha256(flat.view(torch.uint8).numpy().data if len(flat) else b"").digest()


def _gather(value: object, group: dist.ProcessGroup | None) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values
