"""transformers' models in float64, as the independent reference."""

import io
import os
import struct
import subprocess
from contextlib import nullcontext

import dropout_masks
import numpy as np
import torch
from cluster import BUILD
from transformers import AutoConfig, AutoModelForCausalLM

AUX_WEIGHT = 0.3  # large, so that a mistake in its gradient shows
IN_ANY_PRECISION = {"experts_implementation": "eager"}

torch.set_num_threads(1)  # the models are tiny, and other processes want the cores


def random_model(directory, model_type="gpt2", **shape):
    """Every value is random, biases and gains too, so no mistake can hide behind a 0 or a 1."""
    torch.manual_seed(0)
    plain = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0} if model_type == "gpt2" else {}
    config = AutoConfig.for_model(model_type, **(plain | shape), bos_token_id=0, eos_token_id=0)
    model = AutoModelForCausalLM.from_config(config, **IN_ANY_PRECISION)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(directory)
    return model.double()


def load(directory):
    model, report = AutoModelForCausalLM.from_pretrained(
        directory, output_loading_info=True, **IN_ANY_PRECISION
    )
    assert not any(report.values()), report
    return model.double()


def windows_of(data, context):
    return torch.tensor(list(data)).unfold(0, context + 1, context)


def loss_of(model, windows):
    logits = model(windows[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def aux_loss_of(model, windows, micro_batch):
    """The load-balancing loss of each micro-batch, weighted by its tokens; 0 without experts."""
    if model.config.model_type != "mixtral":
        return torch.zeros(())
    parts = windows.split(micro_batch)
    sums = [len(part) * model(part[:, :-1], output_router_logits=True).aux_loss for part in parts]
    return sum(sums) / len(windows)


def as_stored(tensors):
    """transformers stacks a block's experts in memory, and has them one by one in files."""
    stored = {}
    for name, value in tensors.items():
        block, _, part = name.partition(".mlp.")
        moe = f"{block}.block_sparse_moe"
        if part == "experts.gate_up_proj":
            for expert, both in enumerate(value):
                names = [f"{moe}.experts.{expert}.{matrix}.weight" for matrix in ("w1", "w3")]
                stored |= zip(names, both.chunk(2), strict=True)
        elif part == "experts.down_proj":
            stored |= {f"{moe}.experts.{i}.w2.weight": down for i, down in enumerate(value)}
        else:
            stored[f"{moe}.{part}" if part == "gate.weight" else name] = value
    return stored


def relative_error(value, expected):
    """The gradient of an expert that got no token must be exactly 0."""
    return float((value.double() - expected).norm() / expected.norm().clamp(min=1e-300))


def errors_of_one_pass(directory, shape, sequences, micro_batch, device, precision, env=None):
    """The relative error of the losses, and of each tensor's gradient."""
    model = random_model(directory, **shape)
    windows = torch.randint(shape["vocab_size"], (sequences, positions_of(shape) + 1))
    has_dropout = any("drop" in key for key in shape)
    with dropout_masks.given_to(model, 0, range(sequences)) if has_dropout else nullcontext():
        losses = {"loss": loss_of(model, windows)}
    losses["aux_loss"] = aux_loss_of(model, windows, micro_batch)
    (losses["loss"] + AUX_WEIGHT * losses["aux_loss"]).backward()
    windows.numpy().astype("<u4").tofile(directory / "tokens")
    arguments = [directory, directory / "tokens", sequences, micro_batch, device, precision]
    command = [BUILD / "bin" / "dump_gradients", *map(str, arguments), str(AUX_WEIGHT)]
    environment = {**os.environ, **(env or {})}
    output = io.BytesIO(subprocess.check_output(command, env=environment, timeout=300))

    errors = {}
    for name, loss in losses.items():
        ours = torch.tensor(struct.unpack("<d", output.read(8)), dtype=torch.float64)
        errors[name] = relative_error(ours, loss.detach().double())
    expected = as_stored({name: value.grad for name, value in model.named_parameters()})
    while name := output.readline().decode().strip():
        wanted = expected.pop(name).flatten()
        gradient = np.frombuffer(output.read(4 * len(wanted)), "<f4").copy()
        errors[name] = relative_error(torch.from_numpy(gradient), wanted)
    assert not expected
    return errors


def assert_all_within(errors, tolerance):
    print("the largest relative error:", max(errors.items(), key=lambda item: item[1]))
    assert not {name: error for name, error in errors.items() if not error <= tolerance}


def shape(layers, heads, width, context, vocab, **more):
    sizes = {"n_layer": layers, "n_head": heads, "n_embd": width, "n_positions": context}
    return {**sizes, "vocab_size": vocab, **more}


def llama_shape(layers, heads, kv_heads, width, hidden_width, context, vocab, **more):
    sizes = {"num_hidden_layers": layers, "num_attention_heads": heads, "hidden_size": width}
    sizes |= {"num_key_value_heads": kv_heads, "intermediate_size": hidden_width}
    sizes |= {"max_position_embeddings": context, "vocab_size": vocab}
    return {"model_type": "llama", **sizes, **more}


def mixtral_shape(*sizes, experts, chosen, **more):
    routing = {"num_local_experts": experts, "num_experts_per_tok": chosen}
    return llama_shape(*sizes, model_type="mixtral", **routing, **more)


def positions_of(shape):
    return shape.get("n_positions") or shape["max_position_embeddings"]


def name_of(shape):
    """For a test's id."""
    if isinstance(shape, dict):
        return f"{shape.get('model_type', 'gpt2')}-{positions_of(shape)}"
    return None


AWKWARD_SHAPES = [
    shape(2, 3, 21, 13, 257),
    shape(1, 1, 5, 2, 3),
    shape(3, 5, 35, 67, 1001, n_inner=53, layer_norm_epsilon=1e-3),
    shape(1, 2, 134, 131, 300),
]
LLAMA_SHAPES = [
    llama_shape(2, 6, 2, 36, 53, 13, 257),
    llama_shape(1, 1, 1, 2, 3, 3, 5, tie_word_embeddings=True),
    llama_shape(3, 5, 1, 35, 29, 67, 1001, head_dim=10, rms_norm_eps=1e-3, rope_theta=37.5),
    llama_shape(1, 2, 2, 132, 75, 131, 300, tie_word_embeddings=True),
]
MIXTRAL_SHAPES = [
    mixtral_shape(2, 6, 2, 36, 23, 13, 257, experts=5, chosen=2),
    mixtral_shape(1, 1, 1, 6, 3, 2, 5, experts=19, chosen=1),  # most experts get no token
    mixtral_shape(2, 3, 3, 21, 37, 67, 300, experts=4, chosen=3, head_dim=18),
]
# Of a head's 8 pairs, this leaves 2 as they are, and slows 2 in part and the others in full.
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0}
LLAMA3_ROPE |= {"low_freq_factor": 0.5, "high_freq_factor": 2.0}
LLAMA3_ROPE |= {"original_max_position_embeddings": 40}
SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
LLAMA3 = llama_shape(2, 2, 1, 32, 29, 53, 257, rope_parameters=LLAMA3_ROPE)
MISTRAL = llama_shape(2, 4, 2, 24, 29, 83, 257, model_type="mistral", sliding_window=11)
QWEN2 = llama_shape(2, 6, 2, 36, 53, 13, 257, model_type="qwen2", tie_word_embeddings=True)
QWEN3 = llama_shape(2, 3, 1, 21, 29, 13, 257, model_type="qwen3", head_dim=10, rms_norm_eps=1e-3)
LLAMA_RELATIVES = [
    LLAMA3,
    MISTRAL,
    QWEN2,
    QWEN3,
    llama_shape(3, 2, 1, 32, 23, 35, 300, model_type="qwen2", **SLIDING),
    llama_shape(1, 4, 2, 24, 23, 35, 300, model_type="qwen3", head_dim=16, **SLIDING),
]
DROPOUT_SHAPES = [
    shape(2, 3, 21, 70, 257, attn_pdrop=0.3, embd_pdrop=0.1, resid_pdrop=0.2),
    MISTRAL | {"max_position_embeddings": 71, "attention_dropout": 0.25},
]
# With so few tokens, the padding is sure to occur.
PADDED_SHAPES = [
    llama_shape(1, 2, 1, 8, 7, 17, 5, pad_token_id=0, tie_word_embeddings=True),
    llama_shape(1, 2, 1, 8, 7, 18, 5, pad_token_id=-2),
    shape(1, 2, 8, 17, 5, pad_token_id=2),
]
ALL_SHAPES = AWKWARD_SHAPES + LLAMA_SHAPES + MIXTRAL_SHAPES + LLAMA_RELATIVES
ALL_SHAPES += DROPOUT_SHAPES + PADDED_SHAPES
