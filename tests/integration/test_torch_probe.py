"""The probe lets honest workers through, whatever they round, and still tells programs apart."""

import functools
import json
import math
import os
import subprocess
import sys

import probe_cases
import pytest
import torch
from cluster import ROOT
from probe_cases import MODELS, PRECISIONS

from gradwire._traits import Kind, Trait
from gradwire.torch._sketch import sketch

torch.set_num_threads(1)
describe = functools.cache(probe_cases.describe)

OLD_PROCESSOR = {
    "ATEN_CPU_CAPABILITY": "default",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "MKL_CBWR": "COMPATIBLE",
}


def pairs(ours, theirs):
    known = {(trait.name, trait.scope): trait for trait in theirs}
    return [(t, known[t.name, t.scope]) for t in ours if (t.name, t.scope) in known]


def differences(ours, theirs):
    return [one.name for one, other in pairs(ours, theirs) if not one.matches(other)]


@pytest.mark.parametrize(
    ("threads", "variables"), [(2, {}), (1, OLD_PROCESSOR)], ids=["threads", "instruction set"]
)
def test_a_worker_that_rounds_differently_is_not_refused(threads, variables):
    script = [sys.executable, probe_cases.__file__, str(threads)]
    variables = {"PYTHONPATH": str(ROOT / "python"), "OMP_WAIT_POLICY": "passive", **variables}
    printed = subprocess.check_output(script, env=os.environ | variables, timeout=600)
    rounded = 0
    for case, fields in json.loads(printed).items():
        ours, theirs = describe(*case.split()), [Trait(**each) for each in fields]
        assert differences(ours, theirs) == [], case
        gradients = [pair for pair in pairs(ours, theirs) if "gradient" in pair[0].name]
        assert len(gradients) >= 4
        rounded += any(list(one.sketch) != other.sketch for one, other in gradients)
    assert rounded > 0


@pytest.mark.parametrize("name", MODELS)
def test_a_worker_without_bf16_is_not_refused(name):
    """Its gradient is further from autocast's than that of any device which has bf16."""
    assert differences(describe(name, "fp32"), describe(name, "autocast")) == []


@pytest.mark.parametrize("name", ["deep_batch_norm", "small"])
def test_the_probe_does_not_depend_on_the_first_weights(name):
    ours = [trait for trait in describe(name, "fp32") if trait.kind is not Kind.START]
    assert differences(ours, describe(name, "fp32", seed=1)) == []


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", MODELS)
def test_other_labels_or_another_loss_are_noticed(name, precision):
    assert differences(describe(name, precision), describe(name, precision, labels=9))
    smoothing = 0.01 if precision == "fp32" else 0.3
    assert differences(describe(name, precision), describe(name, precision, smoothing=smoothing))


@pytest.mark.parametrize("count", [1, 7, 1021, 5000, 3_000_000])
def test_a_sketch_keeps_distances_roughly(count):
    torch.manual_seed(count)
    values = torch.randn(count)
    last = torch.zeros(count).index_fill(0, torch.tensor(count - 1), 1)
    for change in (torch.randn(count), torch.ones(count), last):
        distance = math.dist(sketch([values]), sketch([values + change]))
        assert 0.3 < distance / change.norm() < 3
