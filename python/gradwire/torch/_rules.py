"""Notices what would make a program's replicas differ, or its checkpoints incomplete."""

import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradwire._connection import Error
from gradwire.torch import _parameters, _sketch
from gradwire.torch._accumulation import Accumulation
from gradwire.torch._buffers import is_statistic
from gradwire.torch._checksums import Checksums
from gradwire.torch._frozen import Frozen
from gradwire.torch._parts import Parts, live_objects, parameters_of

_UNFREEZE = (
    "was frozen when the Elastic was made, and no longer is. To train it later, leave it trainable"
    " until then, and freeze it just before `run`"
)


class _Layout:
    """Which modules, parameters and persistent buffers there are. It is checked twice a step."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._members = self._list_members()
        self._forms = self._list_forms()
        self._views = [
            view
            for module in parts.modules.values()
            for view in (module._modules.values(), module._parameters.values(), module._buffers)
        ]
        self._contents = self._list_contents()

    def _list_members(self) -> dict[str, object]:
        """A buffer may be replaced by another tensor, so only its name counts."""
        members: dict[str, object] = dict.fromkeys(self._parts.buffers())
        for owner, module in self._parts.modules.items():
            for key, member in (*module._modules.items(), *module._parameters.items()):
                members[f"{owner}.{key}".removeprefix("the model.")] = member
        return members

    def _list_forms(self) -> list[object]:
        return [(p.shape, p.dtype) for p in self._parts.parameters.values()]

    def _list_contents(self) -> list[object]:
        return list(itertools.chain.from_iterable(self._views))

    def _first_change(self) -> str | None:
        if (forms := self._list_forms()) != self._forms:
            changes = zip(self._parts.parameters, self._forms, forms, strict=True)
            return next(name for name, old, new in changes if old != new)
        contents = self._list_contents()
        if len(contents) == len(self._contents) and all(
            map(operator.is_, contents, self._contents)
        ):
            return None
        self._contents, was, now = contents, self._members, self._list_members()
        return next((k for k in (*was, *now) if was.get(k, self) is not now.get(k, self)), None)

    def check(self) -> None:
        if name := self._first_change():
            raise Error(
                f"{name} was replaced, added, removed or reshaped within the loop, which no"
                " other worker could load: make it before the loop, and copy values into it"
            )


def _leaves_behind(loss: Tensor) -> Iterator[Tensor]:
    """The tensors that a backward pass would give a gradient."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable"):
                yield node.variable
            pending += [source for source, _ in node.next_functions]


def _name_stray(tensor: Tensor) -> str:
    for module in live_objects(nn.Module):
        for name, parameter in vars(module).get("_parameters", {}).items():
            if parameter is tensor:
                return f"the {name} of a {type(module).__name__}({module.extra_repr():.80})"
    return f"a tensor of the shape {list(tensor.shape)}"


def _is_finite(tensor: Tensor) -> bool:
    """The sum is faster, but may overflow."""
    return math.isfinite(abs(tensor.detach().sum().item())) or bool(tensor.isfinite().all())


def written_error(name: str) -> Error:
    return Error(
        f"loss_of or the backward pass wrote to the parameter {name}, as an embedding with"
        " max_norm does. Workers compute different slots, so their replicas would differ:"
        " make that change in the loop's body, after the optimizer's step"
    )


