"""Checkpoints, resuming and metrics, through real processes."""

import hashlib
import json
import math
import random
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from cluster import PROGRAM, ROOT, Cluster
from jobs import add_worker, gradwire, in_mount_namespace, is_running, result_of, tree, wait_until
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

OFTEN = {"checkpoint.every": 4, "checkpoint.keep": 9}
FOREVER = {"train.steps": 10**7, "checkpoint.every": 0}


def checkpoints(output):
    return sorted(int(path.name[5:]) for path in output.glob("step-*") if path.name[5:].isdigit())


def metrics(output):
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def history(output):
    keys = ["step", "epoch", "loss", "val_loss", "gradient_norm", "learning_rate"]
    return [[line.get(key) for key in keys] for line in metrics(output)]


def assert_whole(checkpoint):
    metadata = json.loads((checkpoint / "checkpoint.json").read_text())
    stated = metadata.pop("checksum")
    text = json.dumps(metadata, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    assert hashlib.sha256(text.encode()).hexdigest() == stated
    for name, facts in metadata["files"].items():
        assert hashlib.sha256((checkpoint / name).read_bytes()).hexdigest() == facts["sha256"]
    for path in checkpoint.glob("*.safetensors"):
        assert all(np.isfinite(values).all() for values in load_file(path).values())


def unfinish(output, last_step):
    """Leaves what a run would have that had been killed before its next checkpoint was durable."""
    shutil.rmtree(output / "final")
    for step in checkpoints(output):
        if step > last_step:
            shutil.rmtree(output / f"step-{step}")


def kill_when(arguments, condition, delay=0.0):
    with subprocess.Popen([PROGRAM, *map(str, arguments)], stderr=subprocess.DEVNULL) as train:
        try:
            deadline = time.monotonic() + 60
            while not condition():
                assert train.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.0005)
            children = Path(f"/proc/{train.pid}/task/{train.pid}/children").read_text().split()
            time.sleep(delay)
        finally:
            train.kill()
    wait_until(lambda: not any(map(is_running, children)))


@pytest.mark.parametrize(
    "settings",
    [
        {"model.dropout": 0.1},
        {"train.precision": "bf16", "model.family": "mixtral", "model.experts": 4},
    ],
    ids=["gpt2 with dropout", "mixtral in bf16"],
)
def test_kills_inside_saves_and_resumes_on_other_workers_change_no_bit(job, settings):
    settings = settings | {"train.steps": 60, "train.eval_every": 3, "model.width": 96}
    undisturbed = job.train(settings).result
    expected, output = history(job.output), job.directory / "disturbed"
    settings["checkpoint.every"] = 1
    moments, torn = random.Random(5), 0
    for kill in range(1, 7):
        target = 7 * kill + moments.randrange(4)

        def is_saving(target=target):
            staged = [path.name for path in output.glob(".step-*.gradwire-partial")]
            return any(int(name[6:].split(".")[0]) >= target for name in staged)

        arguments = job.arguments(settings, output=output, workers=1 + kill % 3)
        kill_when(arguments, is_saving, delay=moments.random() * 0.004 * (kill % 2))
        torn += is_saving()
        assert checkpoints(output)[-1] >= target - 1
        for step in checkpoints(output):
            assert_whole(output / f"step-{step}")
    assert torn > 0
    result = job.train(settings, output=output, workers=4, servers=2).result
    assert result["resumed_step"] >= 41
    assert (result["digest"], result["val_loss"]) == (
        undisturbed["digest"],
        undisturbed["val_loss"],
    )
    assert history(output) == expected
    assert checkpoints(output) == [59, 60]
    assert not list(output.glob(".*"))


