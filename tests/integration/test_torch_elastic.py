"""The elastic loop: its arithmetic, its faults, and its job's commands."""

import json
import re
import signal
from collections import Counter
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from cluster import ROOT, Cluster
from elastic_cases import Program, plain_loop, work
from jobs import command, wait_until, weights_digest
from programs import Programs, needs_plain_build, python

import gradwire.torch
from gradwire.torch import _tensor_file
from gradwire.torch._state import State

pytestmark = needs_plain_build

STEPS = 200


class Run:
    """One job, whose steps are slow until it is told to finish."""

    def __init__(self, cluster, programs, gate):
        self.cluster, self.programs, self.gate = cluster, programs, gate
        self.servers = [cluster.add("server") for _ in range(2)]
        gate.touch()

    def worker(self, steps=STEPS, **options):
        return self.programs.start(work, "job", steps, codec="int8", gate=self.gate, **options)

    def command(self, *arguments):
        outcome = command(self.cluster, *arguments, "--json")
        assert outcome.code == 0, outcome.stderr
        return outcome.result

    def status(self):
        return command(self.cluster, "status", "job", "--json").result

    def await_workers(self, count):
        wait_until(lambda: self.status().get("workers") == count, 60)
        goal = self.cluster.last_step("job") + 3
        wait_until(lambda: self.cluster.last_step("job") >= goal)

    def events(self):
        return Counter(event["kind"] for event in self.status()["events"])

    def finish(self, workers, expected):
        self.gate.unlink(missing_ok=True)
        results = [worker.result() for worker in workers]
        for found in results:
            assert found["digest"] == expected["digest"]
            np.testing.assert_equal(found["weights"], expected["weights"])
        return results


@pytest.fixture
def run(tmp_path):
    with (
        Cluster("--lease", "2s") as cluster,
        closing(Programs(cluster, "elastic_cases")) as programs,
    ):
        yield Run(cluster, programs, tmp_path / "gate")


@pytest.fixture(scope="module")
def undisturbed():
    with Cluster() as cluster, closing(Programs(cluster, "elastic_cases")) as programs:
        cluster.add("server")
        return programs.start(work, "job", STEPS, codec="int8").result()


def test_it_trains_as_a_plain_loop_would(run):
    workers = [run.programs.start(work, "job", 12, settings={"workers.min": 3}) for _ in range(3)]
    expected, start = plain_loop(12), Program().weights()
    for found in (worker.result() for worker in workers):
        assert found["applied"] == list(range(1, 13))
        assert found["weights"]["norm.num_batches_tracked"] == 12
        np.testing.assert_equal(found["weights"]["never.weight"], start["never.weight"])
        for name in expected.keys() - {"convolution.bias"}:  # Adam scales its rounding noise up
            tolerance = 0.05 if name == "norm.running_mean" else 1e-5  # which has that bias in it
            np.testing.assert_allclose(found["weights"][name], expected[name], atol=tolerance)


def test_workers_that_are_killed_and_replaced_leave_the_same_bits(run, undisturbed):
    first, second = run.worker(), run.worker()
    run.await_workers(2)
    doomed = run.worker(harm=(3, "die in backward"), seed=5)  # its own weights must not matter
    assert doomed.exit_code() == -signal.SIGKILL
    third = run.worker(seed=6)
    run.await_workers(3)
    first.send_signal(signal.SIGKILL)
    run.servers[0].kill()
    run.await_workers(2)
    run.cluster.coordinator.kill()
    run.cluster.coordinator.wait()
    run.cluster.start_coordinator("--lease", "2s")
    fourth = run.worker(seed=7)
    run.await_workers(3)
    second.send_signal(signal.SIGSTOP)
    run.await_workers(2)
    second.send_signal(signal.SIGCONT)
    run.await_workers(3)
    found = run.finish([third, second, fourth], undisturbed)[0]
    assert found["applied"] == list(range(found["applied"][0], STEPS + 1))
    assert run.events()["worker_lost"] == 3
    assert run.events()["rolled_back"] == 0


@pytest.mark.parametrize("habit", [None, "needs a backward pass"])
def test_a_newcomer_replays_the_steps_that_it_missed(run, undisturbed, tmp_path, habit):
    first = run.worker()
    run.await_workers(1)
    (hold := tmp_path / "hold").touch()
    second = run.worker(seed=5, harm=(0, habit), hold=hold)
    wait_until(hold.read_text, 60)
    step = run.cluster.last_step("job") + 4
    wait_until(lambda: run.cluster.last_step("job") >= step)
    hold.unlink()
    run.await_workers(2)
    assert ("after replaying" in str(run.status().get("notices"))) == bool(habit)
    found = run.finish([second, first], undisturbed)[0]
    assert found["applied"][0] < step
    assert habit or found["applied"] == list(range(found["applied"][0], STEPS + 1))
    assert run.events().keys() - {"slots_dealt"} == {"worker_joined"}  # a busy machine is uneven


