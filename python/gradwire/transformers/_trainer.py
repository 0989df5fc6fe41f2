"""Hugging Face's Trainer as an elastic worker. These are all the methods that it overrides."""

import os
from contextlib import ExitStack
from typing import Any

import torch
import transformers
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from gradwire._connection import Error
from gradwire.torch import _generators
from gradwire.torch._description import Seeding
from gradwire.transformers import _evaluation, _files, _refusals
from gradwire.transformers._events import Events
from gradwire.transformers._replacing import replaced
from gradwire.transformers._run import Run

_OPTIONS = (
    *("local_steps", "codec", "ratio", "config", "on_change", "reproducible", "settings"),
    *("coordinator", "tls", "insecure", "listen", "advertise"),
)


def _settle_seeding(args: transformers.TrainingArguments | None) -> Seeding:
    """Trainer seeds PyTorch, which hides whether the model was made from a seed.

    A subclass may also make adapters before that. If nothing has been drawn yet, they get the seed.
    """
    seeding = Seeding(torch.device("cpu"))
    if seeding.is_unused and not seeding.traits:
        transformers.set_seed(args.seed if args else transformers.TrainingArguments.seed)
        seeding = Seeding(torch.device("cpu"))
    if seeding.is_unused:
        seeding.scope = f"seed {torch.initial_seed()}"
    return seeding


class Trainer(transformers.Trainer):
    """A Trainer of which any number of copies make up one job, and may die and join at any time.

    The job is what one process would compute, and its slots are the `gradient_accumulation_steps`.
    Beside Trainer's own arguments, it takes these keywords of `gradwire.torch.Elastic`:
    `local_steps`, `codec`, `ratio`, `config`, `on_change`, `reproducible`, `settings`,
    `coordinator`, `tls`, `insecure`, `listen` and `advertise`.

    For a subclass of Trainer, name this one first: `class Mine(Trainer, SFTTrainer): pass`.
    """

    digest: str | None = None
    """Of the final weights, once the job has succeeded."""

    _events: Events | None = None  # of the last `train`
    _run: Run | None = None  # while it is in the job
    _resumed_step = 0
    _finished_name = ""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        _refusals.check_version()
        self._job_options = {name: keywords.pop(name) for name in _OPTIONS if name in keywords}
        args = arguments[1] if len(arguments) > 1 else keywords.get("args")
        if args is not None:
            _refusals.check_arguments(args)
        self._seeding = _settle_seeding(args)
        super().__init__(*arguments, **keywords)

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        *arguments: Any,
        **keywords: Any,
    ) -> TrainOutput:
        """Returns once the job has succeeded. A job that is run again resumes by itself."""
        _refusals.check_arguments(self.args)
        if self._job_options.get("local_steps", 1) != 1:
            _refusals.check_local_steps(self.args)
        self._resumed_step = _refusals.check_training(self, resume_from_checkpoint, trial)
        name = _files.job_name(self.args)
        if name == self._finished_name and self.model_init is None:
            raise Error(
                f"this trainer has finished job {name}: set another args.run_name to train on"
            )
        self._events = Events(self.callback_handler)
        with self._events.installed(), _refusals.in_trainers_terms(), ExitStack() as unseeded:
            if hasattr(self.data_collator, "create_rng"):  # its own generator would be a stream
                unseeded.enter_context(replaced(self.data_collator, "seed", None))
            output = super().train(None, None, *arguments, **keywords)
        self._finished_name = name
        return output

    def _run_epoch(self, *, model: Any, train_dataloader: Any, **others: Any) -> None:  # type: ignore[override]
        """Runs all epochs, since a worker may join in any of them, or be sent back to any."""
        assert self._events
        run = Run(self, model, train_dataloader, self._events, self._seeding, self._job_options)
        with replaced(self, "_run", run):
            self.digest = run.train(
                others["ignore_keys_for_eval"], others["start_time"], self._resumed_step
            )
        self.control.should_training_stop = True
        if not os.path.isdir(self.state.best_model_checkpoint or ""):
            self.state.best_model_checkpoint = None  # it was written on another machine

    def _evaluate(self, *arguments: Any, **keywords: Any) -> dict[str, float]:
        """`eval_on_start` waits for the first step, so that the job does it once."""
        is_early = self.is_in_train and not self._run
        return {} if is_early else super()._evaluate(*arguments, **keywords)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        given = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        loop = super().evaluation_loop
        if not self._run:
            return loop(*given)
        if prediction_loss_only is None:
            prediction_loss_only = self.args.prediction_loss_only
        if prediction_loss_only and _evaluation.can_be_spread(loop, dataloader):
            job = self._run.job
            return _evaluation.spread(self, job, dataloader, ignore_keys, metric_key_prefix)
        with _generators.seeded("evaluation", self.args.device):
            return loop(*given)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        assert self._run
        assert self._events
        self.store_flos()
        self._run.progress.keep_if_best()
        with self._events.once("checkpoint") as is_mine:
            if is_mine:
                _files.begin_checkpoint(self.args, self.state.global_step)
                super()._save_checkpoint(model, trial)
        self._run.progress.name_best_checkpoint()

    def _load_best_model(self) -> None:
        """The job's last step has done that, from a copy that every worker has."""

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Any number of workers may call it. Each file appears once, and whole."""
        if _internal_call:
            super().save_model(output_dir, _internal_call)
            return
        with _files.publishing(output_dir or str(self.args.output_dir)) as staged:
            super().save_model(staged)

    def is_world_process_zero(self) -> bool:
        return self._events.is_writer if self._events else True

    def is_local_process_zero(self) -> bool:
        return self.is_world_process_zero()
