"""CUDA workers in real jobs: under the emulation, and on a GPU where there is one."""

import re

import pytest
from cluster import BUILD, last_json
from gpu import has_gpu
from jobs import gradwire, result_of, wait_until, weights_digest
from reference import (
    ALL_SHAPES,
    assert_all_within,
    errors_of_one_pass,
    name_of,
)

pytestmark = pytest.mark.cuda

EMULATION = BUILD / "tests" / "libemulated-cuda.so"
EMULATED = {"GRADWIRE_CUDA_MODULE": str(EMULATION)}
SHORT = {"train.steps": 4, "train.log_every": 1}
# No size is a multiple of 4, so that tensors which are joined for one product begin unaligned.
ODD = {"model.width": 18, "model.heads": 3, "model.kv_heads": 1, "model.hidden_width": 23}
LLAMA = {**ODD, "model.family": "llama"}
MIXTRAL = {**ODD, "model.family": "mixtral", "model.experts": 5}
MUON = {**LLAMA, "optimizer.kind": "muon"}
ROUNDS = {"train.local_steps": 3}

needs_emulation = pytest.mark.skipif(not EMULATION.exists(), reason="the emulation was not built")


@pytest.fixture(
    params=[
        pytest.param(EMULATED, id="emulated", marks=needs_emulation),
        pytest.param({}, id="real", marks=pytest.mark.skipif(not has_gpu(), reason="no GPU")),
    ]
)
def env(request):
    return request.param


@pytest.mark.parametrize("shape", ALL_SHAPES, ids=name_of)
def test_the_loss_and_every_gradient_agree_with_transformers(tmp_path, env, shape):
    assert_all_within(errors_of_one_pass(tmp_path, shape, 3, 2, "cuda", "fp32", env), 1e-4)


@pytest.mark.parametrize(
    ("codec", "precision", "model"),
    [
        ("int8", "bf16", {}),
        ("none", "fp32", {}),
        ("bf16", "fp32", {}),
        ("fp16", "bf16", {}),
        ("int8", "bf16", LLAMA),
        ("int8", "fp32", MUON),
        ("int8", "bf16", ROUNDS),
        ("int4", "fp32", MUON | ROUNDS),
    ],
)
def test_a_cuda_and_a_cpu_worker_keep_identical_replicas(
    job, cluster, env, codec, precision, model
):
    """The job succeeds only if both end with one digest."""
    for _ in range(2):
        cluster.add("server")
    cluster.add("worker", "--device", "cuda", env=env)
    cluster.add("worker", "--device", "cpu")
    settings = {**SHORT, "exchange.codec": codec, "train.precision": precision, "train.slots": 6}
    settings |= {**model, "exchange.bucket": "32KiB"}
    result = last_json(job.submit(cluster, "--wait", settings=settings).communicate(timeout=300)[0])
    assert result["state"] == "succeeded", result
    assert [kind.split("/")[0] for kind in result["devices"]] == ["cuda", "cpu"]
    assert result["val_loss"] == pytest.approx(job.train(settings).result["val_loss"], abs=5e-3)
    assert "mixed" in gradwire("status", "tiny", "--coordinator", cluster.address).stdout


@pytest.mark.parametrize(
    "model", [{}, MIXTRAL | {"train.steps": 2}, MUON | ROUNDS], ids=["gpt2", "mixtral", "rounds"]
)
def test_the_order_of_streams_and_the_number_of_workers_change_no_bit(job, env, model):
    digests = {
        job.train(
            {**SHORT, **model, "train.micro_batch": 2, "exchange.bucket": f"{8**workers}KiB"},
            env={**env, "GRADWIRE_EMULATION_SEED": str(workers)},
            device="cuda",
            workers=workers,
            servers=workers,
        ).result["digest"]
        for workers in (1, 2, 3)
    }
    assert len(digests) == 1


