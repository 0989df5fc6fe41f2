"""A job of the built-in trainer that is edited, and run again on the same output."""

import pytest
from jobs import add_worker, command, gradwire, history, overrides, result_of, tree, weights_digest

RESTART, CONTINUE = {"on-change": "restart"}, {"on-change": "continue"}


def stored(output):
    return {path: facts for path, facts in tree(output).items() if path.name != "cluster.log"}


@pytest.mark.parametrize(
    ("settings", "flags", "words"),
    [
        ({"optimizer.lr": 0.01}, {}, "optimizer.lr was 0.003, and is 0.01"),
        ({"optimizer.beta2": 0.9}, {}, "optimizer.beta2 was 0.999, and is 0.9"),
        ({"exchange.codec": "none"}, {}, "exchange.codec was int8, and is none"),
        ({"train.precision": "bf16"}, {}, "train.precision was fp32, and is bf16"),
        ({"train.slots": 2}, {}, "train.slots was 4, and is 2"),
        ({"optimizer.lr": 0.01, "train.steps": 20}, {}, "use --on-change continue"),
        ({"optimizer.lr": 0.01}, CONTINUE, "raise the steps"),
        ({"model.layers": 3, "train.steps": 20}, CONTINUE, "model.layers was 2, and is 3"),
        ({}, {"on-change": "anew"}, "--on-change: 'anew' is not one of"),
    ],
)
def test_a_changed_job_is_refused_without_the_old_result(job, settings, flags, words):
    digest, output = job.train().result["digest"], job.output
    before = stored(output)
    outcome = job.attempt(settings, output=output, **flags)
    assert (outcome.code, stored(output)) == (2, before)
    assert words in outcome.result["error"]
    assert digest not in outcome.stdout + outcome.stderr


def test_what_does_not_bear_on_the_result_is_no_change(job):
    digest = job.train().result["digest"]
    same = {"optimizer.beta1": "0.90", "exchange.ratio": 0.5, "train.log_every": 1, "name": "other"}
    again = job.train(same, output=job.output, **RESTART).result
    assert (again["digest"], again["resumed_step"], again["notices"]) == (digest, 12, [])


def test_a_smaller_micro_batch_goes_on_with_a_notice(job):
    job.train()
    result = job.train({"train.micro_batch": 1, "train.steps": 14}, output=job.output).result
    assert result["resumed_step"] == 12
    assert "with a change: train.micro_batch" in result["notices"][0]


@pytest.mark.parametrize("change", ["optimizer.lr", "model.layers", "train.steps", "the data"])
def test_restart_gives_the_result_of_a_new_output_and_keeps_the_old(job, change):
    old, output = job.train().result["digest"], job.output
    before = stored(output)
    (output / "notes").write_text("mine")
    settings = {} if change == "the data" else {change: 0.01 if change == "optimizer.lr" else 3}
    if not settings:
        job.data.write_text(job.data.read_text().upper())
    outcome = job.train(settings, output=output, workers=3, **RESTART)
    assert outcome.result["digest"] == job.train(settings).result["digest"] != old
    assert (outcome.result["resumed_step"], history(output)) == (0, history(job.output))
    assert (stored(output / "old-1"), (output / "notes").read_text()) == (before, "mine")
    assert outcome.stderr.count("starts anew") == 1
    assert "is already finished" in job.train(settings, output=output, **RESTART).stderr
    assert not (output / "old-2").exists()


def test_continue_trains_on_with_the_new_settings_and_data(job):
    digest, output = job.train().result["digest"], job.output
    job.data.write_text(job.data.read_text().upper())
    still = {"optimizer.lr": 0, "train.steps": 14}
    result = job.train(still, output=output, **CONTINUE).result
    assert (result["resumed_step"], result["learning_rate"], result["digest"]) == (12, 0, digest)
    assert result["notices"] == [
        "goes on from step-12 with a change: optimizer.lr was 0.003, and is 0"
    ]
    assert job.train(still | {"train.steps": 15}, output=output).result["notices"] == []


def test_submit_refuses_at_once_announces_a_resume_and_restarts(job, cluster):
    cluster.add("server")
    add_worker(cluster)
    digest = result_of(job.submit(cluster, "--wait"))[1]["digest"]
    changed = {"optimizer.lr": 0.01}
    code, refusal = result_of(job.submit(cluster, settings=changed))
    assert (code, "optimizer.lr was 0.003" in refusal["error"]) == (2, True)
    assert command(cluster, "status", "tiny", "--json").result["digest"] == digest

    longer = command(cluster, "submit", job.file, *overrides({"train.steps": 14}))
    assert "resumes after step 12" in longer.stderr
    digest = result_of(cluster.spawn("wait", "tiny"))[1]["digest"]
    code, result = result_of(job.submit(cluster, "--wait", "--on-change=restart", settings=changed))
    assert (code, result["digest"]) == (0, job.train(changed).result["digest"])
    assert (
        gradwire("fetch", "tiny", job.directory / "out", "--coordinator", cluster.address).code == 0
    )
    assert weights_digest(job.directory / "out/old-1/final") == digest
