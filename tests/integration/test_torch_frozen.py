"""Frozen parameters stay with each worker, and are saved only if the loop changes them."""

import shutil
import signal
from contextlib import closing

import pytest
import safetensors.torch
from cluster import ROOT
from frozen_cases import adapted, stopping
from jobs import command
from programs import Programs, needs_plain_build

pytestmark = needs_plain_build

MIB = 2**20


@pytest.fixture
def programs(cluster):
    cluster.add("server")
    with closing(Programs(cluster, "frozen_cases")) as started:
        yield started


def stored(cluster, directory):
    return set(
        safetensors.torch.load_file(cluster.state / "jobs" / directory / "model.safetensors")
    )


def test_a_large_base_is_neither_stored_nor_copied(cluster, programs):
    result = programs.start(adapted, "job", layers=50).result()
    assert stored(cluster, "job/step-8") == stored(cluster, "job/final") == {"adapter.weight"}
    files = (cluster.state / "jobs/job/step-8").iterdir()
    assert sum(file.stat().st_size for file in files) < 0.15 * MIB
    assert result["memory"] < 100 * MIB  # one copy of the base would be 200


@pytest.mark.parametrize("decay", [None, 0.9])
def test_a_restart_has_the_same_frozen_values_even_if_the_loop_changes_them(
    cluster, programs, decay
):
    whole = programs.start(adapted, "whole", decay=decay).result()
    assert programs.start(adapted, "job", decay=decay, dies_at=10).exit_code() == -signal.SIGKILL
    resumed = programs.start(adapted, "job", decay=decay).result()
    assert (resumed["digest"], resumed["sums"]) == (whole["digest"], whole["sums"])
    assert ("base.0.weight" in stored(cluster, "job/step-8")) == bool(decay)


def test_changes_to_a_large_base_are_refused(programs):
    error = programs.start(adapted, "decayed", layers=5, decay=0.9).result()
    assert "changed the frozen parameter base.0.weight, whose first values were too" in str(error)
    error = programs.start(adapted, "written", layers=5, max_norm=1.0).result()
    assert "wrote to the parameter table.weight" in str(error)


def test_a_stored_state_that_is_stopped_and_lacks_frozen_parameters_opens(here, cluster):
    shutil.copytree(ROOT / "tests/fixtures/stopped-3", cluster.state / "jobs/stopped")
    assert stored(cluster, "stopped/step-3") == {"weight"}
    assert stopping(10) == (-42, [1, 2, 3])
    assert command(cluster, "status", "stopped", "--json").result["resumed_step"] == 3
    assert stopping(11) == (-14 * 11, list(range(1, 12)))
