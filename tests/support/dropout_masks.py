"""Our dropout masks, in NumPy, and a way to give them to a model of transformers."""

import contextlib
import itertools
from unittest import mock

import numpy as np
import torch

DROPOUT = 5  # its purpose, in common/base/random.h
EMBEDDING, ATTENTION_WEIGHTS, ATTENTION, MLP = range(4)


def draw(key, counter):
    """SplitMix64."""
    bits = (key + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def kept(seed, layer, site, sample, head, rows, columns, rate):
    mask = draw(draw(draw(draw(draw(seed, DROPOUT), layer), site), sample), head)
    row, column = np.indices((rows, columns), np.uint32)
    bits = column * np.uint32(0x9E3779B1) + row * np.uint32(0x85EBCA6B) + np.uint32(mask % 2**32)
    bits = (bits ^ bits >> 16) * np.uint32(0x7FEB352D) + np.uint32(mask >> 32)
    return (bits ^ bits >> 15) * np.uint32(0x846CA68B) >= int(rate * 2**32)


def sites_of(config):
    """In the order in which transformers calls for dropout."""
    layers = range(config.num_hidden_layers)
    if config.model_type != "gpt2":
        return [(layer, ATTENTION_WEIGHTS) for layer in layers]
    return [(0, EMBEDDING), *itertools.product(layers, [ATTENTION_WEIGHTS, ATTENTION, MLP])]


@contextlib.contextmanager
def given_to(model, seed, samples):
    """transformers decides where dropout happens, and at which rate. Only the masks are ours."""
    sites = itertools.cycle(sites_of(model.config))

    def dropout(values, p, training, inplace=False):
        layer, site = next(sites)
        heads = range(values.shape[1] if site == ATTENTION_WEIGHTS else 1)
        places = itertools.product(samples, heads)
        masks = [kept(seed, layer, site, *place, *values.shape[-2:], p) for place in places]
        return values * torch.from_numpy(np.stack(masks)).view(values.shape) / (1 - p)

    model.set_attn_implementation("eager")  # the others have a generator of their own
    with mock.patch("torch.nn.functional.dropout", dropout):
        yield model.train()
