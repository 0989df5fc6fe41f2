"""What `submit --dry-run` foretells, against what a real run measures."""

import json
import math

import pytest
from jobs import gradwire, overrides

EXPERTS = {"model.family": "mixtral", "model.experts": 4, "model.experts_per_token": 2}


def dry_run(job, settings, *flags):
    words = ["submit", job.file, "--dry-run", *overrides(settings), *flags]
    return gradwire(*words, env={"GRADWIRE_COORDINATOR": ""})


def tensor_sizes(model):
    content = (model / "model.safetensors").read_bytes()
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return [math.prod(tensor["shape"]) for tensor in header.values() if "shape" in tensor]


@pytest.mark.parametrize(
    "settings",
    [
        {"train.steps": 2},
        {"train.epochs": 1, "train.batch": 200, "train.slots": 1, "train.micro_batch": 30},
        {"train.steps": 2, "train.batch": 200, "model.layers": 4, "train.recompute": "true"},
        EXPERTS | {"train.steps": 2, "train.precision": "bf16", "exchange.codec": "bf16"},
    ],
)
def test_a_dry_run_has_the_figures_of_a_real_one(job, settings):
    settings = {"model.width": 192, **settings}
    told = dry_run(job, settings, "--json").result
    real = job.train(settings).result
    sizes = tensor_sizes(job.output / "final")
    assert (told["parameters"], told["tensors"]) == (sum(sizes), len(sizes))
    assert (told["steps"], told["slots"]) == (real["steps"], real["slots"])
    apart = job.train(settings, workers=real["slots"]).result["exchange"]
    for field in ("bytes_raw", "bytes_sent"):
        assert told["exchange"][field] * real["steps"] == apart[field]
    assert told["memory"]["total"] == pytest.approx(real["memory"]["peak"], rel=0.03)
    assert f"{sum(sizes):,} in {len(sizes)} tensors" in dry_run(job, settings).stdout


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"data.path": "absent.txt"}, "absent.txt"),
        ({"model.heads": 5}, "heads"),
        ({"train.batch": 10**6, "train.slots": 1}, "lower train.micro_batch"),
    ],
)
def test_a_dry_run_refuses_a_job_that_could_not_run(job, settings, words):
    outcome = dry_run(job, settings)
    assert (outcome.code, outcome.stdout) == (2, "")
    assert words in outcome.stderr


def test_a_dry_run_leaves_the_steps_open_if_only_the_workers_have_the_data(job):
    settings = {"data.mounted": "true", "data.path": "/data/elsewhere.txt", "train.epochs": 1}
    assert dry_run(job, settings, "--json").result["steps"] is None