def test_slots_that_were_left_open_are_the_checkpoint_s(job):
    job.file.write_text(job.file.read_text().replace("slots: 4, ", ""))
    first = job.train(OFTEN, workers=3).result
    unfinish(job.output, 4)
    second = job.train(OFTEN, workers=1, output=job.output).result
    assert (second["resumed_step"], second["slots"], second["digest"]) == (4, 3, first["digest"])


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda at: flip(at / "model.safetensors", -5), "model.safetensors does not match"),
        (lambda at: flip(at / "optimizer.safetensors", -5), "optimizer.safetensors does not match"),
        (lambda at: (at / "optimizer.safetensors").write_bytes(b""), "has another size"),
        (lambda at: (at / "model.safetensors").unlink(), "model.safetensors is missing"),
        (lambda at: (at / "config.json").write_bytes(bytes(10**5)), "has another size"),
        (lambda at: flip(at / "checkpoint.json", 27), "does not match its checksum"),
        (lambda at: (at / "checkpoint.json").write_text("{"), "is not a JSON object"),
    ],
)
def test_a_damaged_checkpoint_is_passed_over_and_kept(job, spoil, words):
    digest, output = job.train(OFTEN).result["digest"], job.output
    unfinish(output, 8)
    spoil(output / "step-8")
    damaged = tree(output / "step-8")
    outcome = job.train(OFTEN, output=output, workers=2)
    assert (outcome.result["resumed_step"], outcome.result["digest"]) == (4, digest)
    assert outcome.stderr.count("passed over step-8") == 1
    assert words in outcome.result["notices"][0]
    assert tree(output / "step-8.damaged") == damaged


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model.layers": 3}, "model.layers was 2, and is 3"),
        ({"model.heads": 2}, "model.heads was 3, and is 2"),
        ({"model.family": "llama"}, "model.family was gpt2, and is llama"),
        ({"data.validation": 0.2}, "the data has changed"),
        ({"train.batch": 12}, "train.batch was 10, and is 12"),
        ({"train.seed": 1}, "train.seed was 7, and is 1"),
        ({"train.steps": 11}, "the newest checkpoint is at step 12, but train.steps is 11"),
        ({}, "the data has changed"),
    ],
)
def test_another_job_is_refused_and_nothing_is_touched(job, settings, words):
    job.train()
    output = job.output
    (output / "cluster.log").unlink()
    before = tree(output)
    if not settings:
        flip(job.data, 5000)
    outcome = job.attempt(settings, output=output)
    assert outcome.code == 2
    assert words in outcome.stderr
    (output / "cluster.log").unlink()
    assert tree(output) == before


@pytest.mark.parametrize("file", ["checkpoint.json", "optimizer.safetensors"])
def test_a_checkpoint_that_cannot_be_read_for_now_is_not_called_damaged(job, file):
    """A link to itself stands for a lack of permission, which would not stop root."""
    digest, output = job.train().result["digest"], job.output
    unfinish(output, 12)
    path = output / "step-12" / file
    away = path.rename(job.directory / file)
    path.symlink_to(file)
    outcome = job.attempt(output=output)
    assert (outcome.code, checkpoints(output), len(metrics(output))) == (2, [12], 12)
    assert f"step-12/{file}: Too many levels" in outcome.stderr
    away.replace(path)
    result = job.train(output=output).result
    assert (result["resumed_step"], result["digest"]) == (12, digest)


def test_other_weights_in_model_from_are_refused(job):
    job.train()
    origin = job.output / "final"
    lines = job.file.read_text().splitlines()
    job.file.write_text("\n".join([lines[0], f"model: {{from: {origin}}}", *lines[2:]]))
    job.train()
    flip(origin / "model.safetensors", -4)
    outcome = job.attempt({"train.steps": 20}, output=job.output)
    assert (outcome.code, "model.from gave other weights" in outcome.stderr) == (2, True)


def test_raised_steps_go_on_and_what_is_not_ours_stays(job):
    settings = {"optimizer.schedule": "constant", "checkpoint.keep": 1}
    digest = job.train(settings | {"train.steps": 20}).result["digest"]
    output = job.directory / "ours"
    for name in ("step-3/notes", "step-20/notes", "metrics.jsonl"):
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        (output / name).write_text("mine\n")
    job.train(settings, output=output)
    for name in ("step-12/notes", "final/README.md"):
        (output / name).write_text("mine\n")
    outcome = job.train(settings | {"train.steps": 20}, output=output)
    assert (outcome.result["resumed_step"], outcome.result["digest"]) == (12, digest)
    assert "resumes after step 12" in outcome.stderr
    assert checkpoints(output) == [3, 20]
    assert_whole(output / "final")
    kept = ["step-3/notes", "step-12.kept/notes", "step-20.old/notes", "final.kept/README.md"]
    for name in [*kept, "metrics.jsonl.old"]:
        assert (output / name).read_text() == "mine\n"