def test_when_all_are_lost_the_job_goes_on_from_its_checkpoint(run, undisturbed):
    only = run.worker()
    run.await_workers(1)
    saved = run.command("checkpoint", "job")["checkpoint_step"]
    only.send_signal(signal.SIGKILL)
    (found,) = run.finish([run.worker(seed=5)], undisturbed)
    assert found["applied"][0] == saved + 1


def test_sigterm_and_drain_hand_over_and_repeat_no_step(run, undisturbed):
    workers = [run.worker(), run.worker()]
    run.await_workers(2)
    workers[0].send_signal(signal.SIGTERM)
    assert workers[0].exit_code() == 128 + signal.SIGTERM
    nodes = run.command("nodes")["nodes"]
    (name,) = [node["name"] for node in nodes if node["role"] == "program"]
    run.command("drain", name)
    assert workers[1].exit_code() == 0
    reached = run.status()["step"]
    assert run.finish([run.worker()], undisturbed)[0]["applied"][0] == reached + 1


def test_status_pause_and_fetch_work_as_for_any_job(run, undisturbed, tmp_path):
    workers = [run.worker() for _ in range(5)]  # one is a spare
    run.await_workers(4)
    assert re.search(r"speed +[\d.]+ steps/s", command(run.cluster, "status", "job").stdout)
    paused = run.command("pause", "job")
    assert (paused["state"], paused["checkpoint_step"]) == ("paused", paused["step"])
    run.command("resume", "job")
    results = run.finish(workers, undisturbed)
    assert min(found["applied"][-1:] for found in results) < [STEPS]
    run.command("fetch", "job", tmp_path / "out")
    final = tmp_path / "out" / "final"
    assert run.status()["digest"] == weights_digest(final) == undisturbed["digest"]
    stored = safetensors.numpy.load_file(final / "model.safetensors")
    np.testing.assert_equal(
        stored | {"second.weight": stored["first.weight"]}, undisturbed["weights"]
    )
    names = {"checkpoint.json", "model.safetensors", "optimizer.safetensors", "state.json"}
    assert {path.name for path in (tmp_path / "out" / f"step-{STEPS}").iterdir()} == names
    lines = list(map(json.loads, (tmp_path / "out" / "metrics.jsonl").read_text().splitlines()))
    assert [line["step"] for line in lines if line["loss"] > 0] == list(range(1, STEPS + 1))
    rates = [0.01] * 10 + [0.005] * 140 + [0.0025] * 50
    assert [line["learning_rate"] for line in lines] == pytest.approx(rates)


def test_a_job_that_has_succeeded_gives_its_model_or_goes_on_for_more_steps(run, undisturbed):
    run.gate.unlink()
    early = run.worker(30).result()
    assert run.finish([run.worker(30, seed=5)], early)[0]["applied"] == []
    assert "has already succeeded with 30 steps" in str(run.worker(20).result())
    assert "never.weight was [24, 3], and is [3, 3]" in str(run.worker(width=3).result())
    assert run.finish([run.worker(seed=5)], undisturbed)[0]["applied"][0] == 31


@pytest.mark.parametrize("part", ["weight", "buffer", "moment"])
def test_a_replica_that_drifts_never_reaches_the_result(run, undisturbed, part):
    run.gate.unlink()
    harms = [None, None, (7, f"drift of a {part}")]
    workers = [run.worker(harm=harm, settings={"workers.min": 3}) for harm in harms]
    run.finish(workers, undisturbed)
    assert run.events()["replica_deviated"] == 1


def test_a_worker_whose_optimizer_rounds_differently_is_told_so_at_once(run, undisturbed):
    first = run.worker()
    run.await_workers(1)
    other = run.worker(harm=(0, "other hardware"))
    told = str(other.result())
    assert re.search("on .*threads=2 and .* on .*threads=1, and these devices round", told)
    run.finish([first], undisturbed)


