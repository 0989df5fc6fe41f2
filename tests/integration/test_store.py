"""What a coordinator keeps in a store, and what it leaves alone. boto3 is the other S3 tool."""

import json
import random
import shutil
import sqlite3
from contextlib import closing

import pytest
from cluster import ROOT, Cluster, last_json
from jobs import (
    command,
    gradwire,
    history,
    result_of,
    tree,
    wait_until,
    weights_digest,
)
from runs import ENDLESS, Run
from s3_server import WRITER
from stores import StoreCluster, StoredRun

# Its weights have two parts, and its optimizer's state has four.
LARGE = {"model.layers": 4, "model.heads": 4, "model.width": 256, "train.batch": 4}
MODEL_FILES = ["checkpoint.json", "config.json", "model.safetensors"]


@pytest.fixture
def run(job, s3, route):
    with StoreCluster(s3, "--lease", "2s", route=route) as cluster:
        yield StoredRun(job, cluster)


def add_nodes(run, workers=2):
    run.add_server()
    for _ in range(workers):
        run.add_worker()


def train(run, settings=None, *flags):
    code, result = result_of(run.job.submit(run.cluster, "--wait", *flags, settings=settings))
    assert code == 0, result
    return result


def test_a_job_leaves_in_the_store_what_it_would_leave_on_a_disk(run, tmp_path):
    add_nodes(run, workers=3)
    settings = LARGE | {"train.steps": 4, "checkpoint.every": 2, "workers.min": 3}
    result, cluster = train(run, settings), run.cluster
    assert result["output"] == f"{cluster.url}/jobs/tiny"
    assert result["digest"] == run.job.train(settings).result["digest"]
    assert cluster.keys("jobs/tiny/final/") == MODEL_FILES

    copy = cluster.download("jobs/tiny", tmp_path / "copy")
    assert history(copy) == history(run.job.output)
    for name in ("final", "step-2", "step-4"):
        ours, theirs = tree(copy / name), tree(run.job.output / name)
        assert ours.keys() == theirs.keys()
        assert [ours[each] for each in ours if each.name != "checkpoint.json"] == [
            theirs[each] for each in ours if each.name != "checkpoint.json"
        ]
    assert command(cluster, "fetch", "tiny", tmp_path / "fetched").code == 0
    assert tree(tmp_path / "fetched") == tree(copy)
    assert b"succeeded" in cluster.read("logs/tiny.jsonl")
    wait_until(lambda: not cluster.keys("inputs/"))
    assert not cluster.uploads()
    assert not list(cluster.states[0].rglob("*.safetensors"))


def test_the_metadata_is_the_last_thing_written_of_a_checkpoint(run, route):
    add_nodes(run)
    train(run, LARGE | {"train.steps": 2})
    for name in ("step-2", "final"):
        writes = [
            each.path.rpartition("/")[2]
            for each in route.requests
            if each.method in ("PUT", "POST") and f"/{name}/" in each.path
        ]
        assert writes.index("checkpoint.json") == len(writes) - 1 > 2


def test_other_workers_write_the_parts_of_one_that_freezes(run, route):
    run.start(workers=3, settings=LARGE | {"workers.min": 1})
    run.await_nodes(workers=3)

    def is_a_part(request):
        return request.query.get("partNumber") == "2"

    route.fail("hang", when=is_a_part, times=1)
    step = run.save()
    paths = [each.path for each in route.requests if is_a_part(each)]
    assert len(paths) > len(set(paths))
    run.cluster.stop()
    expected = run.job.train(run.settings | {"train.steps": step}).result["digest"]
    assert weights_digest(run.output / f"step-{step}") == expected


def test_a_longer_run_resumes_from_the_store_and_keeps_an_edited_file(run):
    add_nodes(run)
    settings = {"optimizer.schedule": "constant", "train.steps": 6}
    train(run, settings)
    run.cluster.put("jobs/tiny/final/config.json", b"edited")
    run.cluster.put("jobs/tiny/final/README.md", b"mine")
    result = train(run, settings | {"train.steps": 12})
    assert result["resumed_step"] == 6
    assert result["digest"] == run.job.train(settings | {"train.steps": 12}).result["digest"]
    assert run.cluster.keys("jobs/tiny/final/") == ["README.md", *MODEL_FILES]
    assert run.cluster.read("jobs/tiny/final.kept/config.json") == b"edited"
    copy = run.cluster.download("jobs/tiny", run.job.directory / "copy")
    assert weights_digest(copy / "final") == result["digest"]
    assert [line["step"] for line in history(copy)] == list(range(1, 13))