def test_what_was_changed_at_the_same_size_is_not_deleted(job):
    output, theirs = job.directory / "ours", '{"step": 1, "loss": 2.5}'
    output.mkdir()
    (output / "metrics.jsonl").write_text(theirs)
    job.train(OFTEN, output=output)
    changed = [
        "final/model.safetensors",
        "final/config.json",
        "step-8/config.json",
        "step-8/model.safetensors",
    ]
    for name in changed:
        flip(output / name, -5)
    before = [(output / name).read_bytes() for name in changed]
    job.train({"train.steps": 13}, output=output)
    assert [(output / name.replace("/", ".kept/")).read_bytes() for name in changed] == before
    assert (output / "metrics.jsonl.old").read_text() == theirs


def test_a_run_that_was_killed_while_it_replaced_the_model_is_tidied_up(job):
    job.train()
    output = job.output
    replaced = shutil.copytree(output / "final", job.directory / "replaced")
    (replaced / "README.md").write_text("mine\n")
    job.train({"train.steps": 13}, output=output)
    replaced.rename(output / ".final.gradwire-replaced")
    (output / "step-12").rename(output / ".gradwire-pruned")
    job.train({"train.steps": 13}, output=output)
    assert not list(output.glob(".*"))
    assert [path.name for path in (output / "final.kept").iterdir()] == ["README.md"]


def test_a_finished_model_whose_config_was_edited_is_still_finished(job):
    digest, output = job.train().result["digest"], job.output
    shutil.rmtree(output / "step-12")
    with (output / "final/config.json").open("a") as config:
        config.write("\n")
    final = tree(output / "final")
    again = job.train(output=output).result
    assert (again["resumed_step"], again["digest"], tree(output / "final")) == (12, digest, final)


@pytest.mark.parametrize("removed", [None, "step-12", "final"])
def test_a_finished_job_says_so(job, removed):
    first, output = job.train().result, job.output
    final = tree(output / "final")
    if removed:
        shutil.rmtree(output / removed)
    again = job.train(output=output, workers=2)
    assert "is already finished, at step 12" in again.stderr
    for key in ("state", "step", "digest", "loss", "val_loss"):
        assert again.result[key] == first[key]
    assert (tree(output / "final"), len(metrics(output))) == (final, 12)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda at: (at / "final/checkpoint.json").unlink(), "already holds a finished model"),
        (lambda at: shutil.rmtree(at / "step-12"), "no whole checkpoint to go on from"),
        (lambda at: (at / "step-12/checkpoint.json").write_text('{"format": 9}'), "has format 9"),
    ],
)
def test_what_cannot_be_gone_on_from_is_never_overwritten(job, spoil, words):
    job.train()
    output = job.output
    spoil(output)
    final = tree(output / "final")
    outcome = job.attempt({"train.steps": 20}, output=output)
    assert (outcome.code, tree(output / "final")) == (2, final)
    assert words in outcome.stderr


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    """With betas this near 1 and no learning, a step barely changes any of the three blocks."""
    fixture = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "fixture")
    still = ["optimizer.lr=0", "optimizer.beta1=0.999999999", "optimizer.beta2=0.999999999"]
    options = [f"--set={each}" for each in ["train.steps=4", *still]]
    outcome = gradwire(
        "train",
        fixture / "job.yaml",
        "--output",
        fixture,
        "--device=cpu",
        "--json",
        "--on-change=continue",
        *options,
    )
    assert (outcome.code, outcome.result.get("resumed_step")) == (0, 3), outcome.stderr
    for file in ("model.safetensors", "optimizer.safetensors"):
        before, after = (load_file(fixture / step / file) for step in ("step-3", "step-4"))
        assert before.keys() == after.keys()
        for name, values in before.items():
            assert values.any()
            np.testing.assert_allclose(after[name], values, rtol=1e-4, atol=1e-9)


