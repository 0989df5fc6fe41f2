"""A Trainer's job name, and what its workers write in their output directory."""

import filecmp
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from transformers import TrainingArguments

from gradwire._traits import digest

_MARK = "gradwire_job.txt"
_STAGING = ".gradwire-partial-"
_ABANDONED_SECONDS = 24 * 3600
_NAME_LIMIT = 63
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def job_name(args: TrainingArguments) -> str:
    """A name that has to be altered gets a digest, so that two do not become one."""
    is_named = args.run_name and args.run_name != args.output_dir
    given = str(args.run_name) if is_named else Path(os.path.abspath(str(args.output_dir))).name
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", given).lstrip("._-")
    if name == given and 0 < len(name) <= _NAME_LIMIT:
        return name
    return f"{name[: _NAME_LIMIT - 9] or 'job'}-{digest(given)}"


def checkpoint_path(args: TrainingArguments, step: int) -> str:
    return os.path.join(str(args.output_dir), f"checkpoint-{step}")


def begin_checkpoint(args: TrainingArguments, step: int) -> None:
    """Scripts pass their newest checkpoint to `train`, which must know it for the job's own."""
    directory = Path(checkpoint_path(args, step))
    directory.mkdir(parents=True, exist_ok=True)
    (directory / _MARK).write_text(job_name(args))


def is_of_job(checkpoint: str, args: TrainingArguments) -> bool:
    """Another worker may have only just made the directory, or removed it."""
    mark = Path(checkpoint, _MARK)
    if not os.path.isdir(checkpoint):
        return Path(checkpoint).parent.resolve() == Path(str(args.output_dir)).resolve()
    return mark.read_text() in (job_name(args), "") if mark.exists() else not os.listdir(checkpoint)


def _move_changed(staged: Path, directory: Path) -> None:
    for path in sorted(each for each in staged.rglob("*") if each.is_file()):
        target = directory / path.relative_to(staged)
        target.parent.mkdir(parents=True, exist_ok=True)
        if not (target.is_file() and filecmp.cmp(path, target, shallow=False)):
            path.replace(target)


@contextmanager
def publishing(directory: str) -> Iterator[str]:
    """Gives a directory to write in, whose files then replace those of `directory` that differ.

    As in `save_pretrained`, weights that were sharded in another way are removed.
    """
    os.makedirs(directory, exist_ok=True)
    for other in Path(directory).glob(f"{_STAGING}*"):
        with suppress(FileNotFoundError):
            if time.time() - other.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(other)
    with tempfile.TemporaryDirectory(prefix=_STAGING, dir=directory) as staged:
        yield staged
        weights = set(filter(_WEIGHTS.fullmatch, os.listdir(staged)))
        _move_changed(Path(staged), Path(directory))
    for name in set(filter(_WEIGHTS.fullmatch, os.listdir(directory))) - weights if weights else ():
        Path(directory, name).unlink(missing_ok=True)
