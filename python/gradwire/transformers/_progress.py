"""What a Trainer carries from step to step beside its model, optimizer and scheduler."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from gradwire.torch._parts import Undescribed
from gradwire.transformers import _files
from gradwire.transformers._attributes import Attributes, named_callbacks
from gradwire.transformers._tallies import add_metrics, side_metrics

_OF_THE_STATE = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("log_history", "best_metric", "best_global_step"),
)
_OF_THE_TRAINER = (
    *("current_flos", "_total_loss_scalar", "_globalstep_last_logged"),
    "_total_train_tokens",  # TRL's
)


class Progress(Undescribed):
    """It has a copy of the best weights, since a worker may not see the disk that they are on."""

    def __init__(self, trainer: Any, trainable: Collection[Tensor]) -> None:
        self._trainer = trainer
        ids = set(map(id, trainable))
        self._trained = {name for name, p in trainer.model.named_parameters() if id(p) in ids}
        self._others = {k: Attributes(v, True) for k, v in named_callbacks(trainer).items()}
        for name in ("train_dataset", "data_collator", "model"):
            self._others[name] = Attributes(getattr(trainer, name), has_containers=False)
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
            "loss": trainer._tr_loss.item(),
            "metrics": dict(side_metrics(trainer).get("train", {})),
            "attributes": {name: each.save() for name, each in self._others.items()},
            "best_step": self._best_step,
            "other_weights": self._other_weights,
            "is_closed": self.is_closed,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        trainer = self._trainer
        vars(trainer.state).update(saved["state"])
        vars(trainer).update(saved["trainer"])
        vars(trainer.control).update(saved["control"])
        trainer._tr_loss.fill_(saved["loss"])
        side_metrics(trainer).get("train", {}).clear()
        add_metrics(trainer, "train", saved["metrics"])
        for name, each in self._others.items():
            each.load(saved["attributes"].get(name, {}))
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
