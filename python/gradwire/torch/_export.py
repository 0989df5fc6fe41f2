"""The files that let a transformers or peft model's `from_pretrained` load the job's final/."""

import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from torch import nn


class Exportable(Protocol):
    def save_pretrained(self, save_directory: str, /) -> object: ...


def _is_a(model: nn.Module, module: str, name: str) -> bool:
    """A program that has not imported the class's module cannot have such a model."""
    return isinstance(model, getattr(sys.modules.get(module), name, ()))


def needs_all_weights(model: nn.Module) -> bool:
    """`from_pretrained` would fill missing ones with random numbers. Adapters name their base."""
    is_transformer = _is_a(model, "transformers.modeling_utils", "PreTrainedModel")
    return is_transformer and not _has_adapters(model)


def _has_adapters(model: nn.Module) -> bool:
    is_added = getattr(model, "_hf_peft_config_loaded", False)  # by transformers' add_adapter
    return bool(is_added) or _is_a(model, "peft.peft_model", "PeftModel")


def _write_adapters(model: Any, directory: Path) -> None:
    """A set's order differs between processes, and all workers must save the same bytes."""
    model.save_pretrained(directory)
    (directory / "README.md").unlink(missing_ok=True)
    active = model.active_adapters
    name, *_ = active() if callable(active) else active
    for path in list(directory.glob(f"{name}/*")):  # where peft puts all but the "default" one
        path.replace(directory / path.name)
    path = directory / "adapter_config.json"
    config = json.loads(path.read_text())
    for key, value in vars(model.peft_config[name]).items():
        if isinstance(value, set) and key in config:
            config[key] = sorted(config[key])
    path.write_text(json.dumps(config, indent=2, sort_keys=True))


def _write_configuration(model: Any, directory: Path) -> None:
    config = json.loads(model.config.to_json_string())
    config |= {"architectures": [type(model).__name__], "dtype": str(model.dtype).split(".")[1]}
    (directory / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True))
    if model.can_generate():
        model.generation_config.to_json_file(directory / "generation_config.json")


def files_of(model: nn.Module, companions: Sequence[Exportable]) -> dict[str, memoryview]:
    """The only directory that a checkpoint may have is that of further chat templates."""
    with tempfile.TemporaryDirectory() as scratch:
        if _has_adapters(model):
            _write_adapters(model, Path(scratch))
        elif needs_all_weights(model):
            _write_configuration(model, Path(scratch))
        for companion in companions:
            companion.save_pretrained(scratch)
        found = [*Path(scratch).iterdir(), *Path(scratch).glob("additional_chat_templates/*")]
        paths = sorted(path for path in found if path.is_file() and path.stat().st_size)
        return {str(p.relative_to(scratch)): memoryview(bytearray(p.read_bytes())) for p in paths}
