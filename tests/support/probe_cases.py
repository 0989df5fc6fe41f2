"""Models whose probes are hard to compare, and their descriptions. As a script, it prints those."""

import dataclasses
import json
import sys

import torch
from torch import nn

from gradwire.torch._description import Seeding
from gradwire.torch._loader import Loaders
from gradwire.torch._parts import Parts
from gradwire.torch._program import Options, Program


class Residual(nn.Sequential):
    def forward(self, x):
        return (x + super().forward(x)).relu()


def deep_batch_norm():
    """Its gradient is chaotic, and that of each convolution's bias is rounding alone."""

    def layer():
        return nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16)

    blocks = [Residual(*layer(), nn.ReLU(), *layer()) for _ in range(12)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)
    return nn.Sequential(nn.Conv2d(3, 16, 3), *blocks, *head), lambda: torch.randn(8, 3, 12, 12)


def transformer():
    """With dropout, on a frozen table of random numbers."""
    blocks = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(3)]
    table = nn.Embedding(100, 128).requires_grad_(False)
    model = nn.Sequential(table, *blocks, nn.Flatten(0, 1), nn.Linear(128, 10))
    return model, lambda: torch.randint(100, (4, 48))


def small():
    layers = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 32)), nn.ReLU(), nn.Dropout(0.2)
    return nn.Sequential(*layers, nn.Linear(32, 10)), lambda: torch.randn(16, 8)


MODELS = {make.__name__: make for make in (deep_batch_norm, transformer, small)}
PRECISIONS = ("fp32", "autocast", "bf16")


def describe(name, precision, seed=0, labels=10, smoothing=0.0):
    torch.manual_seed(seed)
    model, draw = MODELS[name]()
    kind = torch.bfloat16 if precision == "bf16" else torch.float32
    model.to(kind)

    def loss_of(step, slot):
        x = draw()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
            logits = model(x.to(kind) if x.is_floating_point() else x)
        wanted = torch.randint(labels, (len(logits),))
        return nn.functional.cross_entropy(logits.float(), wanted, label_smoothing=smoothing)

    device = torch.device("cpu")
    options = Options(100, 2, 0, None, False, True, device, Seeding(device), frozenset(), None)
    parts = Parts(model, torch.optim.SGD(model.parameters()), {})
    return Program(parts, options, Loaders(options.slots, options.seed)).describe(loss_of, None)


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[1]))
    found = {
        f"{name} {precision}": list(map(dataclasses.asdict, describe(name, precision)))
        for name in MODELS
        for precision in PRECISIONS
    }
    json.dump(found, sys.stdout)
