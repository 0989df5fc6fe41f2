"""What each version has stored of elastic jobs still opens, and the jobs go on from it."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from cluster import ROOT
from jobs import command
from programs import needs_plain_build
from rerun_cases import Training, train
from store_state import SCRIPTS, move_to

import gradwire

pytestmark = [needs_plain_build, pytest.mark.usefixtures("here")]


@pytest.fixture(params=[2, 3], ids="database {}".format)
def version(request, cluster, tmp_path):
    """Database 2 comes with checkpoints and state.json of format 1, and 3 with those of 2."""
    state = shutil.copytree(ROOT / f"tests/fixtures/state-{request.param}", tmp_path / "state")
    with closing(sqlite3.connect(state / "coordinator.db")) as database:
        database.executescript((state / "coordinator.sql").read_text())
    move_to(cluster, state)
    for name, then in json.loads((state / "statuses.json").read_text()).items():
        assert then.items() <= command(cluster, "status", name, "--json").result.items()
        assert "submitted" in command(cluster, "logs", name).stdout
    return request.param


def test_every_job_goes_on_to_the_weights_of_a_plain_loop(version, capfd):
    for name, script in SCRIPTS.items():
        found = train(script, name)
        expected = Training(script).plain_steps(1, script.steps)
        assert found["applied"] == list(range(11, script.steps + 1))
        assert found["weights"] == pytest.approx(expected.weights(), abs=1e-5)
        assert found["smoother"]["value"] == script.steps
    assert ("has no description to compare" in capfd.readouterr().err) == (version == 2)
    assert train(SCRIPTS["finished"].but(steps=12), "finished")["applied"] == [11, 12]


def test_what_the_stored_state_shows_of_an_edit_is_refused(version):
    finished = SCRIPTS["finished"]
    with pytest.raises(gradwire.Error, match=r"exchange\.codec was none, and is int8"):
        train(finished.but(options={"codec": "int8"}), "finished")
    with pytest.raises(gradwire.Error, match=r"initial_lr of the optimizer was 0\.05, and is 0\.1"):
        train(finished.but(lr=0.1), "finished")


def test_continue_applies_an_edited_rate_to_the_stored_state(version):
    edited = SCRIPTS["interrupted"].but(lr=0.1, options={"on_change": "continue"})
    found = train(edited, "interrupted")
    rate = Training(edited).plain_steps(1, 20).optimizer.param_groups[0]["lr"]
    assert (found["applied"][0], found["lr"]) == (11, pytest.approx(rate))
