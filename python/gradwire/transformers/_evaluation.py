"""An evaluation of the loss alone, whose batches the workers divide.

Predictions are too large to share. Where they are needed, each worker runs the stock loop.
"""

import itertools
import math
from typing import Any

import transformers
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer_utils import EvalLoopOutput

from gradwire.transformers._job import Job
from gradwire.transformers._tallies import add_metrics, capturing


def can_be_spread(loop: Any, batches: Any) -> bool:
    """`loop` is the method that would run otherwise, which a subclass may have replaced."""
    is_indexed = isinstance(batches, DataLoader) and not isinstance(
        batches.dataset, IterableDataset
    )
    return loop.__func__ is transformers.Trainer.evaluation_loop and is_indexed and len(batches) > 0


def spread(
    trainer: Any, job: Job, batches: DataLoader[Any], ignored_keys: list[str] | None, prefix: str
) -> EvalLoopOutput:
    """As in the stock loop, a batch's loss counts once for each of its samples."""
    trainer.model.eval()
    trainer.optimizer.eval()
    trainer.callback_handler.eval_dataloader = batches

    def measure(batch: Any, samples: int) -> tuple[float | None, int, dict[str, list[float]]]:
        with capturing(trainer, "eval") as captured:
            loss, *_ = trainer.prediction_step(trainer.model, batch, True, ignored_keys)
        trainer.callback_handler.on_prediction_step(trainer.args, trainer.state, trainer.control)
        metrics = {name: list(map(float, values)) for name, values in captured.items()}
        return None if loss is None else float(loss), samples, metrics

    losses = []
    for loss, samples, metrics in itertools.chain(*job.spread(batches).run(measure, list)):
        add_metrics(trainer, "eval", metrics)
        losses += [] if loss is None else [(loss, samples)]
    if trainer.args.logging_nan_inf_filter:
        losses = [each for each in losses if math.isfinite(each[0])] or losses
    total, weight = sum(loss * n for loss, n in losses), sum(n for _, n in losses)
    means = {f"{prefix}_loss": total / weight} if losses else {}
    return EvalLoopOutput(None, None, means, trainer.num_examples(batches))  # type: ignore[arg-type]