def test_a_damaged_checkpoint_is_passed_over_and_set_aside(run):
    run.start(workers=1)
    earlier, later = run.save(), run.save()
    run.command("cancel", "tiny")
    path = f"jobs/tiny/step-{later}/optimizer.safetensors"
    content = bytearray(run.cluster.read(path))
    content[-1] ^= 1
    run.cluster.put(path, bytes(content))
    settings = run.settings | {"train.steps": later}
    result = train(run, settings)
    assert result["resumed_step"] == earlier
    assert result["digest"] == run.job.train(settings).result["digest"]
    assert run.cluster.read(path.replace("/optimizer", ".damaged/optimizer")) == content


def test_a_restart_moves_the_earlier_run_aside(run, tmp_path):
    add_nodes(run)
    first = train(run)
    code, refusal = result_of(run.job.submit(run.cluster, settings={"train.seed": 8}))
    assert code == 2
    assert "train.seed" in refusal["error"]
    second = train(run, {"train.seed": 8}, "--on-change", "restart")
    copy = run.cluster.download("jobs/tiny", tmp_path / "copy")
    assert weights_digest(copy / "old-1/final") == first["digest"]
    assert weights_digest(copy / "final") == second["digest"] != first["digest"]
    assert len(history(copy)) == len(history(copy / "old-1")) == 12
    assert history(copy) != history(copy / "old-1")


def lose_the_coordinator_within_a_checkpoint(run, route, with_workers=False):
    """It leaves an upload for each of the checkpoint's three files."""
    cluster, others = run.cluster, len(run.cluster.uploads())
    route.fail(
        "hang", when=lambda request: request.method == "POST" and "uploadId" in request.query
    )
    waiting = cluster.spawn("checkpoint", "tiny")
    wait_until(lambda: len(cluster.uploads()) == others + 3)
    for process in (cluster.coordinator, waiting, *(run.workers if with_workers else [])):
        process.kill()
    route.heal()
    cluster.activate(cluster.spawn_coordinator(1))


def test_deleting_a_job_removes_its_abandoned_uploads(run, route):
    run.start(workers=1)
    lose_the_coordinator_within_a_checkpoint(run, route, with_workers=True)
    run.command("cancel", "tiny")
    assert len(run.cluster.uploads()) == 3
    run.command("delete", "tiny")
    assert run.cluster.uploads() == run.cluster.keys("jobs/") == []


def test_pruning_removes_abandoned_uploads_and_touches_nothing_else(run, route, s3):
    run.start(workers=1, settings={"checkpoint.keep": 1})
    cluster, first = run.cluster, run.save()
    foreign = {
        f"jobs/tiny/step-{first}/notes.txt": b"notes",
        f"jobs/tiny/step-{first}/config.json": b"edited",
        "jobs/tiny/step-1/model.safetensors": b"not a checkpoint",
    }
    for path, content in foreign.items():
        cluster.put(path, content)
    theirs = "jobs/tiny/step-2/upload.bin"
    s3.client.create_multipart_upload(Bucket=s3.bucket, Key=cluster.key(theirs))

    lose_the_coordinator_within_a_checkpoint(run, route)
    run.advance()
    last = run.save()

    def leftovers():
        steps = [key for key in cluster.keys("jobs/tiny/") if key.startswith("step-")]
        return {f"jobs/tiny/{key}" for key in steps if not key.startswith(f"step-{last}/")}

    wait_until(lambda: leftovers() == foreign.keys() and cluster.uploads() == [theirs])
    assert {path: cluster.read(path) for path in foreign} == foreign
    run.command("cancel", "tiny")
    run.command("delete", "tiny")
    assert sorted(cluster.keys("jobs/")) == sorted(path.removeprefix("jobs/") for path in foreign)
    assert not cluster.keys("logs/")


