"""The built-in trainer with local steps, and with Muon."""

import math
import re
import shutil
import signal

import pytest
import reference
import torch
from cluster import BUILD, ROOT
from dropout_masks import draw
from jobs import add_worker, command, gradwire, history, result_of, slots_computed, wait_until
from plain_rounds import train_in_rounds
from reference import AWKWARD_SHAPES, LLAMA_SHAPES, QWEN2, assert_all_within, name_of
from safetensors import safe_open

EMULATION = BUILD / "tests" / "libemulated-cuda.so"
ON_GPU = {"device": "cuda", "env": {"GRADWIRE_CUDA_MODULE": str(EMULATION)}}
needs_emulation = pytest.mark.skipif(not EMULATION.exists(), reason="the emulation was not built")

ROUNDS = {"train.local_steps": 4, "train.steps": 14}
MUON = {"optimizer.kind": "muon", "exchange.codec": "int4"}
WINDOWS, BATCH, SLOTS, STEPS = 23, 7, 3, 10


def window_of(sample):
    """As docs/data.md orders them: a Feistel network for each epoch, with the seed 0."""
    key, index = draw(draw(0, 2), sample // WINDOWS), sample % WINDOWS
    while True:
        left, right = divmod(index, 8)
        for turn in range(8):
            left, right = right, left ^ draw(key, right << 3 | turn) % 8
        if (index := 8 * left + right) < WINDOWS:
            return index


def optimizers_of(model, kind):
    """PyTorch's Muon gets half of the rate that ours does, and decays by that rate."""
    named = dict(model.named_parameters())
    is_muon = {
        n: kind == "muon" and p.dim() == 2 and bool(re.search(r"\.\d+\.", n))
        for n, p in named.items()
    }
    groups = [
        {"params": [p], "weight_decay": 0.3 if p.dim() == 2 else 0}
        for name, p in named.items()
        if not is_muon[name]
    ]
    made = [torch.optim.AdamW(groups, betas=(0.8, 0.95), eps=1e-5)]
    if matrices := [p for name, p in named.items() if is_muon[name]]:
        made += [torch.optim.Muon(matrices, 1, 0.15, 0.8, adjust_lr_fn="match_rms_adamw")]
    return made


def train_with_pytorch(model, windows, kind, local_steps):
    optimizers = optimizers_of(model, kind)
    slots = SLOTS if local_steps > 1 else 1

    def take_step(step, slot):
        samples = torch.arange((step - 1) * BATCH, step * BATCH).tensor_split(slots)[slot]
        loss = reference.loss_of(model, windows[[window_of(int(each)) for each in samples]])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for factor, optimizer in enumerate(optimizers, 1):
            for group in optimizer.param_groups:
                group["lr"] = factor * 3e-3 * min(step / 3, 1)
            optimizer.step()
        return loss.item(), len(samples)

    if local_steps == 1:
        return [(model.zero_grad(), take_step(step, 0)[0])[1] for step in range(1, STEPS + 1)]
    outer = 0.7, 0.8 if kind == "muon" else 0.9
    losses = train_in_rounds(model, optimizers, take_step, STEPS, slots, local_steps, outer)
    parts = torch.tensor(losses)[:, 0].split(local_steps)
    return [part.mean().item() for part in parts]


def errors_beside_pytorch(job, shape, kind, local_steps, more=None, **options):
    model = reference.random_model(job.directory / "model", **shape)
    before = {name: value.detach().clone() for name, value in model.named_parameters()}
    context = reference.positions_of(shape) - 2
    job.data.write_bytes(job.data.read_bytes()[: WINDOWS * context + 1])
    job.file.write_text(
        f"model: {{from: model, context: {context}}}\n"
        "data: {path: text.txt}\n"
        f"train: {{steps: {STEPS}, batch: {BATCH}, slots: {SLOTS}, micro_batch: 2, log_every: 1}}\n"
        "optimizer: {lr: 3e-3, warmup: 3, schedule: constant, clip: 0.5, weight_decay: 0.3,\n"
        "  beta1: 0.8, beta2: 0.95, eps: 1e-5}\n"
        "exchange: {codec: none}\n"
    )
    settings = {"optimizer.kind": kind, "train.local_steps": local_steps, **(more or {})}
    job.train(settings, workers=2, servers=2, **options)
    windows = reference.windows_of(job.data.read_bytes(), context)
    losses = train_with_pytorch(model, windows, kind, local_steps)
    ours = dict(reference.load(job.output / "final").named_parameters())
    with torch.no_grad():
        errors = {
            name: reference.relative_error(ours[name] - before[name], after - before[name])
            for name, after in model.named_parameters()
        }
    lines = zip(history(job.output), losses, strict=True)
    return errors | {f"loss {line['step']}": abs(line["loss"] / loss - 1) for line, loss in lines}


@pytest.fixture
def muon_in_float64(monkeypatch):
    """PyTorch's Muon iterates in bf16, whatever its input."""
    to = torch.Tensor.to

    def keep_type(tensor, *arguments, **options):
        return (
            tensor.clone()
            if options.get("dtype") == torch.bfloat16
            else to(tensor, *arguments, **options)
        )

    monkeypatch.setattr(torch.Tensor, "to", keep_type)
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)


