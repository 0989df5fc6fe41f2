"""One line for Lightning: `Trainer(callbacks=[gradwire.lightning.Callback("name")])`."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from gradwire.torch import _hook

__all__ = ["Callback"]


def _installed_callback_classes() -> list[type]:
    """Lightning comes as two packages, and each accepts only subclasses of its own Callback."""
    found = [
        importlib.import_module(name).Callback
        for name in ("lightning", "pytorch_lightning")
        if importlib.util.find_spec(name)
    ]
    if not found:
        raise ModuleNotFoundError("gradwire.lightning needs Lightning: pip install lightning")
    return found


if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Base
    from lightning.pytorch import LightningModule, Trainer
else:

    class _Base(*_installed_callback_classes()):
        pass


class Callback(_Base):
    """Has the servers average the gradients of each `fit`, which is one run of the job.

    It takes the keywords of `gradwire.torch.register`. The strategy must be DDP, or one in which
    the module calls `fully_shard`.
    """

    def __init__(self, job: str, **options: Any) -> None:
        _hook.check_options(job, options)
        self.hook: _hook.Hook | None = None
        """What `register` returned, while `fit` trains."""
        self._job, self._options = job, options

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """By now the strategy has wrapped the module, and a checkpoint has been loaded."""
        model = trainer.strategy.model
        assert model is not None
        self.hook = _hook.register(model, self._job, **self._options)

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._close()

    def on_exception(
        self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException
    ) -> None:
        """Lightning is still handling the exception, so closing fails the job with its words."""
        self._close()

    def _close(self) -> None:
        hook, self.hook = self.hook, None
        if hook:
            hook.close()