def test_a_checkpoint_of_format_3_resumes_and_its_chat_templates_go_where_it_goes(tmp_path):
    fixture = shutil.copytree(ROOT / "tests/fixtures/format-3", tmp_path / "fixture")
    options = ["--output", fixture, "--device=cpu", "--json", "--set=checkpoint.keep=1"]
    for resumed, steps in [(3, 4), (4, 5)]:
        outcome = gradwire("train", fixture / "job.yaml", *options, f"--set=train.steps={steps}")
        assert (outcome.code, outcome.result.get("resumed_step")) == (0, resumed), outcome.stderr
    templates = fixture.glob("*/additional_chat_templates/*")
    assert {path.parts[-3]: path.read_text() for path in templates} == dict.fromkeys(
        ["model", "step-5", "final"], "{{ tools }}\n"
    )
    assert not [*fixture.glob("*.kept"), *fixture.glob(".*")]


def test_a_nan_names_its_origin_and_the_last_checkpoint_is_good(job):
    """The rate rises by 100 a step, and the weights decay by a multiple of it."""
    wild = {"optimizer.lr": 1000, "optimizer.warmup": 10, "optimizer.weight_decay": 1}
    outcome = job.attempt(wild | {"train.steps": 100, "checkpoint.every": 1}, workers=2)
    assert outcome.code == 1
    for words in (
        "is not finite",
        "gradient of transformer.",
        "from slot 0 on worker-",
        "likely causes",
    ):
        assert words in outcome.result["error"]
    assert checkpoints(job.output)[-1] == outcome.result["step"] - 1 > 0
    last = job.output / f"step-{checkpoints(job.output)[-1]}"
    assert_whole(last)
    tame = {"optimizer.lr": 0, "train.steps": outcome.result["step"] + 2}
    assert math.isfinite(
        job.train(tame, output=job.output, **{"on-change": "continue"}).result["loss"]
    )


def test_a_checkpoint_on_request_and_a_full_disk(job):
    with Cluster() as cluster:
        cluster.coordinator.terminate()
        cluster.coordinator.wait()
        small = in_mount_namespace(f"mount -t tmpfs -o size=64m none {cluster.state}/jobs")
        cluster.start_coordinator(host=small)
        disk = Path(f"/proc/{cluster.coordinator.pid}/root{cluster.state}/jobs")
        cluster.add("server")
        add_worker(cluster)
        result_of(job.submit(cluster, settings=FOREVER | {"checkpoint.keep": 1}))

        code, first = result_of(cluster.spawn("checkpoint", "tiny"))
        assert (code, checkpoints(disk / "tiny")) == (0, [first["checkpoint_step"]])

        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(2**26))
        code, refusal = result_of(cluster.spawn("checkpoint", "tiny"))
        assert code == 1
        assert "was not saved" in refusal["error"]
        assert checkpoints(disk / "tiny") == [first["checkpoint_step"]]
        assert_whole(disk / f"tiny/step-{first['checkpoint_step']}")

        (disk / "filler").unlink()
        code, third = result_of(cluster.spawn("checkpoint", "tiny"))
        assert (code, third["state"]) == (0, "running")
        wait_until(lambda: checkpoints(disk / "tiny") == [third["checkpoint_step"]])


def test_a_checkpoint_of_a_job_that_is_not_running_is_refused_with_the_reason(job, cluster):
    result_of(job.submit(cluster))
    assert "is still queued" in result_of(cluster.spawn("checkpoint", "tiny"))[1]["error"]
    cluster.add("server")
    add_worker(cluster)
    cluster.await_log("succeeded")
    assert "has ended" in result_of(cluster.spawn("checkpoint", "tiny"))[1]["error"]


def test_a_fetch_of_a_running_job_does_not_lose_its_checkpoint_to_pruning(job, proxy):
    gate, back = proxy(allowance=2**20), job.directory / "back"
    with Cluster(listen=gate.options[1]) as cluster:
        cluster.add("server")
        add_worker(cluster)
        result_of(
            job.submit(cluster, settings=FOREVER | {"checkpoint.keep": 1, "model.width": 240})
        )

        def save():
            return result_of(cluster.spawn("checkpoint", "tiny"))[1]["checkpoint_step"]

        first = save()
        fetch = cluster.spawn("fetch", "tiny", back, "--coordinator", gate.address)
        gate.await_passed(2**20)
        save()
        save()
        gate.allow()
        assert (result_of(fetch)[0], checkpoints(back)) == (0, [first])
        assert_whole(back / f"step-{first}")
        assert len(metrics(back)) >= first
        last = save()
        wait_until(lambda: checkpoints(cluster.state / "jobs/tiny") == [last])