@pytest.mark.usefixtures("muon_in_float64")
@pytest.mark.parametrize(
    ("shape", "kind", "local_steps", "options"),
    [
        (AWKWARD_SHAPES[2], "adamw", 4, {}),
        (QWEN2, "adamw", 3, {}),
        (AWKWARD_SHAPES[2], "muon", 1, {}),
        (LLAMA_SHAPES[2], "muon", 1, {}),
        (AWKWARD_SHAPES[2], "muon", 4, {}),
        (QWEN2, "muon", 4, {}),
        pytest.param(QWEN2, "adamw", 4, ON_GPU, marks=needs_emulation),
        pytest.param(QWEN2, "muon", 4, ON_GPU, marks=needs_emulation),
    ],
    ids=lambda value: name_of(value) if isinstance(value, dict) and "vocab_size" in value else None,
)
def test_it_follows_plain_pytorch_to_fp32_rounding(job, shape, kind, local_steps, options):
    assert_all_within(errors_beside_pytorch(job, shape, kind, local_steps, **options), 1e-4)


@pytest.mark.parametrize(("precision", "local_steps"), [("fp32", 1), ("bf16", 4)])
def test_muon_is_as_near_to_pytorchs_own_as_bf16_allows(job, precision, local_steps):
    more = {"train.precision": precision}
    assert_all_within(errors_beside_pytorch(job, LLAMA_SHAPES[2], "muon", local_steps, more), 0.1)


@pytest.mark.parametrize(
    "more", [{}, MUON, {"train.precision": "bf16", "model.dropout": 0.1}], ids=str
)
def test_one_digest_comes_of_any_workers_and_of_a_resume(job, more):
    settings = ROUNDS | more | {"checkpoint.every": 5, "checkpoint.keep": 9, "train.eval_every": 6}
    digests = {
        job.train(settings, workers=count, servers=1 + count % 2).result["digest"]
        for count in (1, 2, 3, 4)
    }
    whole = history(job.output)
    validated = [(line["step"], line["val_loss"] is not None) for line in whole]
    assert validated == [(4, False), (8, True), (12, True), (14, True)]
    assert {path.name for path in job.output.glob("step-*")} == {"step-8", "step-12", "step-14"}
    for name in ("step-12", "step-14", "final"):
        shutil.rmtree(job.output / name)
    output = job.output
    resumed = job.train(settings, output=output, workers=2).result
    assert (resumed["resumed_step"], history(output)) == (8, whole)
    assert digests == {resumed["digest"]}


def test_a_slot_may_have_no_samples_in_a_short_last_step(job):
    job.file.write_text(job.file.read_text().replace("steps: 12, batch: 10", "epochs: 1, batch: 8"))
    job.data.write_text(job.data.read_text()[: 19 * 33 + 1])
    digests = set()
    for local_steps, workers in [(3, 1), (3, 4), (4, 1), (4, 4)]:
        result = job.train(
            {"train.local_steps": local_steps, "data.validation": 0}, workers=workers
        ).result
        assert (result["step"], math.isfinite(result["loss"])) == (5, True)
        digests.add(result["digest"])
    assert len(digests) == 2


def stored_suffixes(checkpoint):
    with safe_open(checkpoint / "optimizer.safetensors", "numpy") as file:
        return {name.rpartition(".")[2] for name in file.keys()}  # noqa: SIM118


def test_a_job_can_go_on_with_other_local_steps_but_not_with_another_optimizer(job):
    job.train({"train.steps": 6})
    output = job.output
    assert "train.local_steps was 1, and is 4" in job.attempt(ROUNDS, output=output).stderr
    going_on = {"output": output, "on-change": "continue"}
    assert "optimizer.kind was adamw" in job.attempt(ROUNDS | MUON, **going_on).stderr
    job.train(ROUNDS, **going_on)
    assert stored_suffixes(output / "step-14") == {"outer_momentum", "exp_avg_sq"}
    longer = ROUNDS | {"train.steps": 17}
    assert (
        "outer.lr was 0.7, and is 1" in job.attempt(longer | {"outer.lr": 1}, output=output).stderr
    )
    refusal = job.attempt(longer | {"train.slots": 1}, output=output)
    assert (refusal.code, "train.slots was " in refusal.stderr) == (2, True)
    job.train(longer, output=output)
    job.train({"train.steps": 19}, **going_on)
    assert stored_suffixes(output / "step-19") == {"exp_avg", "exp_avg_sq"}
    assert [line["step"] for line in history(output)] == [*range(1, 7), 8, 12, 14, 16, 17, 18, 19]


