"""The hook on a GPU, beside gradients that plain PyTorch computes there."""

import numpy as np
import pytest
from gpu import assert_moved_alike
from programs import needs_plain_build

pytestmark = [needs_plain_build, pytest.mark.cuda]

TRAIN = "gpu_hook_cases:train"


def assert_averaged(ranks, tolerance):
    """Both ranks have the same bits, and those are near the mean."""
    for (found, expected, is_finite), (other, _, _) in zip(
        *(r["steps"] for r in ranks), strict=True
    ):
        np.testing.assert_equal(found, other)
        assert is_finite == all(np.isfinite(each).all() for each in expected.values())
        assert is_finite == all(np.isfinite(each).all() for each in found.values())
        for name, values in expected.items() if is_finite else ():
            error = np.linalg.norm(found[name] - values) / np.linalg.norm(values)
            assert error <= tolerance, name


@pytest.mark.parametrize(
    ("codec", "tolerance", "share"),
    [("none", 1e-4, 1.1), ("bf16", 8e-3, 0.6), ("int8", 0.04, 0.35), ("int4", 0.5, 0.25)],
)
def test_each_codec_gives_the_mean_in_its_share_of_the_bytes(gpu, codec, tolerance, share):
    ranks = gpu.run_ranks(TRAIN, codec)
    assert_averaged(ranks, tolerance)
    assert 0 < ranks[0]["statistics"].bytes_sent < share * ranks[0]["statistics"].bytes_raw


@pytest.mark.parametrize("streams", ["layer", "all"])
def test_gradients_that_come_late_on_a_side_stream_are_awaited(gpu, streams):
    assert_averaged(gpu.run_ranks(TRAIN, streams=streams), 1e-4)


@pytest.mark.parametrize("precision", ["bf16", "bf16 weights"])
def test_bf16_gives_the_mean(gpu, precision):
    assert_averaged(gpu.run_ranks(TRAIN, precision=precision), 0.03)


def test_a_scaler_sees_each_overflow_on_both_ranks_and_recovers(gpu):
    ranks = gpu.run_ranks(TRAIN, "int8", "fp16")
    assert_averaged(ranks, 0.04)
    assert [is_finite for _, _, is_finite in ranks[0]["steps"]] == [False] * 2 + [True] * 4


def test_the_shards_of_fsdp_are_averaged(gpu):
    assert_averaged(gpu.run_ranks(TRAIN, streams="all", is_sharded=True), 1e-4)


def test_lightning_ends_as_it_does_without_the_callback(gpu):
    for rank in gpu.run_ranks("gpu_hook_cases:with_lightning"):
        assert rank["exchanged"] == [6]
        assert_moved_alike(rank["found"], rank["expected"], rank["start"], 1e-3)