class Rules:
    """Made before the first step, when the program has the structure that it must keep."""

    def __init__(self, parts: Parts, frozen: Frozen) -> None:
        self._parts, self._frozen = parts, frozen
        self._averaged: Mapping[str, Tensor] = parts.parameters
        self._unaveraged: dict[str, Tensor] = {}
        saved = {name: p for name, p in parts.parameters.items() if name not in frozen.parameters}
        self._weights = Checksums(saved)
        self._small_frozen = Checksums({} if frozen.is_large else frozen.parameters)
        self._layout = _Layout(parts)
        self._keys = self._take_scheduling()
        self._ever_finite = {name: p for name, p in saved.items() if _is_finite(p)}
        self._finite_buffers = {name for name, b in self._float_buffers().items() if _is_finite(b)}
        self._strays: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._has_other_optimizer = False
        self.has_stepped = False  # an optimizer of the program, in this body
        self._accumulation = Accumulation(parts)
        self._fail: Callable[[str], None]
        self._losses = 0
        self._next_search = 1

    def average(self, averaged: Mapping[str, Tensor]) -> None:
        """Says whose gradients travel. The other parameters must not be trained."""
        self._averaged = averaged
        parameters = self._parts.parameters.items()
        self._unaveraged = {
            n: p for n, p in parameters if n not in averaged and not p.requires_grad
        }

    def _take_scheduling(self) -> list[bool]:
        return ["initial_lr" in each.param_groups[0] for each in self._parts.optimizers.values()]

    def search(self, loss: Tensor) -> None:
        """Looks for tensors that get a gradient which is not averaged.

        It does so ever less often, unless the program has an optimizer that might be training them.
        """
        self._losses += 1
        if self._losses < self._next_search and not self._has_other_optimizer:
            return
        self._next_search = min(2 * self._losses, self._losses + 101)
        for leaf in _leaves_behind(loss):
            if self._parts.names.get(id(leaf)) not in self._averaged:
                self._strays[id(leaf)] = leaf

    def check_are_dense(self, gradients: Mapping[str, Tensor]) -> None:
        for name, gradient in gradients.items():
            if gradient.layout != torch.strided:
                raise _parameters.sparse_error(name)

    @contextmanager
    def watching_forward(self) -> Iterator[list[Tensor]]:
        """Around `loss_of` and the backward pass. It gives the saved parameters' checksums.

        Reading a large frozen model twice a step would take too long, so its versions stand in.
        """
        before, frozen = self._weights.take(), self._small_frozen.take()
        large = self._frozen.parameters if self._frozen.is_large else {}
        versions = [each._version for each in large.values()]
        yield before
        self._layout.check()
        self._check_frozen()
        written = (n for (n, p), v in zip(large.items(), versions, strict=True) if p._version != v)
        name = self._weights.first_change(before) or self._small_frozen.first_change(frozen)
        if name := name or next(written, None):
            raise written_error(name)

    def note_weights(self) -> None:
        """After a change that is not the loop's body's."""
        self._weights.take()

    def _check_frozen(self) -> None:
        for name, parameter in self._unaveraged.items():
            if parameter.requires_grad:
                raise Error(f"{name} {_UNFREEZE}")

    def _check_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        parts = self._parts
        if any(
            optimizer is each for each in (*parts.optimizers.values(), *parts.wrapped_optimizers)
        ):
            self.has_stepped = True
            return
        for parameter in parameters_of(optimizer):
            if name := parts.names.get(id(parameter)):
                reason = (
                    f"a {type(optimizer).__name__} that is not in `state` updates {name}, and a"
                    " restart would lose its state: make it before the loop, and put it in `state`"
                )
                self._fail(reason)
                raise Error(reason)
        self._has_other_optimizer = True

    @contextmanager
    def watching_optimizers(self, fail: Callable[[str], None]) -> Iterator[None]:
        """For as long as the worker is in the job, which `fail` ends."""
        self._fail = fail
        with register_optimizer_step_pre_hook(self._check_optimizer):
            yield

    @contextmanager
    def failing_the_job(self) -> Iterator[None]:
        """The other workers run the same program, and may not have noticed what it breaks."""
        try:
            yield
        except Error as error:
            self._fail(str(error))
            raise

    @contextmanager
    def watching_body(self) -> Iterator[None]:
        strays = [(tensor, _sketch.checksum(tensor)) for tensor in self._strays.values()]
        self.has_stepped = False
        yield
        self._layout.check()
        self._check_frozen()
        self._parts.check_optimizers()
        if self._take_scheduling() != self._keys:
            raise Error(
                "a scheduler was attached within the loop, and a restart would lose it: make it"
                " before the loop, and start it later with SequentialLR or LambdaLR"
            )
        for optimizer in self._parts.optimizers.values() if self._strays else ():
            for parameter in parameters_of(optimizer):
                if id(parameter) in self._strays:
                    raise self._stray_error(parameter)
        for tensor, before in strays:
            if _sketch.checksum(tensor) != before:
                raise self._stray_error(tensor)

    def check_gradients_are_used(self, steps: int) -> None:
        """After the body of a finite step."""
        if self.has_stepped or self._weights.first_change(self._weights.last) in self._averaged:
            self._accumulation.note_update()
        else:
            self._accumulation.note_no_update()
        if self._accumulation.is_evident(steps):
            raise Error(
                "the loop's body updates the weights only every few steps, but gradients do not add"
                " up over steps: each replaces the last, so the other batches would be lost. Update"
                " in every step, with more `slots` or with micro-batches within loss_of. To skip a"
                " step on purpose, call zero_grad() in it"
            )

    def _stray_error(self, tensor: Tensor) -> Error:
        name = self._parts.names.get(id(tensor)) or _name_stray(tensor)
        return Error(
            f"{name} gets a gradient from loss_of and is trained, but that gradient is not"
            " averaged: put its module and its optimizer in `state`"
        )

    def _float_buffers(self) -> dict[str, Tensor]:
        buffers = self._parts.buffers().items()
        return {n: b for n, b in buffers if b.is_floating_point() and b.layout == torch.strided}

    def first_non_finite(self) -> str | None:
        """The name of a parameter, a buffer or an optimizer's entry that is no longer finite."""
        for name, parameter in self._ever_finite.items():
            if not _is_finite(parameter):
                return name
        for name, buffer in self._float_buffers().items():
            # Any but a normalisation's statistics may hold an infinity, as a minimum or a mask.
            is_suspect = name in self._finite_buffers and not _is_finite(buffer)
            if is_suspect and (is_statistic(name) or buffer.isnan().any()):
                return name
        for owner, optimizer in self._parts.optimizers.items():
            for parameter, entries in optimizer.state.items():
                for key, value in entries.items() if isinstance(entries, dict) else ():
                    if isinstance(value, Tensor) and value.dim() > 0 and not _is_finite(value):
                        return f"{owner}'s {key} for {self._parts.names.get(id(parameter))}"
        return None
