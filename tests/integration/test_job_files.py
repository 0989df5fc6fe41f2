"""How a job's model, data and output travel between machines that share no file system."""

import json
import re

import pytest
from jobs import add_worker, history, in_mount_namespace, result_of, tree


@pytest.fixture
def tuning(job):
    """A job that starts from a model, and has validation data of its own."""
    job.train()
    (job.directory / "held out.txt").write_text("the sums of the slot " * 50)
    lines = job.file.read_text().splitlines()
    lines[1] = f"model: {{from: {job.output.name}/final}}"
    lines[2] = "data: {path: text.txt, validation: held out.txt}"
    job.file.write_text("\n".join(lines))
    return job


def run(job, cluster, **settings):
    code, result = result_of(job.submit(cluster, "--wait", settings=settings))
    assert code == 0, result
    return result


def fetched(cluster, key):
    return re.findall(f"{key} is in the cache: .*, of which (.*) had", cluster.log.read_text())


def test_workers_that_see_neither_the_job_nor_the_state_train_it(tuning, cluster, tmp_path_factory):
    blind = f"mount -t tmpfs none {tuning.directory} && mount -t tmpfs none {cluster.state}"
    cluster.add("server")
    for _ in range(3):
        cache = tmp_path_factory.mktemp("cache")
        add_worker(cluster, "--cache", cache, host=in_mount_namespace(blind))
    result, local = run(tuning, cluster), tuning.train().result
    assert (result["digest"], result["val_loss"]) == (local["digest"], local["val_loss"])

    assert result_of(cluster.spawn("fetch", "tiny", tuning.directory / "back"))[0] == 0
    assert tree(tuning.directory / "back") == tree(cluster.state / "jobs/tiny")
    weights = "final/model.safetensors"
    assert (tuning.directory / "back" / weights).read_bytes() == (
        tuning.output / weights
    ).read_bytes()

    code, result = result_of(
        tuning.submit(cluster, "--wait", settings={"name": "m", "data.mounted": "Yes"})
    )
    assert code == 2
    assert "data.path: could not open" in result["error"]


def test_a_job_from_a_model_records_and_uses_the_fine_tuning_rate(tuning):
    tuning.file.write_text(tuning.file.read_text().replace("lr: 3e-3, ", ""))
    tuning.train()
    assert max(line["learning_rate"] for line in history(tuning.output)) == pytest.approx(2e-5)
    checkpoint = json.loads((tuning.output / "final/checkpoint.json").read_text())
    assert float(checkpoint["settings"]["optimizer.lr"]) == 2e-5


def test_a_second_job_is_spared_the_transfers_and_a_damaged_cache_is_mended(tuning, cluster):
    cluster.add("server")
    add_worker(cluster)
    first = run(tuning, cluster)
    run(tuning, cluster, name="second")
    assert fetched(cluster, "model.from")[0] != "0 B" == fetched(cluster, "model.from")[1]
    assert re.search("second model.from .* of which 0 B had to be sent", cluster.log.read_text())

    with next(cluster.caches.rglob("model.safetensors")).open("r+b") as weights:
        weights.write(b"rot")
    next(cluster.caches.rglob("text.txt")).unlink()
    assert run(tuning, cluster, name="third")["digest"] == first["digest"]
    assert fetched(cluster, "model.from")[2] == "128 KiB"


def test_workers_of_one_machine_share_one_copy(job, cluster):
    cluster.add("server")
    for _ in range(3):
        add_worker(cluster)
    run(job, cluster)
    assert fetched(cluster, "data.path").count("0 B") == 2


def test_a_cache_keeps_within_its_size(job, cluster):
    size = job.data.stat().st_size
    cluster.add("server")
    add_worker(cluster, "--cache-size", int(2.5 * size))
    for name in "abc":
        job.data.write_text(name + job.data.read_text()[1:])
        run(job, cluster, name=name)
    assert sorted(path.read_text()[0] for path in cluster.caches.rglob("text.txt")) == ["b", "c"]

    job.data.write_text(job.data.read_text() * 3)
    code, result = result_of(job.submit(cluster, "--wait"))
    assert code == 1
    assert "does not fit in the cache" in result["error"]


def test_mounted_data_need_not_be_where_submit_runs(job, cluster, tmp_path_factory):
    volume = tmp_path_factory.mktemp("volume")
    cluster.add("server")
    add_worker(cluster, host=in_mount_namespace(f"mount --bind {job.directory} {volume}"))
    result = run(job, cluster, **{"data.mounted": "true", "data.path": volume / "text.txt"})
    assert result["digest"] == job.train().result["digest"]
    assert not list(cluster.state.rglob("text.txt"))


def test_fetch_names_what_is_wrong(job, cluster):
    result_of(job.submit(cluster))
    for name, words in [("tiyn", "did you mean 'tiny'?"), ("tiny", "the job has no output yet")]:
        code, result = result_of(cluster.spawn("fetch", name, job.directory / "back"))
        assert code == 2
        assert words in result["error"]
