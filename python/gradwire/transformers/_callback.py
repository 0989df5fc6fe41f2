"""The hook for a stock Trainer under torchrun or `accelerate launch`."""

from typing import Any

import transformers

from gradwire._connection import Error
from gradwire.torch import _fsdp, _hook


class HookCallback(transformers.TrainerCallback):
    """It keeps the trainer, because a callback is handed the model without its DDP wrapper."""

    def __init__(self, trainer: transformers.Trainer, job: str, options: dict[str, Any]) -> None:
        self.hook: _hook.Hook | None = None
        """What `gradwire.torch.register` returned, while `train` runs."""
        self._trainer, self._job, self._options = trainer, job, options

    def on_train_begin(self, *arguments: Any, **keywords: Any) -> None:
        model = self._trainer.model_wrapped
        is_unwrapped = model is self._trainer.model and not _fsdp.sharded_modules(model)
        if is_unwrapped and self._trainer.args.world_size > 1:
            raise Error(
                "Trainer has wrapped the model in neither DDP nor FSDP2, so nothing would average"
                " its gradients. If evaluate() ran before train(), use eval_on_start=True instead"
            )
        self.hook = _hook.register(model, self._job, **self._options)

    def on_train_end(self, *arguments: Any, **keywords: Any) -> None:
        hook, self.hook = self.hook, None
        if hook:
            hook.close()


def register(trainer: transformers.Trainer, job: str, **options: Any) -> HookCallback:
    """Has the servers average the gradients of each `trainer.train()`, which is one run of the job.

    Call it on every rank. It takes the keywords of `gradwire.torch.register`, and replaces an
    earlier call for the same trainer.
    """
    _hook.check_options(job, options)
    callback = HookCallback(trainer, job, options)
    trainer.pop_callback(HookCallback)
    trainer.add_callback(callback)
    return callback
