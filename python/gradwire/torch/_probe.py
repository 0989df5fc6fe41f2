"""The probe: one slot's loss and gradient, at weights that every worker can make for itself.

Computed again, it shows whether `loss_of` is a function of its arguments. Compared with the job's,
it shows other code or other data. It does not use the first weights, which need not be seeded.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from gradwire._connection import Error
from gradwire._traits import Trait
from gradwire.torch import _generators, _sketch
from gradwire.torch._buffers import Buffers, is_statistic
from gradwire.torch._constants import constant_buffers, is_permutation
from gradwire.torch._description import bytes_digest
from gradwire.torch._outside import Caches
from gradwire.torch._parts import Parts
from gradwire.torch._rules import Rules

_GROUPS = 8
_NOISE_PERIOD = 65521
_GAINS = ("weight", "scale", "gamma", "var")  # vectors with these endings usually lie near 1

# By how much the weights are nudged, to see what other rounding would do to the gradient. Each is
# well above its type's own rounding, and a GPU may use TF32.
_NUDGE_FP32, _NUDGE_GPU, _NUDGE_16_BITS = 2**-14, 2**-10, 2**-7
_MARGIN = 4  # the tolerance, as a multiple of that effect

_MEANING = "loss_of, the model's code or the data differs, as random data does if it is not seeded"
_REMEDY = (
    "Choose the samples from `step` and `slot` alone, and put all else that changes in `state`; or,"
    " for a stream, pass reproducible=False"
)


@dataclass
class _Reading:
    loss: float
    weight: int
    sketches: list[tuple[float, ...]]  # one for each group of parameters
    nudge: float  # that suits the precision of the gradient
    is_portable: bool  # it took no random numbers from a GPU

    @property
    def gradient(self) -> list[float]:
        return [value for sketch in self.sketches for value in sketch]

    @property
    def loss_tolerance(self) -> float:
        """The loss may be a small difference of large terms, which the gradient's length shows."""
        length = math.hypot(*self.gradient)
        return self.nudge * (abs(self.loss) + (0.2 * length if math.isfinite(length) else 0))

    @property
    def gradient_share(self) -> float:
        return max(2**-7, _MARGIN * self.nudge)

    def differs_from(self, other: "_Reading") -> bool:
        """Of the same worker. What is not finite cannot be compared."""
        distance = math.dist(self.gradient, other.gradient)
        return (
            self.weight != other.weight
            or abs(self.loss - other.loss) > self.loss_tolerance
            or distance > self.gradient_share * math.hypot(*self.gradient)
        )


