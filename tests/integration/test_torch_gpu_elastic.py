"""The elastic loop on a GPU: beside a plain loop there, and through faults."""

import signal

import pytest
from gpu import assert_moved_alike, result_of
from programs import needs_plain_build

pytestmark = [needs_plain_build, pytest.mark.cuda]

WORK = "gpu_elastic_cases:work"


def name_of(value):
    return "-".join(map(str, value.values())) if isinstance(value, dict) else None


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"precision": "fp32", "has_loader": True}, 1e-3),
        ({"precision": "fp32", "streams": "layer"}, 1e-3),
        ({"precision": "fp32", "streams": "all"}, 1e-3),
        ({"precision": "bf16"}, 0.05),
        ({"precision": "fp16"}, 0.02),
        ({"precision": "bf16 weights"}, 0.15),
    ],
    ids=name_of,
)
def test_it_computes_what_a_plain_loop_does(gpu, options, tolerance):
    plain = gpu.start("gpu_elastic_cases:plain_loop", **options)
    found, expected = gpu.run(WORK, "job", **options), result_of(plain)
    assert_moved_alike(found["weights"], expected["weights"], expected["start"], tolerance)
    assert found["validation"] == pytest.approx(expected["validation"], rel=tolerance)
    assert found["scale"] == expected["scale"] == (2**12 if "fp16" in options.values() else 1)
    assert set(found["pinned"]) == {gpu.device == "cuda" and "has_loader" in options}


@pytest.mark.parametrize(
    "options",
    [
        {"codec": "none", "precision": "fp32", "streams": "layer"},
        {"codec": "int8", "precision": "bf16", "has_loader": True},
        {"codec": "int4", "precision": "fp16"},
        {"codec": "bf16", "precision": "bf16 weights"},
    ],
    ids=name_of,
)
def test_two_workers_a_kill_and_a_newcomer_give_one_workers_bits(gpu, options):
    gate = gpu.directory / "gate"
    alone = gpu.start(WORK, "alone", **options)
    survivor, victim, newcomer = (
        gpu.start(WORK, "shared", workers=2, **own, **options)
        for own in ({}, {"dies_at": 6}, {"awaits": gate})
    )
    assert victim.exit_code() == -signal.SIGKILL
    gate.touch()
    expected, first, late = map(result_of, (alone, survivor, newcomer))
    assert (first["applied"], late["applied"]) == (list(range(1, 11)), list(range(6, 11)))
    for found in (first, late):
        assert (found["digest"], found["validation"]) == (
            expected["digest"],
            expected["validation"],
        )


def test_a_job_resumes_from_its_checkpoint_with_the_same_bits(gpu):
    gate, options = gpu.directory / "gate", {"codec": "int8", "precision": "fp16"}
    alone = gpu.start(WORK, "alone", **options)
    saved = gpu.cluster.state / "jobs/resumed/step-4"
    victim = gpu.start(WORK, "resumed", dies_at=7, dies_after=saved, **options)
    heir = gpu.start(WORK, "resumed", awaits=gate, **options)
    assert victim.exit_code() == -signal.SIGKILL
    gate.touch()
    found = result_of(heir)
    assert found["applied"] == list(range(5, 11))
    assert found["digest"] == result_of(alone)["digest"]


def test_local_steps_follow_those_on_a_cpu_and_a_kill_in_a_round_changes_no_bit(gpu):
    work = "gpu_elastic_cases:work_in_rounds"
    alone, on_cpu = gpu.start(work, "alone"), gpu.start_on("cpu", work, "on-cpu")
    survivor, victim = (gpu.start(work, "shared", workers=2, dies_at=at) for at in (None, 6))
    assert victim.exit_code() == -signal.SIGKILL
    newcomer = gpu.start(work, "shared", workers=2)
    found, expected = result_of(alone), result_of(on_cpu)
    assert {result_of(each)["digest"] for each in (survivor, newcomer)} == {found["digest"]}
    assert_moved_alike(found["weights"], expected["weights"], expected["start"], 0.05)


def test_the_callers_device_stream_generator_and_kernels_are_left_as_they_were(gpu):
    """Only with two GPUs is the model's device another than the current one."""
    if gpu.device == "cpu":
        pytest.skip("these settings are a GPU's")
    before, within, after = gpu.run("gpu_elastic_cases:settings_around_a_job")
    assert after == before
    assert (within["device"], within["stream"]) == (before["device"], before["stream"])
    assert (within["is deterministic"], within["benchmarks"]) == (True, False)
