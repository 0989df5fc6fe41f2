"""`gradwire.Exchange`, and how the package behaves in an interpreter."""

import array
import itertools
import signal
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from cluster import ROOT
from jobs import command, wait_until
from programs import environment, needs_plain_build, python

import gradwire

pytestmark = needs_plain_build

SHAPES = {"matrix": (300, 70), "vector": 5, "scalar": ()}


@pytest.fixture(autouse=True)
def served(cluster, monkeypatch):
    cluster.add("server")
    for name, value in environment(cluster).items():
        monkeypatch.setenv(name, value)


def on_each(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return [job.result() for job in [pool.submit(function, item) for item in items]]


@pytest.fixture
def ranks():
    with ExitStack() as opened:

        def open_all(world=2, **options):
            def open_one(rank):
                return gradwire.Exchange("job", SHAPES, rank=rank, world=world, **options)

            return [opened.enter_context(each) for each in on_each(open_one, range(world))]

        yield open_all


@pytest.mark.parametrize(
    ("codec", "tolerance"), [("none", 1e-6), ("bf16", 0.03), ("int8", 0.08), ("int4", 1.3)]
)
def test_arrays_become_their_weighted_mean_on_every_rank(ranks, codec, tolerance):
    exchanges, random = ranks(3, codec=codec), np.random.default_rng(1)
    for _ in range(3):
        tensors = [
            {name: random.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
            for _ in range(3)
        ]
        expected = {
            name: np.average([each[name] for each in tensors], 0, [1, 2, 3]) for name in SHAPES
        }

        def step(rank, tensors=tensors):
            return exchanges[rank].average(tensors[rank], weight=rank + 1, loss=6 * rank)

        assert on_each(step, range(3)) == [gradwire.Outcome(8, True)] * 3
        for name in SHAPES:
            np.testing.assert_allclose(tensors[0][name], expected[name], atol=tolerance)
            assert all(each[name].tobytes() == tensors[0][name].tobytes() for each in tensors)
    assert exchanges[0].statistics().bytes_raw == 3 * 4 * (300 * 70 + 5 + 1)


def test_topk_sends_the_largest_values_first_and_loses_none_of_the_others(ranks):
    (exchange,) = ranks(1, codec="topk", ratio=1 / 16)
    sizes = np.random.default_rng(1).permuted(np.tile(np.arange(1, 257), (82, 1)), axis=1)
    gradient = np.zeros(21000, np.float32)
    gradient[: sizes.size] = sizes.ravel()

    def step(values):
        exchange.average({"matrix": values})
        return values

    first = step(gradient.copy())
    np.testing.assert_array_equal(first != 0, gradient > 240)
    rest = sum(step(np.zeros_like(gradient)) for _ in range(24))
    np.testing.assert_allclose(first + rest, gradient, atol=4)  # the mean's own rounding


@pytest.mark.parametrize("ratio", [0, 1.5, "half", 1e-4])
def test_a_ratio_out_of_range_is_refused(ranks, ratio):
    with pytest.raises(gradwire.Error, match="ratio"):
        ranks(1, codec="topk", ratio=ratio)


def test_any_buffer_will_do_and_what_is_not_pushed_is_zeros(ranks):
    first, second = ranks()
    out, typed = bytearray(20), array.array("f", [1, 2, 3, 4, 5])
    matrix, received = np.ones((300, 70), np.float32), np.empty(21000, np.float32)
    first.begin()
    first.push("vector", np.full(5, 3, np.float32).tobytes(), out=out)
    first.push("matrix", matrix)
    second.begin()
    second.push("matrix", None, out=received)
    second.push("vector", typed)
    on_each(lambda exchange: exchange.commit(), [first, second])
    assert list(typed) == list(np.frombuffer(out, np.float32)) == [2, 2.5, 3, 3.5, 4]
    assert set(matrix.flat) == set(received) == {0.5}

    on_each(lambda exchange: exchange.average({}), [first, second])
    assert set(matrix.flat) == {0.5}, "the last step's memory was written again"


def test_an_infinity_is_flagged_on_every_rank(ranks):
    tensors = [np.array(value, np.float32) for value in (1, np.inf)]
    pairs = list(zip(ranks(codec="int8"), tensors, strict=True))
    outcomes = on_each(lambda pair: pair[0].average({"scalar": pair[1]}), pairs)
    for outcome in outcomes:
        assert not outcome.finite
        assert (outcome.non_finite_rank, outcome.non_finite_tensor) == (1, "scalar")
    assert not np.isfinite(tensors).any()


def test_a_bad_tensor_is_refused_and_the_step_can_go_on(ranks):
    (exchange,) = ranks(1)
    good = np.ones(5, np.float32)
    with pytest.raises(gradwire.Error, match="call begin"):
        exchange.push("vector", good)
    with pytest.raises(gradwire.Error, match="weight must be a whole number"):
        exchange.begin(-1)
    exchange.begin()
    for name, tensor, words in [
        ("vectors", good, "no tensor 'vectors'"),
        ("vector", np.ones(5), "float32 values, and has float64"),
        ("vector", np.ones(20, np.uint8), "has uint8"),
        ("vector", np.ones(5, ">f4"), "has >f4"),
        ("vector", np.ones(6, np.float32), r"shape \(6,\)"),
        ("matrix", np.ones((70, 300), np.float32), r"shape \(70, 300\)"),
        ("matrix", np.ones((70, 300), np.float32).T, "not contiguous"),
        ("vector", bytes(20), "read-only"),
        ("vector", [1.0] * 5, "a list, without a buffer"),
    ]:
        with pytest.raises(gradwire.Error, match=words):
            exchange.push(name, tensor)
    exchange.push("vector", good)
    with pytest.raises(gradwire.Error, match="already pushed"):
        exchange.push("vector", good)
    assert exchange.commit().finite
    exchange.close()
    with pytest.raises(gradwire.Error, match="has been closed"):
        exchange.average({"vector": good})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rank": -1}, "rank must be a whole number"),
        ({"rank": 2**32}, "rank must be a whole number"),
        ({"rank": 1}, "rank 1 does not fit a world of 1"),
        ({"codec": "zip"}, "not a codec"),
        ({"timeout": 0}, "positive number of seconds"),
        ({"coordinator": "a\0b"}, "without a NUL"),
        ({"tls": "/nowhere"}, "/nowhere"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(gradwire.Error, match=words) as refusal:
        gradwire.Exchange("job", SHAPES, **{"rank": 0, "world": 1, **options})
    assert refusal.value.status == "invalid"


def test_ranks_with_different_tensors_are_both_told_how():
    def refusal(rank):
        with pytest.raises(gradwire.Error) as raised:
            gradwire.Exchange("job", {"w": (2, 2 + rank)}, rank=rank, world=2)
        return str(raised.value)

    for message in on_each(refusal, [0, 1]):
        assert "[2, 2] on rank 0" in message
        assert "[2, 3] on rank 1" in message


def test_a_rank_that_is_given_twice_is_refused_and_the_job_goes_on(cluster):
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(gradwire.Exchange, "job", SHAPES, rank=0, world=2)
        wait_until(lambda: command(cluster, "status", "job").code == 0)
        with pytest.raises(gradwire.Error, match="rank 0 of job job is taken"):
            gradwire.Exchange("job", SHAPES, rank=0, world=2)
        with gradwire.Exchange("job", SHAPES, rank=1, world=2) as second, waiting.result() as first:
            assert all(each.finite for each in on_each(lambda e: e.average({}), [first, second]))


def test_closing_from_another_thread_ends_a_wait_and_the_other_rank_is_told(ranks):
    first, second = ranks()
    first.begin()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(first.commit)
        wait_until(waiting.running)
        first.close()
        with pytest.raises(gradwire.Error, match="has been closed"):
            waiting.result()
    with pytest.raises(gradwire.Error, match=r"rank 0 .* left"):
        second.average({})


def status(cluster):
    return command(cluster, "status", "job", "--json").result


def verdict(cluster):
    wait_until(lambda: status(cluster)["state"] != "running")
    return status(cluster)


def test_a_job_succeeds_when_its_last_rank_has_left_and_no_sooner(cluster, ranks):
    first, second = ranks()
    on_each(lambda exchange: exchange.average({}), [first, second])
    first.close()
    assert status(cluster)["state"] == "running"
    second.close()
    assert status(cluster)["state"] == "succeeded"


def test_a_coordinator_that_restarts_between_two_ranks_ends_costs_no_success(cluster, ranks):
    first, second = ranks()
    on_each(lambda exchange: exchange.average({}), [first, second])
    first.close()
    cluster.coordinator.kill()
    cluster.coordinator.wait()
    cluster.start_coordinator()
    second.close()
    assert verdict(cluster)["state"] == "succeeded"


@pytest.mark.parametrize("earlier", ["closed", "collected", "alive"])
def test_ranks_open_one_name_again_and_again_each_at_its_own_pace(cluster, earlier):
    def work(rank):
        kept, means = [], []
        for turn in range(15):
            exchange = gradwire.Exchange("job", {"x": 1 + turn}, rank=rank, world=3)
            values = np.full(1 + turn, turn + rank, np.float32)
            exchange.average({"x": values})
            means.append(values[0])
            if earlier == "closed":
                exchange.close()
            kept += [exchange] * (earlier == "alive")
            del exchange
        for exchange in kept[:-1]:
            with pytest.raises(gradwire.Error, match="job job has been opened again"):
                exchange.average({})
        return means

    assert on_each(work, range(3)) == [list(range(1, 16))] * 3
    cluster.await_log("step=1 succeeded", 15)


def test_another_name_leaves_an_exchange_alone(ranks):
    (first,) = ranks(1)
    with gradwire.Exchange("other", SHAPES, rank=0, world=1):
        assert first.average({}).finite


def script(cluster, text):
    start = "import os, sys, threading, numpy, gradwire\nfrom signal import pause\n"
    opening = "def opened(rank=0, world=2):\n"
    opening += f"    return gradwire.Exchange('job', {SHAPES}, rank=rank, world=world)\n"
    return python(cluster, "-X", "dev", "-c", start + opening + textwrap.dedent(text))


@pytest.mark.parametrize("wait", ["for the other rank", "for the commit"])
def test_ctrl_c_interrupts_a_wait(cluster, wait):
    process = script(cluster, "exchange = opened(); print(flush=True); exchange.average({})")
    with ExitStack() as opened:
        if wait == "for the commit":
            opened.enter_context(gradwire.Exchange("job", SHAPES, rank=1, world=2))
        cluster.await_log("waiting for")
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=20)[1]
    assert errors.endswith("\nKeyboardInterrupt\n")
    assert "ignored" not in errors
    assert process.returncode == -signal.SIGINT


def test_it_can_be_closed_wherever_ctrl_c_has_struck(cluster):
    """Python looks for signals as each function begins. A traceback keeps its frames alive."""
    kept = []
    for moment in itertools.count():
        exchange = gradwire.Exchange(f"job-{moment}", SHAPES, rank=0, world=1)
        calls = itertools.count(-moment)

        def interrupt(frame, event, _, calls=calls):
            if event == "call" and frame.f_code.co_name != "<genexpr>" and next(calls) == 0:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            exchange.statistics()
            break
        except KeyboardInterrupt as interruption:
            kept.append(interruption)
        finally:
            sys.setprofile(None)
            exchange.close()
            cluster.await_log(") left\n", moment + 1, timeout=20)
    assert len(kept) > 3


@pytest.mark.parametrize(
    "ending",
    [
        "exchange = opened(0, 1)",
        "each = opened(0, 1); each.begin(); each.push('matrix', numpy.ones(21000, 'f'))",
        "opened(0, 1).average({})",
        "threading.Thread(target=opened, daemon=True).start(); import time; time.sleep(0.3)",
        """
        def forever(exchange):
            while True:
                exchange.average({'matrix': numpy.ones(21000, 'f')})
        threading.Thread(target=forever, args=[opened(0, 1)], daemon=True).start()
        """,
    ],
    ids=["between steps", "in a step", "collected", "a thread that opens", "a thread that steps"],
)
def test_the_interpreter_exits_cleanly(cluster, ending):
    process = script(cluster, ending)
    errors = process.communicate(timeout=20)[1]
    assert process.returncode == 0, errors
    assert "ignored" not in errors
    cluster.await_log(") left")


STEP = "each = opened(0, 1); each.average({})"
CHILD = f"""
    import multiprocessing
    def work(fails):
        {STEP}
        work.cycle = each
        assert not fails, "boom"
    child = multiprocessing.get_context("fork").Process(target=work, args=[%s])
    child.start()
    child.join()
"""


@pytest.mark.parametrize(
    ("program", "failure"),
    [
        (f"{STEP}; raise ValueError('two\\nlines')", "after step 1: ValueError: two lines"),
        (f"def main(): {STEP}; 1 / 0\nmain()", "ZeroDivisionError"),
        ("with opened(0, 1): 1 / 0", "ZeroDivisionError"),
        (f"{STEP}\ntry: 1 / 0\nfinally: each.close()", "ZeroDivisionError"),
        (f"{STEP}; raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("with opened(0, 1): sys.exit(3)", "SystemExit: 3"),
        (CHILD % True, "AssertionError: boom"),
        (CHILD % False, None),
        ("with opened(0, 1): sys.exit()", None),
        (f"{STEP}\ntry: 1 / 0\nexcept Exception: pass", None),
        (f"try: 1 / 0\nexcept Exception: {STEP}; each.close()", None),
    ],
)
def test_a_job_fails_if_its_program_ends_by_an_exception(cluster, program, failure):
    errors = script(cluster, program).communicate(timeout=60)[1]
    assert "ignored" not in errors
    found = verdict(cluster)
    assert found["state"] == ("failed" if failure else "succeeded")
    assert not failure or failure in found["error"]


@pytest.mark.parametrize("harm", [signal.SIGKILL, signal.SIGSTOP])
def test_a_rank_that_is_lost_after_the_other_has_left_fails_the_job(cluster, harm):
    opening = f"each = gradwire.Exchange('job', {SHAPES}, rank=1, world=2, timeout=8)"
    process = script(cluster, opening + "; each.average({}); print(flush=True); pause()")
    with gradwire.Exchange("job", SHAPES, rank=0, world=2, timeout=8) as exchange:
        exchange.average({})
        process.stdout.readline()
    process.send_signal(harm)
    found = verdict(cluster)
    process.kill()
    assert found["state"] == "failed"
    assert "lost rank 1 (127.0.0.1) after step 1" in found["error"]


def test_a_step_that_is_not_finite_is_named_on_each_stderr_and_in_the_status_and_log(cluster):
    program = """
        exchange = opened({0})
        for step in range(1, 10):
            value = numpy.nan if {0} == 1 and step % 3 == 0 else 1
            exchange.average(dict(vector=numpy.full(5, value, "f")))
    """
    words = "step 3 is not finite, first in the gradient of vector from rank 1 (127.0.0.1)"
    for process in [script(cluster, program.format(rank)) for rank in (0, 1)]:
        errors = process.communicate(timeout=60)[1]
        assert words in errors
        assert errors.count("not finite") == 1
    (notice,) = verdict(cluster)["notices"]
    assert words in notice
    assert words in command(cluster, "logs", "job").stdout


def test_a_forked_child_is_refused_and_does_the_parent_no_harm(cluster):
    process = script(
        cluster,
        """
        exchange = opened(0, 1)
        if os.fork() == 0:
            for attempt in (lambda: exchange.average({}), opened):
                try:
                    attempt()
                except gradwire.Error as error:
                    print(error)
            exchange.close()
            sys.exit(0)
        print(os.wait()[1], exchange.average({}).finite, "torch" in sys.modules)
        """,
    )
    used, opened, parent = process.communicate(timeout=20)[0].splitlines()
    assert "a forked child cannot use it" in used
    assert "`spawn`" in opened
    assert parent == "0 True False"


@pytest.mark.parametrize("order", ["grpc, gradwire", "gradwire, grpc"])
def test_grpcio_works_beside_it_in_either_order(cluster, stubs, order):
    first, second = order.split(", ")
    program = f"""
        import sys
        sys.path.append({str(stubs.directory)!r})
        import numpy

        def use_grpc():
            import grpc
            channel = grpc.insecure_channel({cluster.address!r}, [("grpc.enable_http_proxy", 0)])
            ask = channel.unary_unary("/grpc.health.v1.Health/Check")
            return lambda: ask(b"", timeout=10) == b"\\x08\\x01"

        def use_gradwire():
            import gradwire
            exchange = gradwire.Exchange("job", {{"x": 100000}}, rank=0, world=1)
            return lambda: exchange.average({{"x": numpy.ones(100000, "f")}}).finite

        users = [use_{first}(), use_{second}()]
        from gradwire.v1 import coordinator_pb2
        print(all(use() for _ in range(20) for use in users))
    """
    process = python(cluster, "-c", textwrap.dedent(program))
    output, errors = process.communicate(timeout=60)
    assert (process.returncode, output) == (0, "True\n"), errors


def test_the_example_runs(cluster):
    processes = [python(cluster, ROOT / "examples/average.py", rank) for rank in (0, 1)]
    for rank, process in enumerate(processes):
        lines = [f"rank {rank}: the mean is {mean}" for mean in (10.5, 20.5, 30.5)]
        assert process.communicate(timeout=60)[0].splitlines() == lines
