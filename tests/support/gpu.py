"""Runs the programs of the PyTorch tests that need a GPU, without importing PyTorch here.

With GRADWIRE_GPU_TESTS_ON_CPU=1 they also run on the CPU, to debug the tests themselves.
"""

import ctypes
import os
from contextlib import closing, contextmanager

import numpy as np
import pytest
from cluster import BUILD, Cluster
from programs import Programs, call_by_name


def has_gpu():
    try:
        usable = ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False
    return usable and (BUILD / "lib" / "libgradwire-cuda.so").exists()


needs_gpu = pytest.mark.skipif(not has_gpu(), reason="no GPU")
DEVICES = [pytest.param("cuda", marks=needs_gpu)]
DEVICES += ["cpu"] if os.environ.get("GRADWIRE_GPU_TESTS_ON_CPU") else []


class Harness:
    """A cluster, and programs that each get the device as their first argument."""

    def __init__(self, cluster, programs, device, directory):
        self.cluster, self.device, self.directory = cluster, device, directory
        self._programs = programs

    def start(self, name, *arguments, **options):
        """`name` is "module:function"."""
        return self.start_on(self.device, name, *arguments, **options)

    def start_on(self, device, name, *arguments, **options):
        return self._programs.start(call_by_name, name, device, *arguments, **options)

    def run(self, name, *arguments, **options):
        return result_of(self.start(name, *arguments, **options))

    def run_ranks(self, name, *arguments, **options):
        meeting = f"file://{self.directory}/meeting"
        ranks = [self.start(name, (meeting, rank), *arguments, **options) for rank in (0, 1)]
        return list(map(result_of, ranks))


@contextmanager
def open_harness(device, directory):
    """The fork server imports only PyTorch. A module that asks the driver for a GPU, as this one
    does, would make CUDA unusable in its children."""
    with Cluster("--lease", "4s") as cluster, closing(Programs(cluster, "torch")) as programs:
        cluster.add("server")
        yield Harness(cluster, programs, device, directory)


def result_of(program):
    result = program.result(90)
    if isinstance(result, Exception):
        raise result
    return result


def assert_moved_alike(found, expected, start, tolerance):
    """Each tensor's error is measured against how far training has moved it, so none can hide."""
    assert found.keys() == expected.keys()
    moves = {name: np.linalg.norm(expected[name] - start[name]) for name in expected}
    assert max(moves.values()) > 0.01
    errors = {name: np.linalg.norm(found[name] - expected[name]) for name in expected}
    wrong = {n: (e, moves[n]) for n, e in errors.items() if not e <= tolerance * moves[n]}
    assert not wrong
