"""The DDP hook, beside plain DDP on Gloo."""

import json
import signal
import textwrap
from contextlib import closing
from pathlib import Path

import ddp_cases
import numpy as np
import pytest
from cluster import ROOT, Cluster
from jobs import command, wait_until
from programs import Programs, needs_plain_build, python, torchrun

import gradwire

pytestmark = needs_plain_build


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


def test_torchruns_ranks_send_one_sum_for_their_host(comparisons):
    """One rank sends its bf16 values to the other, which sends their sum as fp32."""
    averages, sent = zip(*(each["host sums"] for each in comparisons), strict=True)
    assert averages == ([2 * (index % 64) for index in range(4096)],) * 2
    assert sorted(sent) == [2 * 4096, 4 * 4096]


@pytest.fixture
def pair(cluster, tmp_path):
    with closing(Programs(cluster, "ddp_cases")) as programs:
        yield lambda function: [programs.start(function, tmp_path, rank) for rank in (0, 1)]


def test_sixteen_bit_gradients_get_the_fp32_average_as_pytorch_rounds_it(cluster, pair):
    cluster.add("server")
    for rank in pair(ddp_cases.average_in_sixteen_bits_and_in_fp32):
        for codec, (found, expected) in rank.result().items():
            assert expected.any()
            np.testing.assert_array_equal(found, expected, codec)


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


def verdict(cluster):
    def status():
        return command(cluster, "status", "job", "--json").result

    wait_until(lambda: status()["state"] != "running")
    return status()


def test_a_copy_averages_as_plain_ddp_does_and_leaves_the_job_alone(cluster, pair):
    cluster.add("server")
    for rank in pair(ddp_cases.copy_in_every_way):
        found = rank.result()
        assert found["gradients"] == [3] * 12
        assert found["steps"] == 8
        assert not found["needs gradwire"]
        assert "a copy of a hook" in found["copied hook"]
    assert verdict(cluster)["state"] == "succeeded"


def test_one_process_trains_under_one_name_again_and_again(cluster, pair):
    cluster.add("server")
    for rank in pair(ddp_cases.train_again_under_one_name):
        runs, old, new = rank.result()
        assert runs == [(3, 1)] * 7
        assert "job job has been opened again in this process" in old
        assert new == 3
    cluster.await_log(" succeeded: ", 7)


def test_a_step_that_is_not_finite_names_its_rank_and_parameter(cluster, pair):
    cluster.add("server")
    for rank in pair(ddp_cases.overflow_on_rank_1):
        outcome = rank.result()
        assert (outcome.non_finite_rank, outcome.non_finite_tensor) == (1, "weight")
    assert "weight from rank 1" in verdict(cluster)["notices"][0]


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "lost rank 1 (127.0.0.1) after step 1"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "lost rank 1 (127.0.0.1) after step 1"),
        ("raise ValueError('bad batch')", "rank 1 (127.0.0.1): it left after step 1: ValueError"),
    ],
    ids=["killed", "frozen", "raises"],
)
def test_a_job_fails_although_its_other_rank_dies_in_gloo(cluster, tmp_path, ending, words):
    cluster.add("server")
    program = f"""
        import datetime, os, signal, sys, torch, gradwire.torch
        import torch.distributed as dist

        rank = int(sys.argv[1])
        dist.init_process_group("gloo", "file://{tmp_path}/meeting", rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        gradwire.torch.register(model, "job")
        model(torch.ones(1)).backward()
        if rank == 1:
            {ending}
        dist.monitored_barrier(timeout=datetime.timedelta(seconds=2))
    """
    first, second = (python(cluster, "-c", textwrap.dedent(program), rank) for rank in (0, 1))
    assert "RuntimeError" in first.communicate(timeout=120)[1]
    found = verdict(cluster)
    second.kill()
    assert found["state"] == "failed"
    assert words in found["error"]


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


def test_the_python_reducer_is_refused_or_not_in_use(cluster, pair):
    cluster.add("server")
    for rank in pair(ddp_cases.set_the_python_reducer_at_each_moment):
        unset_again, set_first, *others = rank.result()
        assert 'optimize_ddp="python_reducer"' in unset_again
        assert 'optimize_ddp="python_reducer"' in set_first
        assert [(gradients, steps) for gradients, steps, _ in others] == [([3, 3], 2)] * 3
        for _, _, under_compiled_autograd in others:
            assert "not compatible with C++ DDP Reducer" in under_compiled_autograd


def test_the_example_learns(cluster):
    cluster.add("server")
    output = torchrun(cluster, ROOT / "examples/ddp.py")
    assert float(output.split()[-1]) < 0.1  # guessing the mean gives 0.48