def test_tokenizer_files_go_through_submit_a_resume_and_fetch(job, cluster):
    job.train()
    origin, back = job.output / "final", job.directory / "back"
    files = {"tokenizer.json": '{"model": {}}', "merges.txt": ""}
    for name, content in files.items():
        (origin / name).write_text(content)
    np.save(job.directory / "tokens.npy", np.frombuffer(job.data.read_bytes(), np.uint8))
    lines = job.file.read_text().splitlines()
    lines[1:3] = [f"model: {{from: {origin}}}", "data: {path: tokens.npy}"]
    job.file.write_text("\n".join(lines))
    cluster.add("server")
    add_worker(cluster)
    for steps, resumed in [(4, 0), (8, 4)]:
        code, result = result_of(job.submit(cluster, "--wait", settings={"train.steps": steps}))
        assert (code, result["resumed_step"], result["notices"]) == (0, resumed, [])
    assert result_of(cluster.spawn("fetch", "tiny", back))[0] == 0
    for directory in ("final", "step-8"):
        assert {name: (back / directory / name).read_text() for name in files} == files


def test_a_job_goes_on_from_its_checkpoint_after_all_but_its_server_died(job, cluster):
    settings = {"train.steps": 1000, "checkpoint.every": 10}
    cluster.add("server")
    worker = add_worker(cluster)
    result_of(job.submit(cluster, settings=settings))
    cluster.await_log("stored step-10")
    for process in (worker, cluster.coordinator):
        process.kill()
        process.wait()
    cluster.start_coordinator("--lease", "1s")
    add_worker(cluster, "--cache", job.directory / "empty")
    code, result = result_of(cluster.spawn("wait", "tiny"))
    assert (code, result["digest"]) == (0, job.train(settings).result["digest"])
    last = result["events"][-1]
    assert last["step"] - last["steps_lost"] >= 10


def test_tensorboard_reads_each_step_once_with_the_numbers_of_the_lines(job):
    settings = OFTEN | {"train.eval_every": 5}
    job.train(settings)
    output = job.output
    unfinish(output, 4)
    with (output / "metrics.jsonl").open("a") as lines:
        lines.write('{"step": 13, "ep')
    job.train(settings, output=output)
    lines = metrics(output)
    assert [line["step"] for line in lines] == list(range(1, 13))
    assert [line["step"] for line in lines if "val_loss" in line] == [5, 10, 12]
    assert [line["step"] for line in lines if line["checkpoint_seconds"]] == [4, 8]
    assert all(line[f"{part}_seconds"] > 0 for line in lines for part in ("compute", "exchange"))
    events = EventAccumulator(str(output / "tensorboard")).Reload()
    assert set(events.Tags()["scalars"]) == set(lines[-1]) - {"step"}
    for tag in events.Tags()["scalars"]:
        written = [
            (line["step"], pytest.approx(line[tag], rel=1e-6)) for line in lines if tag in line
        ]
        assert [(event.step, event.value) for event in events.Scalars(tag)] == written


def test_epochs_end_with_a_short_batch_that_is_weighted_by_its_tokens(job):
    """Without learning, the steps' losses must add up to the loss over all windows."""
    job.data.write_text(job.data.read_text()[: 21 * 19 + 1])
    settings = {"train.epochs": 2, "optimizer.lr": 0, "data.validation": job.data}
    result = job.train(settings, workers=2).result
    lines = metrics(job.output)
    assert (result["steps"], lines[-1]["epoch"]) == (5, 2)
    total = sum(
        count * line["loss"] for count, line in zip([10, 10, 10, 10, 2], lines, strict=True)
    )
    assert total / 42 == pytest.approx(result["val_loss"], rel=1e-6)


def test_a_short_batch_gives_the_gradient_of_its_own_mean(job):
    job.data.write_text(job.data.read_text()[: 3 * 19 + 1])
    settings = {"train.epochs": 1, "data.validation": 0, "exchange.codec": "none"}
    short = job.train(settings).result
    full = job.train(settings | {"train.batch": 3, "train.slots": 1}).result
    assert short["gradient_norm"] == pytest.approx(full["gradient_norm"], rel=1e-5)
