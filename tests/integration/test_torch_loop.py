"""The rest of an elastic training loop: evaluation, logs, plain state, stopping and leaving."""

import difflib
import json
import signal
from collections import Counter, OrderedDict
from contextlib import closing

import pytest
import torch
from cluster import ROOT, Cluster
from jobs import command, wait_until, weights_digest
from loop_cases import counting, leaving, stopping_alone, validating
from programs import Programs, needs_plain_build, python
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gradwire

pytestmark = needs_plain_build


@pytest.fixture
def cluster():
    with Cluster("--lease", "2s") as started:
        yield started


@pytest.fixture
def programs(cluster):
    cluster.add("server")
    with closing(Programs(cluster, "loop_cases")) as started:
        yield started


@pytest.fixture(scope="module")
def alone():
    with Cluster() as cluster, closing(Programs(cluster, "loop_cases")) as programs:
        cluster.add("server")
        return programs.start(validating, "job").result()


def status(cluster, name="job"):
    return command(cluster, "status", name, "--json").result


def start_together(cluster, programs, gate, *options):
    """The job's steps are slow until all of these workers have slots."""
    gate.touch()
    workers = [programs.start(validating, "job", gate=gate, **each) for each in options]
    wait_until(lambda: status(cluster).get("workers") == len(workers), 60)
    gate.unlink()
    return workers


def lines_of(cluster):
    return list(map(json.loads, (cluster.state / "jobs/job/metrics.jsonl").open()))


def test_an_evaluation_is_the_mean_over_all_samples_and_stops_the_job(alone):
    last = max(alone["results"])
    assert 60 < last < 400
    assert alone["results"][last]["squared"] == pytest.approx(alone["whole"], rel=1e-6)
    losses = [result["squared"] for result in alone["results"].values()]
    assert alone["best"] == min(losses) == losses[-3]


def test_workers_divide_an_evaluation_and_one_of_them_leads(cluster, programs, alone, tmp_path):
    workers = start_together(cluster, programs, tmp_path / "gate", *[{"delay": 0.004}] * 2)
    results = [worker.result() for worker in workers]
    last = max(alone["results"])
    for result in results:
        assert result["digest"] == alone["digest"]
        assert result["results"].items() <= alone["results"].items()
        assert result["measured"].count(last) < alone["measured"].count(last) == 21
    assert sorted(step for result in results for step in result["led"]) == [*range(1, last + 1)]
    assert sorted(result["leads"] for result in results) == [False, True]


def test_deaths_change_neither_the_stop_nor_the_logged_values(cluster, programs, alone, tmp_path):
    doomed = {"dies_if_leader_at": 55}
    options = [doomed, doomed, {"dies_at": 50}]
    workers = start_together(cluster, programs, tmp_path / "gate", *options)
    assert command(cluster, "wait", "job").code == 0
    assert Counter(worker.exit_code() for worker in workers) == {-signal.SIGKILL: 2, 0: 1}
    found, last = status(cluster), max(alone["results"])
    assert (found["state"], found["step"], found["stopped"]) == ("succeeded", last, True)
    assert weights_digest(cluster.state / "jobs/job/final") == found["digest"] == alone["digest"]
    expected = {step: result["squared"] for step, result in alone["results"].items()}
    lines = lines_of(cluster)
    assert [line["step"] for line in lines] == list(range(1, last + 1))
    logged = {line["step"]: line["val_loss"] for line in lines if "error/absolute" in line}
    assert logged == pytest.approx(expected, rel=1e-11)
    events = EventAccumulator(str(cluster.state / "jobs/job/tensorboard")).Reload()
    assert {e.step: e.value for e in events.Scalars("val_loss")} == pytest.approx(expected)
    assert found["values"]["val_loss"] == pytest.approx(expected[last])
    assert f"val_loss {expected[last]:.4g}" in command(cluster, "logs", "job").stdout


def test_a_stopped_job_stays_finished_until_it_is_edited(cluster, programs, alone):
    assert programs.start(validating, "job", breaks=True).result()["digest"] == alone["digest"]
    again = programs.start(validating, "job").result()
    assert (again["digest"], again["best"], again["results"]) == (
        alone["digest"],
        alone["best"],
        {},
    )
    assert "config.patience was 2, and is 4" in str(
        programs.start(validating, "job", patience=4).result()
    )
    longer = programs.start(validating, "job", patience=4, on_change="continue").result()
    assert min(longer["results"]) == max(alone["results"]) + 5
    assert longer["digest"] == programs.start(validating, "other", patience=4).result()["digest"]


def test_a_stop_outlasts_the_coordinators_records(cluster, programs, alone):
    programs.start(validating, "job").result()
    cluster.coordinator.kill()
    cluster.coordinator.wait()
    for path in cluster.state.glob("coordinator.db*"):
        path.unlink()
    cluster.start_coordinator()
    again = programs.start(validating, "job").result()
    assert (again["digest"], again["results"]) == (alone["digest"], {})
    assert status(cluster)["step"] == max(alone["results"])


