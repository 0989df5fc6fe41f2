"""The DDP hook, beside plain DDP on Gloo."""

import json
import signal
from contextlib import closing
from pathlib import Path

import ddp_cases
import pytest
from cluster import ROOT, Cluster
from jobs import wait_until
from programs import Programs, needs_plain_build, python

import gradwire

pytestmark = needs_plain_build


def torchrun(cluster, *arguments):
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    process = python(
        cluster, "-m", "torch.distributed.run", *meeting, "--nproc-per-node=2", *arguments
    )
    output, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    return output


@pytest.fixture(scope="module")
def comparisons(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ddp")
    with Cluster() as cluster:
        cluster.add("server")
        cluster.add("server")
        torchrun(cluster, ddp_cases.__file__, directory)
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in (0, 1)]


def assert_alike(results, tolerance=1e-6):
    for found in results:
        assert found["steps"] == ddp_cases.STEPS
        assert found["moved"] > 0.005
        assert found["error"] <= tolerance
        assert found["scales"][0] == found["scales"][1]
    assert results[0]["sum"] == results[1]["sum"]


@pytest.mark.parametrize("feature", ddp_cases.FEATURES)
@pytest.mark.parametrize("model", ddp_cases.MODELS)
def test_twenty_steps_match_plain_ddp(comparisons, model, feature):
    """Gloo halves fp16 values before it adds them, which rounds those that are tiny."""
    results = [each[f"{model}, {feature}"] for each in comparisons]
    assert_alike(results, 5e-4 if feature == "float16" else 1e-6)


def test_the_scaler_met_its_overflows(comparisons):
    """Steps 7 and 14 halve it, and 4, 11 and 18 double it."""
    assert comparisons[0]["transformer, GradScaler"]["scales"] == [2.0**17] * 2


@pytest.fixture
def pair(cluster, tmp_path):
    with closing(Programs(cluster, "ddp_cases")) as programs:
        yield lambda function: [programs.start(function, tmp_path, rank) for rank in (0, 1)]


def is_stopped(program):
    return Path(f"/proc/{program.process.pid}/stat").read_text().rsplit(") ")[-1][0] == "T"


def test_a_lost_server_and_a_restarted_coordinator_change_nothing(cluster, pair):
    servers = [cluster.add("server") for _ in range(2)]
    ranks = pair(ddp_cases.compare_with_pauses)
    for victim in (servers[0], cluster.coordinator):
        wait_until(lambda: is_stopped(ranks[0]), 60)
        victim.kill()
        victim.wait()
        ranks[0].send_signal(signal.SIGCONT)
    cluster.start_coordinator()
    assert_alike([rank.result() for rank in ranks])


def test_a_lost_rank_is_an_exception_from_backward_that_names_it(cluster, pair):
    cluster.add("server")
    error = pair(ddp_cases.die_at_step_5)[0].result()
    assert isinstance(error, gradwire.Error)
    assert "lost rank 1 (127.0.0.1) after step 4" in str(error)
    assert error.status == "failed"


def test_ctrl_c_interrupts_backward(cluster, pair):
    cluster.add("server")
    waiting, _ = pair(ddp_cases.wait_for_a_rank_that_sleeps)
    cluster.await_log("waiting for slot 1")
    waiting.send_signal(signal.SIGINT)
    assert waiting.result() == "interrupted"


def test_what_cannot_work_is_refused_in_clear_words(cluster, pair):
    cluster.add("server")
    for rank in pair(ddp_cases.refusals):
        bare, sparse, wide, differ, closed, thawed = rank.result()
        assert "not a Linear" in bare
        assert "table.weight is sparse" in sparse
        assert "weight is of torch.float64" in wide
        assert "layer0.weight on rank 0" in differ
        assert "layer1.weight on rank 1" in differ
        assert "has been closed" in closed
        assert "frozen between" in thawed


def test_the_example_learns(cluster):
    cluster.add("server")
    output = torchrun(cluster, ROOT / "examples/ddp.py")
    assert float(output.split()[-1]) < 0.1  # guessing the mean gives 0.48