def test_steps_that_are_called_off_and_a_pulled_replica_change_no_bit(job, cluster, env):
    """The job has no last step, so that it cannot end before its faults."""

    def advance_with(workers):
        wait_until(lambda: result_of(cluster.spawn("status", "tiny"))[1]["workers"] == workers)
        goal = cluster.last_step("tiny") + 2
        wait_until(lambda: cluster.last_step("tiny") >= goal)

    servers = [cluster.add("server") for _ in range(2)]
    first = cluster.add("worker", "--device", "cuda", env=env)
    settings = {"model.width": 12, "model.layers": 1, "train.batch": 4, "train.precision": "bf16"}
    settings |= {"train.steps": 10**8, "optimizer.schedule": "constant"}
    assert result_of(job.submit(cluster, settings=settings))[0] == 0
    advance_with(1)
    cluster.add("worker", "--device", "cuda", env=env)
    advance_with(2)
    servers[0].kill()
    advance_with(2)
    first.kill()
    advance_with(1)
    saved = result_of(cluster.spawn("checkpoint", "tiny"))[1]
    assert not any(event["steps_lost"] for event in saved["events"])
    step = saved["checkpoint_step"]
    digest = weights_digest(cluster.state / f"jobs/tiny/step-{step}")
    cluster.stop()
    alone = job.train(settings | {"train.steps": step}, env=env, device="cuda", workers=1)
    assert digest == alone.result["digest"]


@pytest.mark.parametrize("model", [{}, MIXTRAL], ids=["gpt2", "mixtral"])
def test_a_warm_step_takes_nothing_from_the_driver(job, env, model):
    memories = [line["memory"] for line in job.train(SHORT | model, env=env, device="cuda").lines]
    assert len({memory["driver_allocations"] for memory in memories}) == 1
    assert 0 < memories[-1]["in_use"] < memories[-1]["peak"] <= memories[-1]["reserved"]


@pytest.mark.parametrize("model", [{}, MIXTRAL], ids=["gpt2", "mixtral"])
def test_eval_and_sample_give_what_they_give_on_the_cpu(job, env, model):
    job.train(SHORT | model)
    job.data.write_text("the slot of the worker sums the bucket of the server")

    def run(command, device, *flags):
        flags = [job.output / "final", f"--device={device}", "--json", *flags]
        outcome = gradwire(command, *flags, env=env)
        assert outcome.code == 0, outcome.stderr
        return outcome.result

    loss = run("eval", "cpu", "--data", job.data)["loss"]
    for precision, tolerance in [("fp32", 1e-5), ("bf16", 1e-2)]:
        result = run("eval", "cuda", "--data", job.data, f"--precision={precision}")
        assert result["loss"] == pytest.approx(loss, rel=tolerance)
    prompt = ["--prompt=the slot of the", "--tokens=8"]
    assert run("sample", "cuda", *prompt) == run("sample", "cpu", *prompt)


def test_a_model_that_does_not_fit_the_gpu_says_what_it_needs(job, env):
    huge = {"train.batch": 800000, "train.slots": 1, "model.layers": 24}
    outcome = job.attempt(huge, env=env, device="cuda")
    assert outcome.code == 1
    assert re.search(r"fit on cuda/.* needs .*iB .* lower train.micro_batch", outcome.stderr)


def test_recomputing_activations_changes_no_bit(job, env):
    settings = {**SHORT, "model.dropout": 0.1, "train.precision": "bf16", "train.steps": 2}
    results = [
        job.train(settings | {"train.recompute": choice}, env=env, device="cuda").result
        for choice in ("false", "true")
    ]
    assert results[0]["digest"] == results[1]["digest"]


