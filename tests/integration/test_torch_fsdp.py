"""The hook on an FSDP2 model, on two machines of two ranks, beside one process."""

from contextlib import closing

import fsdp_cases
import numpy as np
import pytest
from cluster import Cluster
from programs import Programs, needs_plain_build

import gradwire

pytestmark = needs_plain_build


def on_every_rank(function, directory):
    with Cluster() as cluster, closing(Programs(cluster, "fsdp_cases")) as programs:
        cluster.add("server")
        cluster.add("server")
        ranks = [programs.start(function, directory, rank) for rank in range(fsdp_cases.WORLD)]
        results = [rank.result() for rank in ranks]
    assert not any(isinstance(each, Exception) for each in results), results
    return results


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return on_every_rank(fsdp_cases.train_every_case, tmp_path_factory.mktemp("fsdp"))


@pytest.fixture(scope="module")
def misused(tmp_path_factory):
    return on_every_rank(fsdp_cases.misuse, tmp_path_factory.mktemp("fsdp"))


@pytest.mark.parametrize("feature", fsdp_cases.FEATURES)
@pytest.mark.parametrize("mesh", fsdp_cases.MESHES)
def test_two_machines_of_two_ranks_match_one_process(trained, mesh, feature):
    start, expected = fsdp_cases.in_one_process(feature)
    assert np.abs(expected - start).max() > 0.02
    exchanges = {
        "accumulation": 3 * fsdp_cases.STEPS,
        "recomputed block run twice": fsdp_cases.STEPS + 1,
    }
    for results in trained:
        found, steps = results[mesh, feature]
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6)
        np.testing.assert_array_equal(found, trained[0][mesh, feature][0])
        assert steps == exchanges.get(feature, fsdp_cases.STEPS)


def test_hsdp_no_longer_all_reduces_between_machines(trained):
    for results in trained:
        assert results["all-reduces of plain HSDP"] == 3
        assert results["all-reduces"] == 0


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        ("all_ranks", "sharded over all 4 ranks"),
        ("unequal_machines", "over 1 ranks on one machine and over 3 on another"),
        ("not_sharded", "table.weight is trained but not sharded"),
        ("two_meshes", "table.weight and head.weight are sharded over different meshes"),
        ("tensor_parallel", "not tensor parallelism"),
        ("other_model", "different models: they differ in never.bias"),
        ("on_meta", "lies on meta"),
        ("unfrozen", "table.weight was unfrozen or replaced after register"),
        ("optimizer_in_backward", "head.bias has a post-accumulate-grad hook"),
        ("manual_finalization", "set_manual_backward_finalization is not supported"),
        ("failed_backward", "a backward pass failed after part of its gradients had been sent"),
        ("closed", "has been closed"),
    ],
)
def test_what_cannot_work_is_refused_by_name(misused, attempt, words):
    for results in misused:
        assert words in results[attempt]


def test_a_second_register_takes_in_what_was_unfrozen(misused):
    steps, gradient = misused[0]["registered_again"]
    assert steps == 1
    assert np.any(gradient)
    assert all(results["registered_again"] == (1, gradient) for results in misused)


def test_a_model_that_is_dropped_is_freed(misused):
    assert [results["dropped"] for results in misused] == [True] * 4


def test_a_step_that_is_not_finite_names_the_global_rank(misused):
    assert [results["overflow"].non_finite_rank for results in misused] == [2, 3, 2, 3]


def test_a_rank_sends_only_its_shard_and_compresses_it(misused):
    for results in misused:
        error, bytes_sent = results["compressed"]
        assert 0 < error < 0.03
        assert 1 <= bytes_sent / (257 * 256 / 2) < 1.1


def test_a_lost_rank_is_named_by_its_global_rank(cluster, tmp_path):
    cluster.add("server")
    with closing(Programs(cluster, "fsdp_cases")) as programs:
        ranks = [programs.start(fsdp_cases.die_at_step_3, tmp_path, rank) for rank in range(4)]
        error = ranks[1].result()
    assert isinstance(error, gradwire.Error)
    assert "job.shard1" in str(error)
    assert "lost rank 3 (127.0.0.1) after step 2" in str(error)
    assert error.status == "failed"
