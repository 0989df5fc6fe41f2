"""Downloads a model from the Hugging Face hub, into the hub client's own cache."""

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from gradwire._documents import BadInput

# Many repositories also hold the weights in other formats, or once more under another name.
_WEIGHTS = ["model.safetensors", "model.safetensors.index.json", "model-*.safetensors"]
_WEIGHTS += ["model.safetensors-*.safetensors"]
_CONFIGS = ["config.json", "adapter_config.json"]
_COMPANIONS = ["tokenizer*.json", "tokenizer.model", "spiece.model", "tekken.json", "vocab.*"]
_COMPANIONS += ["merges.txt", "added_tokens.json", "special_tokens_map.json", "chat_template.*"]
_COMPANIONS += ["additional_chat_templates/*.jinja", "generation_config.json"]


def download(name: str, with_weights: bool) -> str:
    """Returns the directory. Without the weights, it has little more than the config."""
    wanted = _CONFIGS + _WEIGHTS + _COMPANIONS if with_weights else _CONFIGS
    try:
        return str(snapshot_download(name, allow_patterns=wanted))
    except GatedRepoError:
        raise BadInput(
            f"{name} is gated: accept its terms on the hub, and run `hf auth login`"
        ) from None
    except (RepositoryNotFoundError, HFValidationError):
        raise BadInput(
            f"there is no directory {name}, and the hub shows you no model of that name"
        ) from None
    except Exception as error:  # the client lets its HTTP library's errors through
        raise OSError(f"could not download {name} from the hub: {error}") from None
