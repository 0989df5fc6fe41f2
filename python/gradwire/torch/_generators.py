"""What makes a slot's computation repeatable: its random numbers, and a GPU's kernels."""

import hashlib
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy
import torch
import torch.utils.deterministic

CPU = torch.device("cpu")


def reseed(key: str, device: torch.device) -> None:
    """torch.manual_seed would also queue work for every kind of device that is not in use."""
    digest = hashlib.sha256(key.encode()).digest()
    seed = int.from_bytes(digest[:8], "little")
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)
    # All three are Mersenne Twisters, which would give the same numbers for the same seed.
    random.seed(int.from_bytes(digest[8:16], "little"))
    numpy.random.seed(int.from_bytes(digest[16:20], "little"))


@contextmanager
def kept(device: torch.device) -> Iterator[None]:
    """Puts the generators back, so that what follows does not depend on who trained which step.

    A loop that was left is closed at any later time, and must not touch them then.
    """
    on_cpu, of_python, of_numpy = torch.get_rng_state(), random.getstate(), numpy.random.get_state()
    on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    yield
    torch.set_rng_state(on_cpu)
    random.setstate(of_python)
    numpy.random.set_state(of_numpy)
    if on_gpu is not None:
        torch.cuda.set_rng_state(on_gpu, device)


@contextmanager
def seeded(key: str, device: torch.device = CPU) -> Iterator[None]:
    """Around work whose random numbers must neither depend on nor affect the rest."""
    with kept(device):
        reseed(key, device)
        yield


def has_drawn_on_gpu(device: torch.device) -> bool:
    """Since the last seeding. Those numbers differ from one model of GPU to another."""
    return device.type == "cuda" and torch.cuda.default_generators[device.index].get_offset() > 0


@contextmanager
def deterministic_kernels(device: torch.device) -> Iterator[None]:
    """Unless the program has asked for them itself, perhaps with `warn_only`."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    options = torch.utils.deterministic
    benchmarks, fills = torch.backends.cudnn.benchmark, options.fill_uninitialized_memory  # type: ignore[attr-defined]
    if torch.__version__ < "2.11":  # later ones need no such variable
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = options.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch.backends.cudnn.benchmark, options.fill_uninitialized_memory = benchmarks, fills  # type: ignore[attr-defined]


def kind_of(device: torch.device) -> str:
    """Workers of one kind compute the same bits."""
    if device.type == "cuda":
        return f"torch-{torch.__version__}/{torch.cuda.get_device_name(device)}"
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return f"torch-{torch.__version__}/{capability}/threads={torch.get_num_threads()}"
