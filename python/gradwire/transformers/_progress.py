"""What a Trainer carries from step to step beside its model, optimizer and scheduler."""

import copy
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy
import torch
from torch import Tensor
from transformers.trainer_callback import ExportableState, TrainerCallback

from gradwire.torch._parts import Undescribed
from gradwire.transformers import _files
from gradwire.transformers._events import is_reporter
from gradwire.transformers._tallies import add_metrics, side_metrics

_OF_THE_STATE = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("log_history", "best_metric", "best_global_step"),
)
_OF_THE_TRAINER = (
    *("current_flos", "_total_loss_scalar", "_globalstep_last_logged"),
    "_total_train_tokens",  # TRL's
)


def _is_plain(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(each is None or isinstance(each, int | float | numpy.number) for each in items)


class _CallbackState:
    """The attributes that a callback exports; or else its numbers, if they have changed.

    Those that have not are its settings, which may be the worker's own, or have been edited.
    """

    def __init__(self, callback: TrainerCallback) -> None:
        self._callback = callback
        self._first = copy.deepcopy(self._attributes())

    def _attributes(self) -> dict[str, Any]:
        if isinstance(self._callback, ExportableState):
            return dict(self._callback.state().get("attributes", {}))
        return {name: value for name, value in vars(self._callback).items() if _is_plain(value)}

    def save(self) -> dict[str, Any]:
        return {k: v for k, v in self._attributes().items() if v != self._first.get(k, self)}

    def load(self, saved: Mapping[str, Any]) -> None:
        """An attribute that now holds something else, such as an open file, is left alone."""
        present, wanted = self._attributes(), copy.deepcopy(self._first) | dict(saved)
        for name in present.keys() - wanted.keys():
            delattr(self._callback, name)
        for name, value in wanted.items():
            if isinstance(present.get(name), list) and isinstance(value, list):
                present[name][:] = value
            elif name in present or not hasattr(self._callback, name) or name in saved:
                setattr(self._callback, name, value)


class Progress(Undescribed):
    """It has a copy of the best weights, since a worker may not see the disk that they are on."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._trained = {name for name, p in trainer.model.named_parameters() if p.requires_grad}
        self._callbacks: dict[str, _CallbackState] = {}
        seen: Counter[str] = Counter()
        for callback in trainer.callback_handler.callbacks:
            if not is_reporter(callback):
                seen[name := type(callback).__name__] += 1
                self._callbacks[f"{name} {seen[name]}"] = _CallbackState(callback)
        self._best_step = 0
        self._other_weights: dict[str, Tensor] = {}  # the best, or the last once it is closed
        self.is_closed = False
        """The job's last step has ended its epoch, and has put the best weights in the model."""

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "state": {name: getattr(trainer.state, name) for name in _OF_THE_STATE},
            "trainer": {k: getattr(trainer, k) for k in _OF_THE_TRAINER if hasattr(trainer, k)},
            "control": dict(vars(trainer.control)),
            "loss": trainer._tr_loss,
            "metrics": dict(side_metrics(trainer).get("train", {})),
            "callbacks": {name: each.save() for name, each in self._callbacks.items()},
            "best_step": self._best_step,
            "other_weights": self._other_weights,
            "is_closed": self.is_closed,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        trainer = self._trainer
        vars(trainer.state).update(saved["state"])
        vars(trainer).update(saved["trainer"])
        vars(trainer.control).update(saved["control"])
        trainer._tr_loss.copy_(saved["loss"])
        side_metrics(trainer).get("train", {}).clear()
        add_metrics(trainer, "train", saved["metrics"])
        for name, each in self._callbacks.items():
            each.load(saved["callbacks"].get(name, {}))
        self._best_step, self._other_weights = saved["best_step"], saved["other_weights"]
        self.is_closed = saved["is_closed"]
        self.name_best_checkpoint()

    def _weights(self) -> dict[str, Tensor]:
        model = self._trainer.model
        saved = model.state_dict().keys()
        named = {n: p for n, p in model.named_parameters() if n in self._trained}
        return named | {name: b for name, b in model.named_buffers() if name in saved}

    def keep_if_best(self) -> None:
        """When a checkpoint is due. As in the stock Trainer, only those steps can be the best."""
        state = self._trainer.state
        if state.best_global_step == state.global_step:
            self._best_step = state.global_step
            weights = self._weights() if self._trainer.args.load_best_model_at_end else {}
            self._other_weights = {n: t.detach().to("cpu", copy=True) for n, t in weights.items()}
        self.name_best_checkpoint()

    def name_best_checkpoint(self) -> None:
        path = _files.checkpoint_path(self._trainer.args, self._best_step)
        self._trainer.state.best_model_checkpoint = path if self._best_step else None

    @torch.no_grad()
    def set_closed(self, is_closed: bool) -> None:
        """Exchanges the best weights and the last, so that a longer run goes on from the last."""
        weights = self._weights()
        for name, other in self._other_weights.items():
            self._other_weights[name] = weights[name].detach().to("cpu", copy=True)
            weights[name].copy_(other)
        self.is_closed = is_closed
