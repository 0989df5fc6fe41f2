"""The figures that a Trainer adds up over its batches, although each worker sees only some."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradwire.torch._buffers import Counters

_METRIC_LIMIT = 30
_COUNTS = 3  # the operations, the input tokens, and TRL's tokens
_FIGURES = _COUNTS + 2 * _METRIC_LIMIT  # then come each slot's loss, and whether that is finite

Metrics = dict[str, list[float]]


def side_metrics(trainer: Any) -> dict[str, Metrics]:
    """TRL's trainers keep lists of values by mode and name, and log their means."""
    metrics = getattr(trainer, "_metrics", None)
    return metrics if isinstance(metrics, dict) and "train" in metrics else {}


@contextmanager
def capturing(trainer: Any, mode: str) -> Iterator[Metrics]:
    """Keeps what the block adds to those metrics away from them."""
    metrics = side_metrics(trainer)
    earlier, captured = metrics.get(mode, {}), defaultdict[str, list[float]](list)
    metrics[mode] = captured
    try:
        yield captured
    finally:
        metrics[mode] = earlier


def add_metrics(trainer: Any, mode: str, captured: Mapping[str, list[float]]) -> None:
    metrics = side_metrics(trainer).get(mode, {})
    for name, values in captured.items():
        metrics.setdefault(name, []).extend(values)


class Tallies(Counters):
    """A step moves a buffer of this name by the mean of its slots' changes."""

    running_mean: Tensor

    def __init__(self, slots: int, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(_FIGURES + 2 * slots, device=device))
        self._names: list[str] | None = None  # of the metrics that the first batch has given

    @contextmanager
    def measuring(self, trainer: Any, batch: Any) -> Iterator[None]:
        """Around one batch's training step. The trainer's own counts stay as they are."""
        state, own_tokens = trainer.state, getattr(trainer, "_total_train_tokens", 0)
        input_tokens = state.num_input_tokens_seen
        try:
            trainer._track_num_input_tokens(batch)
            values = [trainer.floating_point_ops(batch), state.num_input_tokens_seen - input_tokens]
            state.num_input_tokens_seen = input_tokens
            with capturing(trainer, "train") as captured:
                yield
            values.append(getattr(trainer, "_total_train_tokens", 0) - own_tokens)
        finally:
            if hasattr(trainer, "_total_train_tokens"):
                trainer._total_train_tokens = own_tokens
        if self._names is None:
            self._names = sorted(captured)[:_METRIC_LIMIT]
        for name in self._names:
            values += [sum(captured[name]), len(captured[name])]
        figures = torch.tensor(list(map(float, values)), device="cpu")
        self.running_mean[: len(values)] = figures.nan_to_num(0, 0, 0)

    def note_loss(self, slot: int, loss: Tensor) -> None:
        pair = torch.stack([loss.float().nan_to_num(0, 0, 0), loss.isfinite()]).flatten()
        self.running_mean[_FIGURES + 2 * slot :][:2] = pair

    def losses(self, batches: int) -> list[float]:
        """Of a committed step's batches. One that was not finite is NaN."""
        pairs = (self.running_mean[_FIGURES:].double() * batches).view(-1, 2)[:batches].tolist()
        return [loss if is_finite else math.nan for loss, is_finite in pairs]

    def collect(self, trainer: Any, batches: int) -> None:
        """Adds a committed step's figures to the trainer's."""
        operations, input_tokens, own_tokens, *sums = (
            self.running_mean.double() * batches
        ).tolist()
        self.running_mean.zero_()
        trainer.current_flos += operations
        trainer.state.num_input_tokens_seen += round(input_tokens)
        pairs = zip(self._names or (), sums[::2], map(round, sums[1::2]), strict=False)
        add_metrics(trainer, "train", {k: [total / n] * n for k, total, n in pairs if n})
        if hasattr(trainer, "_total_train_tokens"):
            trainer._total_train_tokens += round(own_tokens)
            if "num_tokens" in (self._names or ()):
                side_metrics(trainer)["train"]["num_tokens"] = [trainer._total_train_tokens]