def test_a_checkpoint_of_format_4_resumes_with_its_outer_momentum(tmp_path):
    fixture = shutil.copytree(ROOT / "tests/fixtures/format-4", tmp_path / "fixture")
    options = ["train", fixture / "job.yaml", "--device=cpu", "--json", "--set=train.steps=8"]
    assert gradwire(*options, "--output", fixture).result["resumed_step"] == 4
    gradwire(*options, "--output", tmp_path / "anew")
    ours, expected = (reference.load(each / "final") for each in (fixture, tmp_path / "anew"))
    torch.testing.assert_close(ours.state_dict(), expected.state_dict(), rtol=0, atol=1e-4)


def test_the_dry_run_tells_the_bytes_and_the_memory_of_a_round(job):
    for more in ({}, MUON):
        settings = {"train.local_steps": 6} | more
        flags = [f"--set={key}={value}" for key, value in settings.items()]
        forecast = gradwire("submit", job.file, "--dry-run", "--json", *flags).result
        result = job.train(settings, workers=4).result
        assert 2 * forecast["exchange"]["bytes_sent"] == result["exchange"]["bytes_sent"]
        assert result["memory"]["in_use"] == pytest.approx(forecast["memory"]["total"], rel=0.1)
        assert forecast["memory"]["local_steps"] > 16 * forecast["parameters"]


LONG = {"model.width": 192, "model.context": 64, "train.local_steps": 30, "train.steps": 120}


@pytest.mark.parametrize("killed", [0, 1])
def test_a_kill_in_mid_round_costs_only_the_lost_slots(cluster, job, tmp_path, killed):
    """If the first worker dies, the survivor sets its own slot aside to do the lost one."""
    settings = LONG | {"train.slots": 2, "workers.min": 1}
    expected = job.train(settings)
    cluster.add("server")
    traces = [tmp_path / f"trace-{index}.json" for index in range(2)]
    workers = [add_worker(cluster, "--trace", trace) for trace in traces]
    submitted = job.submit(cluster, "--wait", settings=settings)
    wait_until(lambda: cluster.last_step("tiny") >= 30, 120)
    began = [cpu_ticks(each) for each in workers]
    wait_until(
        lambda: all(cpu_ticks(each) > at + 8 for each, at in zip(workers, began, strict=True))
    )
    workers[killed].kill()
    add_worker(cluster)
    code, result = result_of(submitted)
    assert (code, result["digest"]) == (0, expected.result["digest"])
    assert history(cluster.state / "jobs/tiny") == history(job.output)
    workers[1 - killed].terminate()
    workers[1 - killed].wait(30)
    computed = slots_computed(traces[1 - killed])
    assert len(computed) - len(set(computed)) <= 1, "only a step that was under way may be repeated"
    assert len(computed) > 120


def cpu_ticks(process):
    with open(f"/proc/{process.pid}/stat") as stat:
        return int(stat.read().rpartition(") ")[2].split()[11])


def test_a_round_that_outlasts_the_timeout_is_progress_and_a_drain_does_not_wait_for_it(
    cluster, job
):
    endless = {"train.local_steps": 100000, "train.steps": 100000, "exchange.timeout": "1s"}
    cluster.add("server")
    leaving, staying = add_worker(cluster, "--grace", "6s"), add_worker(cluster)
    job.submit(cluster, settings=endless | {"model.width": 192, "train.slots": 2})
    wait_until(lambda: cpu_ticks(leaving) > 250, 60)
    leaving.send_signal(signal.SIGTERM)
    assert leaving.wait(60) == 0
    status = wait_until(
        lambda: (s := command(cluster, "status", "tiny", "--json").result)["workers"] == 1 and s
    )
    assert [event["kind"] for event in status["events"]] == ["node_drained"]
    assert (status["step"], status["local_steps"], staying.poll()) == (0, 100000, None)
    assert command(cluster, "pause", "tiny").code == 0


@needs_emulation
@pytest.mark.parametrize("local_steps", [1, 3])
def test_replicas_on_mixed_hardware_stay_alike_under_muon(cluster, job, local_steps):
    """The workers compare their replicas at every commit, and their weights at the end."""
    cluster.add("server")
    add_worker(cluster, env={"GRADWIRE_ISA": "portable"})
    add_worker(cluster)
    add_worker(cluster, "--device", "cuda", env=ON_GPU["env"])
    settings = MUON | {"train.local_steps": local_steps, "train.steps": 6, "workers.min": 3}
    code, result = result_of(job.submit(cluster, "--wait", settings=settings | {"model.layers": 1}))
    assert (code, result.get("events", [])) == (0, [])
    assert len(result["devices"]) > 1