@needs_emulation
@pytest.mark.parametrize(
    ("context", "batch", "advice"),
    [
        (256, 16, "lower train.micro_batch, or set train.recompute to true"),
        (4096, 1, "set train.recompute to true"),
        (4096, 16, "lower train.micro_batch and set train.recompute to true"),
    ],
)
def test_recomputing_is_advised_where_it_would_make_a_model_fit(job, context, batch, advice):
    """For 4,096 tokens the blocks' activations take 2 GiB, and their inputs 125 MiB. The emulated
    GPU has 1 GiB."""
    settings = {"model.layers": 500, "model.width": 16, "model.heads": 1, "model.context": context}
    settings |= {"train.batch": batch, "train.slots": 1, "data.validation": 0}
    outcome = job.attempt(settings, EMULATED, device="cuda")
    assert re.search(f"free: {advice}(?!,| and)", outcome.result["error"])


@needs_emulation
def test_what_attention_borrows_counts_towards_the_fit(job):
    """The activations take 160 MiB of the emulated GPU's 1 GiB, and the scores 2.5 GiB."""
    shape = {"model.layers": 1, "model.width": 32, "model.heads": 32, "model.context": 256}
    outcome = job.attempt(shape | {"train.batch": 160, "train.slots": 1}, EMULATED, device="cuda")
    assert re.search(
        r"does not fit .* needs [23]\.\d GiB .* lower train.micro_batch", outcome.stderr
    )


def test_a_gpu_that_is_not_there_is_refused(job, env):
    outcome = job.attempt(env=env, device="cuda:99")
    assert outcome.code == 2
    assert "there is no cuda:99" in outcome.stderr


@needs_emulation
def test_train_starts_a_worker_on_each_gpu(job):
    assert job.train({"train.steps": 1}, env=EMULATED, device="cuda").result["workers"] == 2
    log = (job.output / "cluster.log").read_text()
    assert sorted(re.findall(r"computing on (cuda:\d)", log)) == ["cuda:0", "cuda:1"]


@needs_emulation
def test_auto_never_takes_the_emulation(job):
    outcome = job.train(env=EMULATED, device="auto")
    assert "on the CPU, since the CUDA module is only an emulation" in outcome.stderr
    assert outcome.result["devices"][0].startswith("cpu/")


@pytest.mark.skipif(has_gpu(), reason="this machine has a GPU")
def test_without_a_gpu_auto_says_why_it_takes_the_cpu_and_cuda_is_refused(job):
    reasons = "no NVIDIA driver|built without nvcc|finds no GPU"
    assert re.search(f"on the CPU, since .*({reasons})", job.train(device="auto").stderr)
    outcome = job.attempt(device="cuda")
    assert outcome.code == 2
    assert re.search(f"cannot use a GPU: .*({reasons})", outcome.stderr)


@pytest.mark.skipif(not has_gpu(), reason="no GPU")
def test_auto_takes_a_gpu_and_says_why(job):
    outcome = job.train(device="auto")
    assert "on GPUs, since this machine has" in outcome.stderr
    assert outcome.result["devices"][0].startswith("cuda/")


@needs_emulation
def test_an_old_gpu_does_not_keep_the_others_from_working(job):
    env = EMULATED | {"GRADWIRE_EMULATION_FLAW": "old"}
    assert job.train({"train.steps": 1}, env=env, device="cuda").result["workers"] == 1
    assert re.findall(r"computing on (cuda:\d)", (job.output / "cluster.log").read_text()) == [
        "cuda:1"
    ]
    assert "cuda:0 is older than Ampere" in job.attempt(env=env, device="cuda:0").stderr


@needs_emulation
def test_a_worker_whose_gpu_breaks_exits_and_its_job_goes_on(job, cluster):
    cluster.add("server")
    broken = cluster.add(
        "worker", "--device", "cuda", env=EMULATED | {"GRADWIRE_EMULATION_FLAW": "fault"}
    )
    submitted = job.submit(cluster, "--wait", settings={"train.steps": 12})
    assert broken.wait(60) == 1
    cluster.add("worker", "--device", "cpu")
    assert last_json(submitted.communicate(timeout=120)[0])["state"] == "succeeded"
