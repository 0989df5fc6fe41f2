"""A program may import the package, and then fork processes that use the GPU."""

import pytest
from programs import needs_plain_build, python

pytestmark = [needs_plain_build, pytest.mark.cuda]

FORKING = """
import multiprocessing, sys, torch

def can_fork():
    device = {"device": sys.argv[1]}
    child = multiprocessing.get_context("fork").Process(target=torch.ones, args=[1], kwargs=device)
    child.start()
    child.join()
    print(child.exitcode == 0, flush=True)

exec(sys.argv[2])
can_fork()
exec(sys.argv[3])
can_fork()
"""


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        pytest.param("", "import gradwire.torch", id="torch"),
        pytest.param(
            "from transformers import Trainer",
            "from gradwire.transformers import Trainer",
            id="transformers",
        ),
    ],
)
def test_an_import_leaves_the_gpu_usable_in_a_forked_child(gpu, theirs, ours):
    program = python(gpu.cluster, "-c", FORKING, gpu.device, theirs, ours)
    output, errors = program.communicate(timeout=90)
    if output.startswith("False"):
        pytest.skip(f"`{theirs or 'import torch'}` alone makes it unusable")
    assert output.split() == ["True", "True"], errors
