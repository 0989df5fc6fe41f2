"""The hook in Lightning, accelerate and a stock Trainer, beside the same scripts without it."""

import json
import re

import numpy as np
import pytest
from cluster import ROOT, Cluster
from programs import needs_plain_build, torchrun

pytestmark = needs_plain_build

# The updates of each run of a job. An epoch has 4, since 10 batches are accumulated in threes.
RUNS = {
    "lightning": [8, 4],
    "pytorch_lightning": [8, 4],
    "lightning-fsdp": [20, 10],  # ModelParallelStrategy averages every batch
    "accelerate": [8],
    "trainer": [8, 8],
}


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """Each rank's results, and the cluster's log. The frameworks are slow to import."""
    directory = tmp_path_factory.mktemp("frameworks")
    with Cluster() as cluster:
        cluster.add("server")
        torchrun(cluster, ROOT / "tests/support/framework_cases.py", directory)
        log = cluster.log.read_text()
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in (0, 1)], log


def assert_alike(expected, found):
    assert np.abs(np.subtract(expected["weights"], expected["start"])).max() > 0.02
    np.testing.assert_allclose(found["weights"], expected["weights"], rtol=0, atol=1e-6)
    np.testing.assert_allclose(found["losses"], expected["losses"], rtol=1e-6)


@pytest.mark.parametrize("name", RUNS)
def test_the_script_ends_as_it_does_without_gradwire(launch, name):
    for results in launch[0]:
        assert_alike(*results[name])


@pytest.mark.parametrize("name", RUNS)
def test_each_update_is_one_step_of_a_job_that_succeeds(launch, name):
    steps = re.findall(rf"job={name}(?:\.shard0)? step=(\d+) succeeded", launch[1])
    assert list(map(int, steps)) == RUNS[name]


def test_an_exception_in_lightning_fails_the_job(launch):
    assert [results["failure"] for results in launch[0]] == ["bad batch"] * 2
    assert re.search(r"job=failing .*failed.*ValueError: bad batch", launch[1])


def test_several_processes_without_ddp_are_refused(launch):
    for results in launch[0]:
        assert "a model after fully_shard, not a Module" in results["without DDP"]
        assert "use eval_on_start=True" in results["unwrapped"]


@pytest.mark.parametrize("name", ["lightning", "accelerate", "trainer"])
def test_a_single_process_trains_without_gradwire_and_says_so(launch, name):
    expected, found, warnings = launch[0][0]["alone"][name]
    assert_alike(expected, found)
    assert f"job {name} is a single process, so Gradwire is not used" in warnings


def test_a_misspelt_keyword_fails_at_once(launch):
    lightning, trainer = launch[0][0]["misspelt"]
    assert "'codex'" in lightning
    assert "'codex'" in trainer


def test_ranks_that_made_no_process_group_are_refused(launch):
    assert "WORLD_SIZE is 2, but there is no process group" in launch[0][0]["no group"]