def test_a_finished_model_of_someone_else_is_not_replaced(run):
    run.cluster.put("jobs/tiny/final/model.safetensors", b"theirs")
    code, refusal = result_of(run.job.submit(run.cluster))
    assert code == 2
    assert f"{run.cluster.url}/jobs/tiny/final already holds a finished model" in refusal["error"]


def test_throttling_and_lost_answers_cost_no_checkpoint(run, route):
    add_nodes(run)

    def is_for_a_job(request):
        return "lease" not in request.path

    route.fail("slow_down", when=is_for_a_job, share=0.15)
    route.fail("lose_answer", when=is_for_a_job, share=0.1)
    result = train(run, {"checkpoint.every": 4})
    assert result["digest"] == run.job.train().result["digest"]
    assert not [notice for notice in result["notices"] if "not saved" in notice]


def test_a_large_input_reaches_a_worker_through_another_coordinator(run, job):
    job.data.write_bytes(random.Random(2).randbytes(20_000_000))
    settings = {"data.format": "text", "data.validation": 0.0001}
    assert result_of(job.submit(run.cluster, settings=settings))[0] == 0
    run.cluster.coordinator.terminate()
    run.cluster.activate(run.cluster.spawn_coordinator(1))
    add_nodes(run)
    assert run.command("wait", "tiny")["digest"] == job.train(settings).result["digest"]
    assert "submitted" in command(run.cluster, "logs", "tiny").stdout


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"bucket": "absent"}, "bucket"),
        ({"AWS_ACCESS_KEY_ID": "UNKNOWNKEY"}, "access key"),
        ({"AWS_SECRET_ACCESS_KEY": "not-the-secret-0123"}, "secret"),
        ({"reads": True}, "s3:PutObject"),
        ({"strips": True}, "If-None-Match"),
    ],
)
def test_a_store_that_will_not_do_is_named_at_the_start(s3, route, tmp_path, fault, words):
    variables = s3.reader_environment if "reads" in fault else route.environment
    variables = variables | {name: value for name, value in fault.items() if name.isupper()}
    if "strips" in fault:
        route.fail("strip")
    url = f"s3://{fault.get('bucket', s3.bucket)}/refused"
    where = "--listen", "127.0.0.1:0", "--state", tmp_path / "state", "--store", url
    outcome = gradwire("coordinator", *where, env=variables)
    assert outcome.code == 2
    assert words in outcome.stderr
    assert variables["AWS_SECRET_ACCESS_KEY"] not in outcome.stderr + outcome.stdout


def test_no_secret_reaches_a_log_a_status_or_the_store(run, route, tmp_path):
    run.start(workers=2)
    route.fail("error", when=lambda request: "partNumber" in request.query, status=403, code="No")
    assert result_of(run.cluster.spawn("checkpoint", "tiny"))[0] == 1
    route.heal()
    run.save()
    status = json.dumps(run.status())
    assert "was not saved" in status
    run.command("cancel", "tiny")
    stored = [
        run.cluster.read(key) for key in run.cluster.keys("") if not key.startswith("inputs/")
    ]
    for content in (status.encode(), run.cluster.log.read_bytes(), *stored):
        for secret in (*WRITER, "X-Amz-Signature"):
            assert secret.encode() not in content


def test_a_private_cluster_ignores_the_variable_that_names_a_store(job, route):
    job.train(env=route.environment | {"GRADWIRE_STORE": "s3://gradwire/shared"})
    assert not route.requests
    assert (job.output / "final/model.safetensors").exists()


