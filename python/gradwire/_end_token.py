"""Finds the token that ends a document. A tokenizer.json does not say which that is."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from gradwire._documents import BadInput

_USUAL_TOKENS = {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"}


def end_token_id(tokenizer: Tokenizer, file: Path, given: str | None, closing: list[int]) -> int:
    """`closing` is what the tokenizer, which was loaded from `file`, puts after every text."""
    added = tokenizer.get_added_tokens_decoder()
    special: dict[int, str] = {i: added[i].content for i in sorted(added) if added[i].special}
    hint = f"; its special ones include {' '.join([*special.values()][:8])}" if special else ""
    source, token = ("--end-of-document", given) if given is not None else _named_token(file)
    if token is not None:
        found: int | None = tokenizer.token_to_id(token)
        if found is None:
            raise BadInput(f"{source}: the tokenizer has no token {token!r}{hint}")
        return found
    of_model = _settings_beside(file, "config.json").get("eos_token_id")
    if isinstance(of_model, int) and of_model in special:
        return of_model
    usual = [i for i in special if special[i] in _USUAL_TOKENS]
    if closing or len(usual) == 1:
        return (closing or usual)[-1]
    raise BadInput(
        f"the end token of {file} is not known, as no tokenizer_config.json beside it names one: "
        f"give --end-of-document TOKEN, or --no-end-of-document{hint}"
    )


def _named_token(file: Path) -> tuple[str, str | None]:
    """The file that names the end token, and the token. transformers prefers the first of these."""
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        token = _settings_beside(file, name).get("eos_token")
        token = token.get("content") if isinstance(token, dict) else token
        if isinstance(token, str):
            return str(file.with_name(name)), token
    return "", None


def _settings_beside(file: Path, name: str) -> dict[str, Any]:
    """A tokenizer under another name than tokenizer.json may lie beside another model's files."""
    path = file.with_name(name)
    if file.name != "tokenizer.json" or not path.exists():
        return {}
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise BadInput(f"--tokenizer: cannot read {path}: {error}") from None
    if not isinstance(settings, dict):
        raise BadInput(f"--tokenizer: {path} is not a JSON object")
    return settings
