"""Ties a ShardAverager into the backward pass of an FSDP2 model.

Only this file uses FSDP's internals. The public `set_all_reduce_hook` does not serve: such a hook
must return with the average, which would stop the backward pass at every layer, and its flat buffer
does not say which parameters are in it.
"""

import contextlib
import functools
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from gradwire._connection import Error
from gradwire._steps import Rank
from gradwire.torch import _fsdp_replicas, _parameters
from gradwire.torch._fsdp_shards import ShardAverager, manifest

_FINAL_CALLBACK = "_root_post_backward_final_callback"


def sharded_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def attach(model: nn.Module, job: str, join: Callable[..., Rank]) -> ShardAverager:
    """`join` is `Rank` with the user's options. Each shard has a job of its own."""
    modules = sharded_modules(model)
    for module in modules:
        module.reshard()  # after a forward pass, a module may still show its whole parameters
        if earlier := getattr(module._get_fsdp_state(), "_gradwire", None):
            earlier.detach()
    parameters = _by_group(_parameters.trainable(model), modules)
    mesh = _fsdp_replicas.mesh_of(parameters)
    device = _parameters.device_of(parameters)
    if mesh.ndim == 2 and not hasattr(FSDPModule, "set_custom_all_reduce"):
        raise Error(
            f"PyTorch {torch.__version__} cannot turn off HSDP's own all-reduce: give fully_shard"
            " only the second dimension of the mesh"
        )
    group = _fsdp_replicas.replica_group(mesh)
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    _fsdp_replicas.copy_from_first(tensors, group, mesh.device_type)

    ranks = dist.get_process_group_ranks(group)
    job = f"{job}.shard{mesh.get_local_rank(mesh.ndim - 1)}"
    place = {"rank": dist.get_rank(group), "world": len(ranks), "device": str(device)}
    with _naming_global_ranks(job, ranks):
        rank = join(job, manifest(parameters), **place)
    averager = ShardAverager(parameters, rank, ranks)
    _Attachment(model, parameters, averager, functools.partial(_naming_global_ranks, job, ranks))
    if mesh.ndim == 2:
        for module in modules:
            module.set_custom_all_reduce(_skip_all_reduce)
    return averager


@contextlib.contextmanager
def _naming_global_ranks(job: str, ranks: Sequence[int]) -> Iterator[None]:
    """The library knows only the job's ranks, which count the machines."""
    try:
        yield
    except Error as error:
        names = {f"rank {index}": f"rank {rank}" for index, rank in enumerate(ranks)}
        message = re.sub(r"\brank \d+", lambda found: names.get(found[0], found[0]), str(error))
        raise Error(message if job in message else f"job {job}: {message}", error.status) from None


def _skip_all_reduce(tensor: Tensor, group: dist.ProcessGroup, op: object) -> None:
    """Leaves in `tensor` what has HSDP's result as its mean over the machines."""
    if op != dist.ReduceOp.AVG:
        tensor.mul_(group.size())


def _groups_of(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def _by_group(parameters: Mapping[str, Tensor], modules: Sequence[Any]) -> dict[str, Tensor]:
    """The root is reduced last, so its head must not hold up a bucket of the last layers."""
    numbers = {
        id(each.sharded_param): number
        for number, module in enumerate(modules)
        for group in _groups_of(module._get_fsdp_state())
        for each in group.fsdp_params
    }
    return dict(sorted(parameters.items(), key=lambda item: numbers.get(id(item[1]), 0)))


def _call_if_alive(method: Callable[[], Callable[..., None] | None], *arguments: object) -> None:
    """The collector does not look into a parameter's hooks, and would never free the model."""
    if alive := method():
        alive(*arguments)


class _Attachment:
    """The hooks on one model, whose FSDP states keep this object alive."""

    def __init__(
        self,
        model: nn.Module,
        parameters: Mapping[str, Tensor],
        averager: ShardAverager,
        naming_ranks: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        modules = sharded_modules(model)
        self._averager = averager
        self._naming_ranks = naming_ranks
        self._states = [module._get_fsdp_state() for module in modules]
        self._groups = [group for state in self._states for group in _groups_of(state)]
        self._sharded = {id(parameter) for parameter in parameters.values()}
        self._streams: set[torch.cuda.Stream] = set()
        self._is_finish_queued = False
        before_forward = torch.compiler.disable(self._before_forward)  # type: ignore[no-untyped-call]
        self._handles = [modules[0].register_forward_pre_hook(before_forward)]
        for name, parameter in parameters.items():
            hook = functools.partial(_call_if_alive, weakref.WeakMethod(self._on_gradient), name)
            self._handles.append(parameter.register_post_accumulate_grad_hook(hook))  # type: ignore[no-untyped-call]
        for state in self._states:
            state._gradwire = self
            setattr(state, _FINAL_CALLBACK, functools.partial(self._after_backward, state))

    def detach(self) -> None:
        """Makes way for another `register`. Until that succeeds, a backward pass raises."""
        self._averager.rank.connection.close()
        for handle in self._handles:
            handle.remove()

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            with self._naming_ranks():
                yield
        except BaseException:
            self._averager.rank.connection.close()
            raise

    def _is_synchronizing(self) -> bool:
        """False after `set_requires_gradient_sync(False)` or `set_requires_all_reduce(False)`."""
        return any(group.reduce_grads and group.all_reduce_grads for group in self._groups)

    def _before_forward(self, module: nn.Module, inputs: object) -> None:
        if torch._C._current_graph_task_id() != -1:  # activation checkpointing runs it again
            return
        self._is_finish_queued = False
        if self._averager.is_in_step and self._averager.rank.connection.is_open:
            with self._closing_on_failure():
                raise Error("a backward pass failed after part of its gradients had been sent")

    def _on_gradient(self, name: str, parameter: Tensor) -> None:
        """FSDP calls this on the stream that has reduced the shard within the machine."""
        with self._closing_on_failure():
            if len(parameter._post_accumulate_grad_hooks or ()) > 1:
                raise Error(
                    f"parameter {name} has a post-accumulate-grad hook, which would see its"
                    " gradient before the average: run the optimizer after backward()"
                )
            if parameter.is_cuda:
                self._streams.add(torch.cuda.current_stream(parameter.device))
            elif self._groups[0].device.type == "cuda":  # its copy to the CPU may be under way
                torch.cuda.current_stream().synchronize()
            if self._is_synchronizing():
                self._averager.offer(name)

    def _after_backward(self, state: Any) -> None:
        """Each outermost FSDP module has such a callback, and we finish after all of them."""
        getattr(type(state), _FINAL_CALLBACK)(state)
        if getattr(state._state_ctx, "manual_backward_finalization", False):
            with self._closing_on_failure():
                raise Error("set_manual_backward_finalization is not supported: leave it off")
        if self._is_synchronizing() and not self._is_finish_queued:
            self._is_finish_queued = True
            torch.autograd.Variable._execution_engine.queue_callback(self._finish)

    def _finish(self) -> None:
        self._is_finish_queued = False
        with self._closing_on_failure():
            self._check_parameters()
            for stream in self._streams:
                torch.cuda.current_stream(stream.device).wait_stream(stream)
            self._averager.finish()

    def _check_parameters(self) -> None:
        for group in self._groups:
            for each in group.fsdp_params:
                if each.sharded_param.requires_grad and id(each.sharded_param) not in self._sharded:
                    raise Error(
                        f"parameter {each._param_fqn} was unfrozen or replaced after register, and"
                        " would not be averaged: call register again"
                    )