def test_a_state_directory_moves_into_a_store_whole(job, s3, tmp_path):
    with Cluster() as local:
        run = Run(job, local)
        run.start(workers=1, settings={"name": "tiny"})
        step = run.command("pause", "tiny")["checkpoint_step"]
        ended = result_of(job.submit(local, "--wait", settings={"name": "ended"}))[1]
        (local.state / "jobs/ended/notes.txt").write_text("mine")
        local.stop()
        state = shutil.copytree(local.state, tmp_path / "state")
    with StoreCluster(s3, starts=False) as cluster:
        cluster.activate(cluster.spawn_coordinator(0, state=state)).terminate()
        assert tree(cluster.download("jobs", tmp_path / "copy")) == tree(state / "jobs")
        cluster.activate(cluster.spawn_coordinator(1))
        moved = StoredRun(job, cluster)
        moved.settings = run.settings
        assert moved.command("status", "ended")["digest"] == ended["digest"]
        assert "succeeded" in command(cluster, "logs", "ended").stdout
        add_nodes(moved)
        assert moved.command("resume", "tiny")["checkpoint_step"] == step
        moved.end_with_the_undisturbed_bits()

        refusal = gradwire("coordinator", "--listen", "127.0.0.1:0", "--state", state)
        assert refusal.code == 2
        assert f"pass --store {cluster.url}" in refusal.stderr
        mistyped = "--state", state, "--store", f"{cluster.url}x"
        refusal = gradwire("coordinator", "--listen", "127.0.0.1:0", *mistyped, env=s3.environment)
        assert refusal.code == 2
        assert f"pass --store {cluster.url}," in refusal.stderr
        cluster.activate(cluster.spawn_coordinator(0, state=state)).terminate()
        (state / "moved-to-store.json").unlink()
        cluster.coordinator.wait()
        second = cluster.spawn_coordinator(0, state=state)
        assert "has jobs of its own" in last_json(second.communicate(timeout=60)[0])["error"]


def test_a_running_job_goes_on_through_the_move(job, s3):
    with StoreCluster(s3, starts=False) as cluster:
        local = cluster.spawn(
            "coordinator", "--listen", cluster.places[0], "--state", cluster.state
        )
        cluster.activate(local)
        run = StoredRun(job, cluster)
        add_nodes(run)
        run.settings = ENDLESS
        assert result_of(job.submit(cluster, settings=ENDLESS))[0] == 0
        wait_until(lambda: run.status()["step"] > 10)
        local.terminate()
        local.wait()
        cluster.activate(cluster.spawn_coordinator(0, state=cluster.state))
        assert run.await_event("coordinator_restarted")["steps_lost"] == 0
        run.end_with_the_undisturbed_bits()


def test_a_released_state_directory_moves_too_even_if_that_is_interrupted(s3, route, tmp_path):
    state = shutil.copytree(ROOT / "tests/fixtures/state-2", tmp_path / "state")
    with closing(sqlite3.connect(state / "coordinator.db")) as database:
        database.executescript((state / "coordinator.sql").read_text())
    with StoreCluster(s3, starts=False) as cluster:
        route.fail("hang", when=lambda request: "/logs/" in request.path)
        moving = cluster.spawn_coordinator(0, state=state, route=route)
        wait_until(lambda: any("/logs/" in each.path for each in route.requests))
        moving.terminate()
        assert result_of(moving) == (0, {"event": "stopped"})
        assert cluster.keys("coordinator/") == ["lease.json"]
        cluster.activate(cluster.spawn_coordinator(0, state=state))
        check_stored_jobs(cluster)


def test_a_store_of_format_1_opens(s3):
    fixture = ROOT / "tests/fixtures"
    with StoreCluster(s3, starts=False) as cluster:
        for top, prefix in (fixture / "store-1", ""), (fixture / "state-2/jobs", "jobs/"):
            for path in filter(lambda each: each.is_file(), top.rglob("*")):
                cluster.put(f"{prefix}{path.relative_to(top)}", path.read_bytes())
        cluster.activate(cluster.spawn_coordinator(0))
        check_stored_jobs(cluster)


def check_stored_jobs(cluster):
    statuses = json.loads((ROOT / "tests/fixtures/state-2/statuses.json").read_text())
    for name, then in statuses.items():
        now = command(cluster, "status", name, "--json").result
        assert (then | {"output": f"{cluster.url}/jobs/{name}"}).items() <= now.items()
        assert "submitted" in command(cluster, "logs", name).stdout


@pytest.mark.parametrize(
    ("path", "content"),
    [("coordinator/jobs", b"\x08\x02"), ("coordinator/lease.json", b'{"format": 2}')],
)
def test_a_later_format_is_refused_and_left_as_it_is(s3, path, content):
    with StoreCluster(s3, starts=False) as cluster:
        cluster.put(path, content)
        code, refusal = result_of(cluster.spawn_coordinator(0))
        assert code == 2
        assert "a later Gradwire" in refusal["error"]
        assert cluster.read(path) == content
