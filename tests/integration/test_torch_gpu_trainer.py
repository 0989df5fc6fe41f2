"""gradwire.transformers.Trainer on a GPU: beside the stock Trainer there, and through a kill."""

import signal

import numpy as np
import pytest
from gpu import assert_moved_alike, result_of
from programs import needs_plain_build

pytestmark = [needs_plain_build, pytest.mark.cuda]

TRAIN = "gpu_trainer_cases:train"


@pytest.mark.parametrize(
    ("kind", "arguments", "tolerance"),
    [
        pytest.param("full", {"dataloader_num_workers": 1}, 1e-3, id="fp32"),
        pytest.param("full", {"fp16": True}, 0.02, id="fp16"),
        pytest.param(
            "lora on bf16", {"bf16": True, "gradient_checkpointing": True}, 0.1, id="lora"
        ),
    ],
)
def test_it_computes_what_the_stock_trainer_does(gpu, kind, arguments, tolerance):
    stock = gpu.start(TRAIN, gpu.directory / "stock", kind, is_stock=True, **arguments)
    found, expected = gpu.run(TRAIN, gpu.directory / "ours", kind, **arguments), result_of(stock)
    assert_moved_alike(found["weights"], expected["weights"], expected["start"], tolerance)
    for entry, wanted in zip(found["history"], expected["history"], strict=True):
        assert entry == pytest.approx(wanted, rel=tolerance, nan_ok=True)


@pytest.mark.parametrize(("kind", "precision"), [("lora on bf16", "bf16"), ("full", "fp16")])
def test_two_workers_a_kill_and_a_newcomer_give_one_workers_bits(gpu, kind, precision):
    gate, options = gpu.directory / "gate", {"dropout": 0.1, precision: True}
    alone = gpu.start(TRAIN, gpu.directory / "alone", kind, **options)
    survivor, victim, newcomer = (
        gpu.start(TRAIN, gpu.directory / "shared", kind, workers=2, **own, **options)
        for own in ({}, {"dies_at": 5}, {"awaits": gate})
    )
    assert victim.exit_code() == -signal.SIGKILL
    gate.touch()
    expected = result_of(alone)
    for found in map(result_of, (survivor, newcomer)):
        assert found["digest"] == expected["digest"]
        np.testing.assert_equal(found["history"], expected["history"])
