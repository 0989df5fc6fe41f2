"""When the probe is repeated, to see whether `loss_of` still depends on the state alone."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from torch import Tensor

from gradwire.torch._outside import AtStart, Watch
from gradwire.torch._parts import Parts
from gradwire.torch._probe import Probe, changed_error
from gradwire.torch._structure import Structure

# The repeats before checkpoints and handovers may take this much, and this share of the run.
_FREE_SECONDS, _SHARE = 0.25, 0.003


class Rechecks:
    """It is after this worker's first step, when something that `loss_of` reads first changes,
    before a state is saved, and at the end."""

    def __init__(
        self, probe: Probe | None, watch: Watch, parts: Parts, at_start: AtStart, steps: int
    ) -> None:
        self._probe, self._watch, self._parts, self._at_start = probe, watch, parts, at_start
        self._steps = steps
        self._step = self._checked_step = 0
        self._is_due = True
        self.may_call_loss: Callable[[], bool] = lambda: True
        """Not once a signal may have killed the workers of its loader."""
        self._began, self._spent_seconds = time.monotonic(), 0.0
        self._last_seconds = 0.0  # that a repeat took

    def after_body(self, step: int) -> None:
        self._step = step
        self._watch.check()
        if self._probe and (self._watch.has_news() or self._is_due):
            self._repeat(self._probe)

    def before_save(self) -> None:
        now = time.monotonic()
        budget = _FREE_SECONDS + _SHARE * (now - self._began)
        is_affordable = self._spent_seconds + self._last_seconds <= budget
        is_new = self._step != self._checked_step
        if self._probe and is_new and (is_affordable or self._step == self._steps):
            self._repeat(self._probe)
            self._spent_seconds += time.monotonic() - now

    @contextmanager
    def _keeping_settings(self) -> Iterator[None]:
        """`loss_of` may set a rate or freeze a module, and would leave them as for step 1."""
        structure = Structure(self._parts)
        groups = [group for each in self._parts.optimizers.values() for group in each.param_groups]
        settings = [dict(group) for group in groups]
        tensors = [(v, v.clone()) for g in groups for v in g.values() if isinstance(v, Tensor)]
        try:
            yield
        finally:
            structure.load({})
            for group, kept in zip(groups, settings, strict=True):
                group.update(kept)
            for tensor, values in tensors:
                tensor.detach().copy_(values)

    def _repeat(self, probe: Probe) -> None:
        if not self.may_call_loss():
            return
        self._checked_step, self._is_due = self._step, False
        began = time.monotonic()
        with self._keeping_settings():
            if _has_changed(probe):
                with self._at_start():  # loss_of may rightly depend on the state
                    suspects = self._watch.suspects()
                    if _has_changed(probe):
                        raise changed_error(self._step, suspects)
            if self._step == self._steps:
                probe.revisit(self._step, 0)
        self._last_seconds = time.monotonic() - began


def _has_changed(probe: Probe) -> bool:
    """The first step's data may be gone by now. Any real fault will show in a real step."""
    with suppress(Exception):
        return not probe.is_unchanged()
    return False