def test_a_worker_that_does_not_fit_is_refused_and_the_job_goes_on(run, undisturbed):
    first = run.worker()
    run.await_workers(1)
    assert "never.weight [24, 3], and this program has [3, 3]" in str(run.worker(width=3).result())
    assert "train.steps 200, and this program has 9" in str(run.worker(9).result())
    assert "a bad sample" in str(run.worker(harm=(3, "raise")).result())
    run.finish([first], undisturbed)
    assert any("ValueError: a bad sample" in event["cause"] for event in run.status()["events"])


def test_an_exception_in_the_first_step_fails_the_job_and_a_cancel_is_an_exception(run):
    assert isinstance(run.worker(harm=(1, "raise")).result(), ValueError)
    assert "there is no job named" in run.status()["error"]  # the probe came first
    assert isinstance(run.worker(harm=(1, "raise"), reproducible=False).result(), ValueError)
    assert "ValueError: a bad sample" in wait_until(lambda: run.status().get("error"))
    worker = run.worker()
    wait_until(lambda: run.cluster.last_step("job") > 0)
    run.command("cancel", "job")
    assert "job job was cancelled" in str(worker.result())


class Holder:
    def __init__(self, content=None):
        self.content = content

    def state_dict(self):
        return self.content

    def load_state_dict(self, content):
        self.content = content


def test_a_tensor_file_has_the_bytes_that_safetensors_would_write():
    block = torch.arange(24.0).view(2, 3, 4)
    types = torch.bool, torch.uint8, torch.bfloat16, torch.half, torch.int64, torch.complex64
    tensors = {f'{index % 2}\u00e9"{index}': block.to(kind) for index, kind in enumerate(types)}
    tensors |= {"part": block[1], "turned": block.permute(2, 0, 1), "whole": block}
    tensors |= {"scalar": torch.tensor(2.5, requires_grad=True), "empty": torch.ones(3, 0)}
    plain = {name: each.detach().contiguous().clone() for name, each in tensors.items()}
    for chosen in (tensors, {}):
        expected = safetensors.torch.save({name: plain[name] for name in chosen}, {"format": "pt"})
        assert bytes(_tensor_file.write(chosen)) == expected
        assert b"".join(_tensor_file.parts(chosen)) == expected


def test_nested_state_comes_back_as_it_was():
    block = torch.arange(6, dtype=torch.bfloat16)
    plain = {1: (2, [0.1, None, "x"]), "best": -float("inf"), "big": 2**70, (1, 2): Counter("aab")}
    tensors = {"whole": block, "part": block[2:], "turned": block.view(2, 3).T, "none": block[:0]}
    program, restored = Program(), {"plain": Holder(), "tensors": Holder(), "array": Holder()}
    given = {"plain": Holder(plain), "tensors": Holder(tensors), "array": Holder(np.eye(2))}
    files = State(program.model, program.optimizer, given).save()
    State(program.model, program.optimizer, restored).load(files.get)
    assert repr(restored["plain"].content) == repr(plain)
    torch.testing.assert_close(restored["tensors"].content, tensors, rtol=0, atol=0)
    np.testing.assert_array_equal(restored["array"].content, np.eye(2), strict=True)


def test_scalars_keep_their_type_and_a_tensor_with_two_names_is_saved_alike_again():
    program, tensor, restored = Program(), torch.ones(3), Holder()
    given = Holder({"rate": np.float32(0.1), "best": tensor, "last": tensor})
    files = State(program.model, program.optimizer, {"x": given}).save()
    state = State(program.model, program.optimizer, {"x": restored})
    state.load(files.get)
    assert repr(restored.content) == repr(given.content)
    assert state.save() == files


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("form", "kind"),
    [
        ({"memory_format": torch.channels_last}, partial(torch.optim.AdamW, fused=True)),
        ({"dtype": torch.bfloat16}, torch.optim.NAdam),  # which has some state in fp32
    ],
    ids=["layout", "type"],
)
def test_an_optimizer_that_was_loaded_steps_like_the_one_that_was_saved(form, kind):
    models = [torch.nn.Conv2d(5, 7, 3).to(**form) for _ in range(2)]
    optimizers = [kind(model.parameters(), lr=0.1) for model in models]
    states = [State(*pair, {}) for pair in zip(models, optimizers, strict=True)]

    def step(index, seed):
        torch.manual_seed(seed)
        for parameter in models[index].parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizers[index].step()

    step(0, seed=1)
    states[1].load(states[0].save().get)
    for index in (0, 1):
        step(index, seed=2)
    assert states[1].save() == states[0].save()


def alone(model, name="job", steps=3, **options):
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    return gradwire.torch.Elastic(
        name, model, optimizer, steps=steps, slots=2, **options
    ), optimizer