def test_one_workers_stop_ends_the_job_for_all_and_for_a_spare(cluster, programs, tmp_path):
    flag = tmp_path / "flag"
    workers = [programs.start(stopping_alone, "job", flag, each) for each in (True, False)]
    wait_until(lambda: status(cluster).get("workers") == 2, 60)
    workers.append(programs.start(stopping_alone, "job", flag, False))
    cluster.await_log("registered", 4)
    flag.touch()
    digests = {worker.result() for worker in workers}
    assert digests == {weights_digest(cluster.state / "jobs/job/final")}
    assert {event["kind"] for event in status(cluster)["events"]} <= {
        "worker_joined",
        "slots_dealt",
    }


def test_a_stop_and_a_break_end_the_job_although_the_iterator_is_kept(cluster, here):
    job, optimizer, _, loss_of = counting("job")
    steps = job.run(loss_of)  # as a progress bar keeps it
    for step in steps:
        optimizer.step()
        if step == 7:
            job.stop()
            break
    assert (status(cluster)["state"], status(cluster)["step"]) == ("succeeded", 7)
    assert job.digest == weights_digest(cluster.state / "jobs/job/final")


def test_an_ordered_dict_in_the_state_is_loaded_in_place(here):
    def train():
        job, optimizer, _, loss_of = counting("job", steps=3)
        job.state["sums"] = sums = OrderedDict(ones=torch.zeros(1), steps=torch.zeros(1))
        for step in job.run(loss_of):
            optimizer.step()
            sums["ones"] += 1
            sums["steps"] += step
        return [(name, total.item()) for name, total in sums.items()]

    assert train() == train() == [("ones", 3), ("steps", 6)]


def test_the_last_worker_saves_a_whole_step_when_it_leaves(cluster, programs):
    whole = programs.start(leaving, "whole").result()
    left = programs.start(leaving, "job", after=17).result()
    assert (left["digest"], left["warnings"], status(cluster)["checkpoint_step"]) == (None, [], 17)
    torn = programs.start(leaving, "job", between=25).result()
    assert "loses the steps since its last checkpoint" in torn["warnings"][0]
    rest = programs.start(leaving, "job").result()
    assert (rest["applied"][0], rest["digest"]) == (18, whole["digest"])


def test_workers_that_all_break_save_their_step_once(cluster, programs, tmp_path):
    gate = tmp_path / "gate"
    gate.touch()
    workers = [programs.start(leaving, "job", after=39, gate=gate) for _ in range(2)]
    assert [worker.result()["applied"][-1] for worker in workers] == [39, 39]
    assert status(cluster)["checkpoint_step"] == 39


def test_a_count_that_decides_the_stop_must_be_in_the_state(here):
    job, optimizer, _, loss_of = counting("job")

    def train():
        bad_steps = 0
        for _ in job.run(loss_of):
            optimizer.step()
            bad_steps += job.loss > 0
            if bad_steps > 5:
                job.stop()

    with pytest.raises(gradwire.Error, match="bad_steps changes from step to step"):
        train()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda job: job.log(step=1), "'step' cannot name a logged value"),
        (lambda job: job.log({'a"b': 1}), "cannot name a logged value"),
        (lambda job: job.log(x="1"), "the logged value 'x' must be one number"),
        (lambda job: job.log(x=torch.ones(2)), "must be one number"),
        (lambda job: job.log({f"v{i}": i for i in range(65)}), "at most 64 values"),
        (lambda job: job.state.update(late=1), r"state\['late'\] was added"),
        (lambda job: job.evaluate(float, iter([1])), "a DataLoader or a list of batches"),
        (lambda job: job.evaluate(float, []), "no batch to evaluate"),
    ],
)
def test_a_body_that_cannot_work_is_refused(here, body, words):
    job, optimizer, _, loss_of = counting("job")

    def train():
        for _ in job.run(loss_of):
            optimizer.step()
            body(job)

    with pytest.raises(gradwire.Error, match=words):
        train()


def test_outside_the_loop_only_evaluate_works():
    job, *_ = counting("job")
    assert job.evaluate(lambda value: (value, value), [1, 2, 5]) == (1 + 4 + 25) / 8
    for call in (job.stop, job.log):
        with pytest.raises(gradwire.Error, match="only in the loop's body"):
            call()


def test_the_classifier_is_close_to_its_plain_form_and_keeps_its_bits(tmp_path):
    plain, elastic = (ROOT / f"examples/classifier/{n}.py" for n in ("plain", "fault_tolerant"))
    changes = difflib.ndiff(plain.read_text().splitlines(), elastic.read_text().splitlines())
    counts = Counter(line[0] for line in changes)
    assert max(counts["+"], counts["-"]) <= 10
    digests = []
    for copies in (1, 3):
        with Cluster("--lease", "2s") as cluster:
            cluster.add("server")
            workers = [python(cluster, elastic, start_new_session=True) for _ in range(copies)]
            while len(workers) > 1:
                wait_until(
                    lambda c=cluster, w=workers: status(c, "shapes").get("workers") == len(w), 90
                )
                workers.pop(0).kill()
            output, errors = workers[0].communicate(timeout=180)
            assert float(output.split()[-1]) < 0.5, errors  # guessing gives 1.39
            assert status(cluster, "shapes")["stopped"]
            digests.append(status(cluster, "shapes")["digest"])
    assert digests[0] == digests[1]
