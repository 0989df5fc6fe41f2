"""Names what cannot work in an elastic Trainer, before anything is trained."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import transformers
from packaging.version import Version
from torch.utils.data import IterableDataset
from transformers.trainer_utils import get_last_checkpoint

from gradwire._connection import Error
from gradwire.transformers import _files

_OLDEST, _TOO_NEW = Version("5.3"), Version("6.0.dev0")
_HOOK = "use gradwire.transformers.register with the stock Trainer"

_REASONS = {
    "deepspeed": "each worker holds a whole model and optimizer",
    "fsdp": f"each worker holds a whole model and optimizer. For FSDP2, {_HOOK}",
    "parallelism_config": "each worker holds a whole model and optimizer",
    "auto_find_batch_size": "all workers need the same batch size, whatever their memory",
    "push_to_hub": "uploads in the background would be lost with their worker. Call push_to_hub()"
    " after train()",
    "enable_jit_checkpoint": "a worker already hands over or saves its work on SIGTERM",
}

_HINTS = {
    "loss_of": "In a Trainer, loss_of is the loading of a batch and its training_step",
    "loop": "A Trainer's loop is its update and its callbacks",
    "`state`": "A Trainer's state has the numbers, tensors and modules that its callbacks hold",
    "scheduler": "The schedule follows from the number of steps and from the warm-up",
    "lr of the optimizer was": "The first rate also follows from the warm-up",
    "another name": "The job's name is run_name, or else the last part of output_dir",
}


def check_version() -> None:
    if not _OLDEST <= Version(transformers.__version__) < _TOO_NEW:
        raise Error(
            f"gradwire.transformers.Trainer needs transformers {_OLDEST} or a later 5.x, and this"
            f" is {transformers.__version__}"
        )


def check_arguments(args: transformers.TrainingArguments) -> None:
    for name, reason in _REASONS.items():
        if getattr(args, name, None):
            raise Error(f"{name} cannot work in an elastic job: {reason}")
    optimizer = str(getattr(args.optim, "value", args.optim))
    if "lomo" in optimizer or "layerwise" in optimizer:
        raise Error(
            f"optim={optimizer!r} cannot work in an elastic job: it updates the weights during the"
            " backward pass, before the gradients have been averaged"
        )
    if args.world_size > 1:
        raise Error(
            f"this is one of {args.world_size} processes of torchrun or accelerate, and an elastic"
            f" job has no ranks: start each copy with plain python, or {_HOOK}"
        )
    if args.n_gpu > 1:
        raise Error(
            f"this process sees {args.n_gpu} GPUs, and a worker uses one: start a copy for each,"
            " with CUDA_VISIBLE_DEVICES set to that GPU"
        )


def check_local_steps(args: transformers.TrainingArguments) -> None:
    if args.fp16:
        raise Error(
            "fp16 cannot work with local_steps, since each slot would find its own loss scale: use"
            " bf16"
        )
    if args.eval_on_start:
        raise Error(
            "eval_on_start cannot work with local_steps, since the first events come after a round:"
            " call evaluate() before train()"
        )


def check_training(
    trainer: transformers.Trainer, checkpoint: str | bool | None, trial: object
) -> int:
    """Returns the step of the checkpoint, or 0."""
    if trial is not None:
        raise Error("hyperparameter_search cannot work in an elastic job: run a job for each trial")
    if isinstance(trainer.train_dataset, IterableDataset):
        raise Error(
            "train_dataset can only be iterated, and a worker must be able to load any batch by"
            " itself: use a data set that has __getitem__ and __len__, without streaming"
        )
    if checkpoint is True:
        checkpoint = get_last_checkpoint(trainer.args.output_dir)  # type: ignore[no-untyped-call]
    if checkpoint and not _files.is_of_job(str(checkpoint), trainer.args):
        raise Error(
            f"resume_from_checkpoint is {checkpoint}, which this job has not written. A job resumes"
            " from its own checkpoints by itself. To start from those weights, load them with"
            " from_pretrained, and take another output_dir"
        )
    found = re.search(r"-(\d+)/*$", str(checkpoint or ""))
    return int(found[1]) if found else 0


@contextmanager
def in_trainers_terms() -> Iterator[None]:
    """The job's errors speak of an elastic loop, which a Trainer's user has never seen."""
    try:
        yield
    except Error as error:
        hints = (hint for word, hint in _HINTS.items() if word in str(error))
        error.args = (". ".join([str(error), *hints]),)
        raise