def test_buffers_other_than_statistics_take_the_exact_value_of_slot_0(here):
    model, data = torch.nn.Linear(1, 1), torch.arange(8.0) / 3
    start = {"least": torch.inf, "unset": torch.nan, "seen": 0.0, "count": 2**40, "flag": True}
    for name, value in (start | {"running_mean": 0.0}).items():
        model.register_buffer(name, torch.tensor(value))

    def loss_of(step, slot):
        model.least.clamp_(max=2 + slot)
        model.seen = data[2 * step + slot]
        model.count += 3**30 + slot
        model.flag.fill_(slot == 1)
        model.running_mean += 1 + slot
        return model.bias.sum(), [3, 2**39 - 3][slot]

    assert list(alone(model, codec="int4")[0].run(loss_of)) == [1, 2, 3]
    found = {name: buffer.item() for name, buffer in model.named_buffers()}
    moved = {"least": 2, "seen": data[6].item(), "count": 2**40 + 3**31, "flag": False}
    np.testing.assert_equal(found, start | moved | {"running_mean": 6})
    assert torch.equal(data, torch.arange(8.0) / 3)
    with pytest.raises(gradwire.Error, match=r"buffer seen no longer has the shape \[\]"):
        list(alone(model, "grows")[0].run(lambda *_: model.seen.resize_(2).sum() + model.bias))


def test_a_loop_that_is_left_and_run_again_ends_with_the_same_bits(here):
    def digest(name, last_steps):
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 2)
        job, optimizer = alone(model, name)
        for last in last_steps:
            for step in job.run(lambda *_: model(torch.randn(2)).sum()):
                optimizer.step()
                if step == last:
                    break
        return job.digest

    assert digest("left", [2, None]) == digest("whole", [None]) is not None


def test_a_compiled_model_has_the_bare_names_in_final(here, cluster):
    model = torch.nn.Linear(2, 2)
    list(alone(torch.compile(model, backend="eager"))[0].run(lambda *_: model.bias.sum()))
    stored = safetensors.numpy.load_file(cluster.state / "jobs/job/final/model.safetensors")
    assert stored.keys() == {"weight", "bias"}


def test_sigterm_is_obeyed_although_the_job_ends_first(here):
    model = torch.nn.Linear(2, 2)
    list(alone(model)[0].run(lambda *_: model.bias.sum()))
    model.register_load_state_dict_post_hook(lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        list(alone(model)[0].run(lambda *_: model.bias.sum()))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"state": {"x": Holder({"f": print})}}, "x.f is a builtin_function_or_method, which only"),
        ({"state": {"x": object()}}, "needs state_dict"),
        ({"epochs": 2}, "either `steps` or `epochs`"),
        ({"steps": None, "epochs": 2}, "call `loader` before `run`"),
        ({"slots": 0}, "train.slots"),
        ({"settings": {"checkpoint.evry": 3}}, "did you mean 'checkpoint.every'"),
        ({"settings": {"optimizer.lr": 3}}, "of the built-in trainer alone"),
        ({"settings": {"train.steps": 3}}, "has an argument of its own"),
        ({"model": torch.nn.Linear(2, 2)}, "a parameter that is not the model's"),
        ({"loss_of": lambda *_: 1.5}, "must be a tensor of one value, and is 1.5"),
        ({"sparse": True}, "gradient of weight is sparse"),
    ],
)
def test_what_cannot_work_is_refused_in_clear_words(here, changes, words):
    model = torch.nn.Embedding(3, 2)
    arguments = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    arguments |= {"steps": 2, "slots": 1, **changes}
    sparse = arguments.pop("sparse", False)

    def lookup(*_):
        return torch.nn.functional.embedding(torch.tensor([1]), model.weight, sparse=sparse).sum()

    loss_of = arguments.pop("loss_of", lookup)
    with pytest.raises(gradwire.Error, match=words):
        list(gradwire.torch.Elastic("job", **arguments).run(loss_of))


def test_the_example_learns_and_is_the_one_in_the_readme(cluster):
    cluster.add("server")
    example = ROOT / "examples/elastic.py"
    output, errors = python(cluster, example).communicate(timeout=120)
    *_, loss, _, digest = output.split()
    assert float(loss) < 0.2, errors  # guessing the mean gives 0.48
    assert digest == command(cluster, "status", "elastic-example", "--json").result["digest"]
    loop = example.read_text().split("def loss_of")[1].split("    if step")[0]
    assert loop in (ROOT / "README.md").read_text()
