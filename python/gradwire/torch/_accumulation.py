"""Notices a body that leaves gradients to add up over steps, which each step would replace."""

from collections import deque

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire.torch import _sketch
from gradwire.torch._parts import Parts, leaves

_CYCLES = 8  # in a row with unused steps, which no skipping of bad steps would give


class Accumulation:
    """A step is unused if its body neither changes a weight nor clears or keeps the gradients.

    Some may be, after a spike of the loss or in a warm-up. It is their rhythm that shows intent.
    """

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._unused = 0
        self._gaps: deque[int] = deque(maxlen=_CYCLES)  # the unused steps before each update
        self._kept: list[int] | None = None

    def _keeps_gradients(self) -> bool:
        """The body may add them up by itself, in an object in `state`."""
        others = [p for p in self._parts.state.values() if not isinstance(p, nn.Module | Optimizer)]
        tensors = leaves([each.state_dict() for each in others])
        kept = [_sketch.checksum(each) for each in tensors if isinstance(each, Tensor)]
        before, self._kept = self._kept, kept
        return before not in (None, kept)

    def note_update(self) -> None:
        self._gaps.append(self._unused)
        self._unused = 0

    def note_no_update(self) -> None:
        gradients = (p.grad for p in self._parts.parameters.values() if p.grad is not None)
        if any(each.any() for each in gradients) and not self._keeps_gradients():
            self._unused += 1
        else:
            self._unused = 0

    def is_evident(self, steps: int) -> bool:
        gaps = self._gaps
        if not gaps or 0 in gaps:
            return False
        is_regular = len(gaps) >= 2 and gaps[-1] == gaps[-2]
        is_whole_job = sum(gaps) + len(gaps) + self._unused == steps
        return is_regular or len(gaps) == _CYCLES or is_whole_job
