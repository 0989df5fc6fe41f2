"""A small network with the kernels that make a GPU's bits hard to keep, and with late gradients."""

import contextlib
import multiprocessing

import torch
from torch import nn
from torch.nn import functional

WORDS, LENGTH, WIDTH = 50, 160, 64
AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_DELAY_CYCLES = 20_000_000  # about 10 ms


def prepare(device):
    """Returns the device: the last GPU, which is not the current one if there are two."""
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)  # as in a script, for its loaders
    torch.backends.cudnn.allow_tf32 = False  # which would blur the comparisons
    return torch.device("cuda", torch.cuda.device_count() - 1) if device == "cuda" else device


@contextlib.contextmanager
def on_own_stream(device, is_wanted=True):
    if not is_wanted or torch.device(device).type == "cpu":
        yield
        return
    stream, outer = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    stream.wait_stream(outer)
    with torch.cuda.stream(stream):
        yield
        assert torch.cuda.current_stream(device) == stream
    outer.wait_stream(stream)


def _used_here(tensor):
    """Its memory may be another stream's."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return tensor


def _delay(gradient):
    """Whoever reads the next gradients without waiting for their stream gets old values."""
    if gradient.is_cuda:
        torch.cuda._sleep(_DELAY_CYCLES)


class Net(nn.Module):
    """By default the backward passes of attention, of the convolution and of index_select add with
    atomics. With `streams` of "layer", one layer runs on a side stream."""

    def __init__(self, dropout=0.0, streams=None):
        super().__init__()
        self.tokens = nn.Embedding(WORDS, WIDTH)
        self.positions = nn.Parameter(torch.randn(3, WIDTH))
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.convolution = nn.Conv1d(WIDTH, WIDTH, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm1d(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.aside = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, WORDS)
        self.dropout, self.streams = dropout, streams

    def _late(self, x):
        if self.streams and x.requires_grad:
            x.register_hook(_delay)
        return x

    def forward(self, tokens):
        rate = self.dropout if self.training else 0.0
        x = self.tokens(tokens) + self.positions.index_select(0, tokens[0] % 3)
        x = self.norm(self.convolution(self.frozen(x).transpose(1, 2))).transpose(1, 2)
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)
        x = functional.dropout(x + attended.transpose(1, 2).flatten(2), rate)
        with on_own_stream(x.device, self.streams == "layer"):
            aside = self._late(self.aside(_used_here(x)).tanh())
        logits = self._late(self.head(x + _used_here(aside)))
        return functional.cross_entropy(logits.float().flatten(0, 1), (tokens // 2).flatten())


def make_net(device, precision="fp32", **options):
    torch.manual_seed(0)
    return Net(**options).to(device, torch.bfloat16 if precision == "bf16 weights" else None)


def forward(model, tokens, precision):
    dtype = AUTOCAST.get(precision)
    with torch.autocast(tokens.device.type, dtype, enabled=dtype is not None):
        return model(tokens)


def make_scaler(device, precision):
    """Its first scale overflows, so that steps are skipped."""
    kind = torch.device(device).type
    return torch.amp.GradScaler(kind, 2.0**36, backoff_factor=2**-12, enabled=precision == "fp16")


def tokens_of(step, share, device):
    generator = torch.Generator().manual_seed(100 * step + share)
    return torch.randint(WORDS, (2 + share % 2, LENGTH), generator=generator).to(device)


def arrays(named):
    return {name: tensor.detach().double().cpu().numpy().copy() for name, tensor in named.items()}
