"""transformers' GPT-2 in float64, as the independent reference."""

import io
import os
import struct
import subprocess

import numpy as np
import torch
from cluster import BUILD
from transformers import GPT2Config, GPT2LMHeadModel


def random_model(directory, **shape):
    """Every value is random, biases and gains too, so no mistake can hide behind a 0 or a 1."""
    torch.manual_seed(0)
    plain = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    model = GPT2LMHeadModel(GPT2Config(**shape, **plain, bos_token_id=0, eos_token_id=0))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(directory)
    return model.double()


def load(directory):
    model, report = GPT2LMHeadModel.from_pretrained(directory, output_loading_info=True)
    assert not any(report.values()), report
    return model.double()


def windows_of(data, context):
    return torch.tensor(list(data)).unfold(0, context + 1, context)


def loss_of(model, windows):
    logits = model(windows[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def relative_error(value, expected):
    return float((value.double() - expected).norm() / expected.norm())


def errors_of_one_pass(directory, shape, sequences, micro_batch, device, precision, env=None):
    """The relative error of the loss, and of each tensor's gradient."""
    model = random_model(directory, **shape)
    windows = torch.randint(shape["vocab_size"], (sequences, shape["n_positions"] + 1))
    loss = loss_of(model, windows)
    loss.backward()
    windows.numpy().astype("<u4").tofile(directory / "tokens")
    arguments = [directory, directory / "tokens", sequences, micro_batch, device, precision]
    command = [BUILD / "bin" / "dump_gradients", *map(str, arguments)]
    environment = {**os.environ, **(env or {})}
    output = io.BytesIO(subprocess.check_output(command, env=environment, timeout=300))

    errors = {"loss": abs(struct.unpack("<d", output.read(8))[0] / loss.item() - 1)}
    for name, parameter in model.named_parameters():
        assert output.readline().decode().strip() == name
        gradient = np.frombuffer(output.read(4 * parameter.numel()), "<f4").copy()
        errors[name] = relative_error(torch.from_numpy(gradient), parameter.grad.flatten())
    assert not output.read()
    return errors


def assert_all_within(errors, tolerance):
    print("the largest relative error:", max(errors.items(), key=lambda item: item[1]))
    assert not {name: error for name, error in errors.items() if not error <= tolerance}


def shape(layers, heads, width, context, vocab, **more):
    sizes = {"n_layer": layers, "n_head": heads, "n_embd": width, "n_positions": context}
    return {**sizes, "vocab_size": vocab, **more}


AWKWARD_SHAPES = [
    shape(2, 3, 21, 13, 257),
    shape(1, 1, 5, 2, 3),
    shape(3, 5, 35, 67, 1001, n_inner=53, layer_norm_epsilon=1e-3),
    shape(1, 2, 134, 131, 300),
]
