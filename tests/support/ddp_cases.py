"""Trains with plain DDP on Gloo and with the hook, in one process group.

Under torchrun, `ddp_cases.py DIRECTORY` compares every case, and each rank writes what it found.
"""

import contextlib
import copy
import gc
import io
import itertools
import json
import os
import pickle
import signal
import sys
from pathlib import Path

import torch
import torch._dynamo  # which an optimizer would import in every forked process
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import gradwire.torch

STEPS = 20


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Conv2d(8, 8, 3), nn.Flatten()
        )
        self.square, self.tied = nn.Linear(128, 128), nn.Linear(128, 128)
        self.tied.weight = self.square.weight
        self.head = nn.Linear(128, 10)

    def forward(self, numbers):
        images = torch.stack([self.image(number) for number in numbers]).to(self.head.weight.dtype)
        logits = self.head(self.tied(self.square(self.layers(images)).tanh()).tanh())
        return nn.functional.cross_entropy(logits.float(), numbers % 10)

    @staticmethod
    def image(number):
        return torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(int(number)))


class Transformer(nn.Module):
    """Its head is tied to its token table."""

    def __init__(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        config = GPT2Config(vocab_size=97, n_positions=8, n_embd=32, n_layer=2, n_head=2)
        config.bos_token_id = config.eos_token_id = 0
        self.gpt = GPT2LMHeadModel(config)

    def forward(self, numbers):
        tokens = (numbers[:, None] * torch.arange(1, 9)) % 97
        logits = self.gpt(tokens).logits[:, :-1].float()
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


class SometimesUnused(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.sometimes, self.never = nn.Parameter(torch.ones(300)), nn.Parameter(torch.ones(7))

    def forward(self, numbers):
        loss = self.inner(numbers)
        return loss * self.sometimes.square().mean() if numbers[0] % 3 == 0 else loss


MODELS = {"convolutional": Convolutional, "transformer": Transformer}
FEATURES = [
    "rebuilt buckets",
    "bucket views",
    "static graph",
    "no_sync",
    "join",
    "join by the ranks that are left",
    "unused parameters",
    "float16",
    "bfloat16",
    "GradScaler",
    "forked loader",
]


def wrap(model_name, feature):
    torch.manual_seed(1)
    net = MODELS[model_name]()
    net = SometimesUnused(net) if feature == "unused parameters" else net
    net.to({"float16": torch.float16, "bfloat16": torch.bfloat16}.get(feature, torch.float32))
    return DistributedDataParallel(
        net,
        bucket_cap_mb=0.01,
        gradient_as_bucket_view=feature == "bucket views",
        static_graph=feature == "static graph",
        find_unused_parameters=feature == "unused parameters",
    )


def train(model, feature, after_step=lambda step: None):
    """Gives the weights, and the loss scale."""
    rank = dist.get_rank()
    torch.manual_seed(2 + rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5, weight_decay=0.01)
    scaler = torch.amp.GradScaler("cpu", growth_interval=4, enabled=feature == "GradScaler")
    joins = feature.startswith("join")
    steps = STEPS - 3 * rank * joins
    numbers = range(1000 * rank, 1000 * rank + 4 * steps)
    loader = DataLoader(numbers, batch_size=4, num_workers=2 * (feature == "forked loader"))
    with model.join(divide_by_initial_world_size=feature == "join", enable=joins):
        for step, batch in enumerate(loader, 1):
            optimizer.zero_grad()
            if feature == "no_sync":
                with model.no_sync():
                    model(batch + 500).backward()
            overflows = feature == "GradScaler" and step % 7 == 0 and rank == 1
            scaler.scale(model(batch) * (1e38 if overflows else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            after_step(step)
    return torch.cat([p.detach().flatten().float() for p in model.parameters()]), scaler.get_scale()


def compare(model_name, feature, job, after_step=lambda step: None):
    start = torch.cat(
        [p.detach().flatten().float() for p in wrap(model_name, feature).parameters()]
    )
    expected, expected_scale = train(wrap(model_name, feature), feature)
    model = wrap(model_name, feature)
    with contextlib.closing(gradwire.torch.register(model, job)) as hook:
        found, scale = train(model, feature, after_step)
        steps = hook.statistics().steps
    return {
        "steps": steps,
        "moved": (expected - start).abs().max().item(),
        "error": (found - expected).abs().max().item(),
        "scales": [expected_scale, scale],
        "sum": found.double().sum().item(),
    }


def meet(directory, rank):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/meeting", rank=rank, world_size=2)


def compare_with_pauses(directory, rank):
    """Rank 0 stops itself after some steps, for the test to do harm."""
    meet(directory, rank)

    def pause(step):
        if rank == 0 and step in (5, 10):
            os.kill(os.getpid(), signal.SIGSTOP)

    return compare("convolutional", "rebuilt buckets", "job", pause)


def die_at_step_5(directory, rank):
    meet(directory, rank)
    model = DistributedDataParallel(nn.Linear(4, 4))
    gradwire.torch.register(model, "job", codec="int8")
    for step in range(1, STEPS):
        if (step, rank) == (5, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        model(torch.ones(4)).sum().backward()


def averaged_gradient(model):
    """Of a Linear(1, 1), whose weight's gradient is its input: 2 and 4, with the mean 3."""
    model.zero_grad()
    model(torch.tensor([2.0 + 2 * dist.get_rank()])).sum().backward()
    return next(model.parameters()).grad.item()


def refusal_of(attempt, *arguments):
    try:
        return attempt(*arguments)
    except gradwire.Error as error:
        return str(error)


def saved(model):
    file = io.BytesIO()
    torch.save(model, file)
    return file.getvalue()


def copy_in_every_way(directory, rank):
    meet(directory, rank)
    model = DistributedDataParallel(nn.Linear(1, 1))
    hook = gradwire.torch.register(model, "job")
    ways = [
        copy.deepcopy,
        lambda model: torch.optim.swa_utils.AveragedModel(model).module,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: torch.load(io.BytesIO(saved(model)), weights_only=False),
    ]
    found = {"needs gradwire": b"gradwire" in saved(model), "gradients": []}
    for way in ways:
        duplicate = way(model)
        assert torch.equal(duplicate.module.weight, model.module.weight)
        found["gradients"].append(averaged_gradient(duplicate))
        del duplicate
        gc.collect()
        found["gradients"].append(averaged_gradient(model))
    model.hook = hook
    for way in ways:
        way(model).hook.close()
        found["gradients"].append(averaged_gradient(model))
    found["copied hook"] = refusal_of(copy.deepcopy(hook).statistics)
    return {**found, "steps": hook.statistics().steps}


def train_again_under_one_name(directory, rank):
    """Only rank 0 lets its models be collected, so the ranks leave each job at other moments."""
    meet(directory, rank)
    net, kept, found = nn.Linear(1, 1), [], []

    def train(model):
        hook = gradwire.torch.register(model, "job")
        found.append((averaged_gradient(model), hook.statistics().steps))
        kept.extend([model] * rank)
        return model

    for module in (nn.Linear(1, 1), nn.Linear(1, 1), net, net):
        train(DistributedDataParallel(module))
        gc.collect()
    old = train(train(DistributedDataParallel(nn.Linear(1, 1))))
    new = train(DistributedDataParallel(nn.Linear(1, 1)))
    return found, refusal_of(averaged_gradient, old), averaged_gradient(new)


def overflow_on_rank_1(directory, rank):
    meet(directory, rank)
    model = DistributedDataParallel(nn.Linear(1, 1))
    hook = gradwire.torch.register(model, "job")
    model(torch.tensor([float("inf") if rank == 1 else 1.0])).sum().backward()
    return hook.outcome


class Given(nn.Module):
    """The gradient of each of its parameters is an argument."""

    def __init__(self, gradients):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros_like(each) for each in gradients)

    def forward(self, gradients):
        return sum((w * g).sum().float() for w, g in zip(self.weights, gradients, strict=True))


def average_in_sixteen_bits_and_in_fp32(directory, rank):
    """For each codec: the bits of the first averages, and those of the second once rounded."""
    meet(directory, rank)
    torch.manual_seed(rank)
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    gradients = [torch.randn(3).bfloat16(), torch.randn(5), torch.randn(70, 31).half()]
    gradients += [
        patterns.roll(rank).view(kind).nan_to_num() for kind in (torch.bfloat16, torch.float16)
    ]

    def averages(codec, given):
        model = DistributedDataParallel(Given(given))
        with contextlib.closing(gradwire.torch.register(model, "job", codec=codec)):
            for _ in range(2):  # the second step has DDP's rebuilt buckets, and topk's residuals
                model.zero_grad()
                model(given).backward()
        found = [p.grad.to(g.dtype) for p, g in zip(model.parameters(), gradients, strict=True)]
        bits = [each.where(~each.isnan(), 1).view(torch.uint8) for each in found]
        return torch.cat([each.flatten() for each in bits]).numpy()

    return {
        codec: (averages(codec, gradients), averages(codec, [each.float() for each in gradients]))
        for codec in ("none", "bf16", "fp16", "int8", "int4", "topk")
    }


def wait_for_a_rank_that_sleeps(directory, rank):
    meet(directory, rank)
    model = DistributedDataParallel(nn.Linear(4, 4))
    gradwire.torch.register(model, "job")
    if rank == 1:
        signal.pause()
    try:
        model(torch.ones(4)).sum().backward()
    except KeyboardInterrupt:
        return "interrupted"


def refusals(directory, rank):
    meet(directory, rank)

    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(5, 3, sparse=True)

    def closed():
        model = DistributedDataParallel(nn.Linear(4, 4))
        gradwire.torch.register(torch.compile(model, backend="eager"), "closed").close()
        model(torch.ones(4)).sum().backward()

    def thawed():
        model = DistributedDataParallel(nn.Linear(4, 4))
        model.module.bias.requires_grad_(False)
        gradwire.torch.register(model, "thawed")
        model.requires_grad_(True)(torch.ones(4)).sum().backward()

    named = nn.ModuleDict({f"layer{rank}": nn.Linear(2, 2)})
    attempts = [
        lambda: gradwire.torch.register(nn.Linear(2, 2), "bare"),
        lambda: gradwire.torch.register(DistributedDataParallel(Lookup()), "sparse"),
        lambda: gradwire.torch.register(DistributedDataParallel(nn.Linear(2, 2).double()), "wide"),
        lambda: gradwire.torch.register(DistributedDataParallel(named), "differ"),
        closed,
        thawed,
    ]
    messages = []
    for attempt in attempts:
        try:
            attempt()
        except gradwire.Error as error:
            messages.append(str(error))
    return messages


def set_the_python_reducer_at_each_moment(directory, rank):
    """DDP chooses its reducer when it is made, and torch.compile reads the setting again."""
    meet(directory, rank)

    def attempt(mode, first, last):
        def reach(moment):
            torch._dynamo.config.optimize_ddp = mode if first <= moment <= last else True

        torch.compiler.reset()
        reach(0)
        model = DistributedDataParallel(nn.Linear(1, 1))
        reach(1)
        hook = gradwire.torch.register(model, "job")
        reach(2)
        compiled = torch.compile(model, backend="aot_eager")
        gradients = [averaged_gradient(compiled) for _ in range(2)]
        steps = hook.statistics().steps
        try:
            with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
                return gradients, steps, averaged_gradient(compiled)
        except RuntimeError as error:
            return gradients, steps, str(error)

    cases = [("python_reducer", *moments) for moments in ((0, 0), (0, 2), (1, 2), (2, 2))]
    cases.append(("python_reducer_without_compiled_forward", 0, 2))
    return [refusal_of(attempt, *case) for case in cases]


def sum_within_the_host():
    """The servers keep the machine's name, so the ranks are on another host."""
    os.environ["GRADWIRE_HOST"] = "other"
    given = [torch.arange(4096.0) % 64 * (1 + 2 * dist.get_rank())]
    model = DistributedDataParallel(Given(given))
    with contextlib.closing(gradwire.torch.register(model, "summed", codec="bf16")) as hook:
        model(given).backward()
        return next(model.parameters()).grad.tolist(), hook.statistics().bytes_sent


if __name__ == "__main__":
    dist.init_process_group("gloo")
    cases = itertools.product(MODELS, FEATURES)
    results = {f"{m}, {f}": compare(m, f, f"job-{i}") for i, (m, f) in enumerate(cases)}
    results["host sums"] = sum_within_the_host()
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
