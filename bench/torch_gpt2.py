"""GPT-2 as a careful PyTorch user writes it, with fused attention and AdamW: the trainer's peer.

Run alone, it prints its speed on a GPU for the 124M model.
"""

import argparse
import statistics
import time
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    width: int
    vocab: int
    context: int
    batch: int


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads = shape.heads
        self.attention_norm = nn.LayerNorm(shape.width)
        self.qkv = nn.Linear(shape.width, 3 * shape.width)
        self.attention_out = nn.Linear(shape.width, shape.width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(shape.width),
            nn.Linear(shape.width, 4 * shape.width),
            nn.GELU(approximate="tanh"),
            nn.Linear(4 * shape.width, shape.width),
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        out: Tensor = x + self.mlp(x)
        return out


class Model(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.tokens = nn.Embedding(-(-shape.vocab // 64) * 64, shape.width)  # padded, as ours is
        self.positions = nn.Parameter(torch.empty(shape.context, shape.width))
        self.blocks = nn.Sequential(*(Block(shape) for _ in range(shape.layers)))
        self.norm = nn.LayerNorm(shape.width)
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, windows: Tensor) -> Tensor:
        x = self.norm(self.blocks(self.tokens(windows[:, :-1]) + self.positions))
        logits = functional.linear(x, self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def tokens_per_second(
    shape: Shape, precision: str, steps: int, device: str = "cpu", compiled: bool = False
) -> float:
    """Whole steps: forward, backward, clipping and AdamW. The median, after two to warm up."""
    model = Model(shape).to(device)
    forward = torch.compile(model) if compiled else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    seconds = []
    for _ in range(2 + steps):
        windows = torch.randint(shape.vocab, (shape.batch, shape.context + 1), device=device)
        began = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
            loss = forward(windows)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for the device
        seconds.append(time.perf_counter() - began)
    return shape.batch * shape.context / statistics.median(seconds[2:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    options = parser.parse_args()
    shape = Shape(layers=12, heads=12, width=768, vocab=50257, context=1024, batch=options.batch)
    for precision, compiled in [("fp32", False), ("bf16", False), ("bf16", True)]:
        if options.compile or not compiled:
            speed = tokens_per_second(
                shape, precision, 10 if precision == "fp32" else 50, "cuda", compiled
            )
            name = f"PyTorch {torch.__version__}{' compiled' if compiled else ''}"
            print(f"{name:32} {precision}  {speed:8.0f} tokens/s")


if __name__ == "__main__":
    main()