def _noise_like(key: str, tensor: Tensor) -> Tensor:
    count = tensor.numel()
    period = torch.from_numpy(_sketch.noise(key, min(count, _NOISE_PERIOD))).to(tensor.device)
    return period.repeat(-(-count // _NOISE_PERIOD))[:count].view(tensor.shape)


def _known_values(name: str, tensor: Tensor) -> Tensor:
    """Of about the size that PyTorch's layers start with. Vectors are positive, as some must be."""
    if not tensor.is_floating_point():
        return torch.arange(len(tensor))  # in the place of a permutation
    noise = _noise_like(name, tensor)
    if tensor.dim() >= 2:
        return noise.mul_(min(tensor[0].numel() ** -0.5, 0.25))
    return noise.mul_(0.1).add_(1) if name.endswith(_GAINS) else noise.mul_(0.04).add_(0.05)


def _has_few_bits(gradient: Tensor) -> bool:
    """Under autocast, a matrix's gradient is fp32 whose lowest bits are zeros."""
    if gradient.dtype != torch.float32:
        return gradient.element_size() < 4
    if gradient.dim() < 2:  # so is that of a bias before a norm, which is rounding alone
        return False
    bits = gradient.flatten()[:256].contiguous().view(torch.int32).cpu().numpy()
    bits = bits[bits != 0]
    return len(bits) >= 4 and bool((bits & 0xFF == 0).mean() > 0.5)


class Probe:
    """`loss_of` seeds the generators itself. Whatever a probe changes in the modules is undone."""

    def __init__(
        self,
        parts: Parts,
        rules: Rules,
        replaced: Mapping[str, Tensor],
        loss_of: Callable[[int, int], tuple[Tensor, int]],
        device: torch.device,
        caches: Caches,
    ) -> None:
        """`replaced` has the parameters that may begin with other values on another worker."""
        self._parts, self._rules, self._loss_of, self._device = parts, rules, loss_of, device
        self._replaced, self._caches = replaced, caches
        self._trained = {name: p for name, p in parts.parameters.items() if p.requires_grad}
        self._groups = _sketch.in_groups(self._trained, _GROUPS)
        self._buffers = Buffers(parts)
        self._permutations = [name for name, b in parts.buffers().items() if is_permutation(b)]
        self._uses_known_weights = True
        self._first: _Reading
        self.reached: set[str] = set()
        """The parameters that got a gradient."""

    def _variable_tensors(self) -> dict[str, Tensor]:
        buffers = {name: b for name, b in self._parts.buffers().items() if b.numel() > 1}
        named = {**self._replaced, **buffers}.items()
        return {name: t for name, t in named if t.is_floating_point() and t.numel() > 0}

    def _scope(self) -> str:
        """A buffer that has no known values may be random. Then only equal ones give one probe."""
        known = {*self._variable_tensors(), *self._permutations, *constant_buffers(self._parts)}
        others = [
            buffer
            for name, buffer in self._parts.buffers().items()
            if name not in known and not is_statistic(name) and buffer.layout == torch.strided
        ]
        return "known weights" + (f" and buffers {bytes_digest(others)}" if others else "")

    @contextmanager
    def _known_state(self) -> Iterator[None]:
        buffers = self._parts.buffers()
        tensors = self._variable_tensors() | {name: buffers[name] for name in self._permutations}
        kept = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors.values()]
        try:
            with torch.no_grad():
                for name, tensor in tensors.items() if self._uses_known_weights else ():
                    tensor.copy_(_known_values(name, tensor))
            yield
        finally:
            with torch.no_grad():
                for tensor, values in kept:
                    tensor.copy_(values)

    @contextmanager
    def _slot(self) -> Iterator[None]:
        self._buffers.remember()
        try:
            for parameter in self._trained.values():
                parameter.grad = None
            with torch.enable_grad():
                yield
        finally:
            self._buffers.restore()
            for parameter in self._trained.values():
                parameter.grad = None

    def _read(self) -> _Reading:
        with self._slot():
            loss, weight = self._loss_of(1, 0)
            if loss.requires_grad:
                loss.backward()  # type: ignore[no-untyped-call]
            gradients = {name: p.grad for name, p in self._trained.items() if p.grad is not None}
        self._rules.check_are_dense(gradients)
        self.reached |= gradients.keys()
        sketches = [_sketch.sketch(map(gradients.get, run)) for run in self._groups.values()]
        is_coarse = loss.element_size() < 4 or any(map(_has_few_bits, gradients.values()))
        fine = _NUDGE_GPU if self._device.type == "cuda" else _NUDGE_FP32
        is_portable = not _generators.has_drawn_on_gpu(self._device)
        return _Reading(
            loss.item(), weight, sketches, _NUDGE_16_BITS if is_coarse else fine, is_portable
        )

    def _read_nudged(self, nudge: float) -> _Reading:
        with torch.no_grad():
            for name, tensor in self._variable_tensors().items():
                tensor.mul_(_noise_like(f"nudge {name}", tensor).mul_(nudge).add_(1))
        return self._read()

    def _traits(self, reading: _Reading, nudged: _Reading, scope: str) -> list[Trait]:
        """The loss comes first, and has the tighter bound: it does not jump when a ReLU flips."""
        if not reading.is_portable:
            scope += f" on {torch.cuda.get_device_name(self._device)}"
        tolerance = _MARGIN * abs(nudged.loss - reading.loss) + reading.loss_tolerance
        traits = [
            Trait("the weight of step 1, slot 0", str(reading.weight), scope=scope),
            Trait(
                "the loss of step 1",
                _MEANING,
                scope=scope,
                sketch=(reading.loss,),
                tolerance=tolerance,
            ),
        ]
        for title, sketch, other in zip(
            self._groups, reading.sketches, nudged.sketches, strict=True
        ):
            tolerance = _MARGIN * math.dist(sketch, other)
            tolerance += reading.gradient_share * math.hypot(*sketch)
            name = f"the gradient of {title}"
            traits.append(Trait(name, _MEANING, scope=scope, sketch=sketch, tolerance=tolerance))
        return traits

    def _check_caches(self, step: int, slot: int, expected: float, tolerance: float) -> None:
        """A worker that begins with that slot must get what one gets that has computed others."""
        loss = expected
        with self._caches.emptied(), self._slot():
            loss = self._loss_of(step, slot)[0].item()
        if abs(loss - expected) > tolerance:
            raise Error(
                f"loss_of({step}, {slot}) depends on what earlier calls have left in"
                f" {' or '.join(self._caches.names)}, and workers make different calls. {_REMEDY}"
            )

    def _measure(self, other_step: int, other_slot: int, scope: str) -> list[Trait]:
        """Another slot comes between the two readings, in case `loss_of` keeps its last batch."""
        with self._known_state():
            with self._rules.watching_forward():
                first = self._read()
            if self._uses_known_weights and not math.isfinite(first.loss):
                raise FloatingPointError
            with self._slot():
                later_loss = self._loss_of(other_step, other_slot)[0].item()
            if first.differs_from(self._read()):
                raise Error(
                    "loss_of(1, 0) gave two different results for the same weights, so it reads an"
                    f" iterator, a generator of its own or other changing state. {_REMEDY}"
                )
            if self._caches.names:
                self._check_caches(other_step, other_slot, later_loss, first.loss_tolerance)
            nudged = self._read_nudged(first.nudge)
        self._first = first
        traits = self._traits(first, nudged, scope)
        name, like = f"the loss of step {other_step}, slot {other_slot}", traits[1]
        tolerance = _MARGIN * (like.tolerance + first.nudge * abs(later_loss))
        later = Trait(name, _MEANING, scope=like.scope, sketch=(later_loss,), tolerance=tolerance)
        return [*traits, later]

    def take(self, steps: int, slots: int, weights_scope: str) -> list[Trait]:
        """`weights_scope` is the same on workers whose first weights must be."""
        try:
            return self._measure(min(steps, 2), slots - 1, self._scope())
        except Error:
            raise
        except Exception:
            # The model may need its weights in some range. Any other fault will come again.
            self._uses_known_weights = False
        try:
            return self._measure(min(steps, 2), slots - 1, weights_scope)
        except StopIteration as error:
            raise Error(f"loss_of reads an iterator, which has run out. {_REMEDY}") from error

    def is_unchanged(self) -> bool:
        with self._known_state():
            return not self._first.differs_from(self._read())

    def revisit(self, step: int, slot: int) -> None:
        """Lets `loss_of` set again what it sets for its step, such as a module's temperature."""
        with self._slot():
            self._loss_of(step, slot)


def changed_error(step: int, suspects: list[str]) -> Error:
    culprit = " or ".join(suspects[:3]) or "something, such as an attribute of a module"
    return Error(
        f"loss_of reads {culprit}, which the loop's body or loss_of itself has changed and no"
        f" checkpoint holds: after step {step}, loss_of(1, 0) gives another result for the same"
        f" state. {_REMEDY}"
    )
