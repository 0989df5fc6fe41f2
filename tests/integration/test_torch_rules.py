"""Programs that break the elastic loop's rules: each gets the right result, or a clear error."""

import copy
import itertools
import os
import signal
from contextlib import closing

import numpy as np
import pytest
import rule_cases
import torch
from jobs import command
from programs import Programs, needs_plain_build
from rerun_cases import Smoother, samples
from torch import nn
from torch.nn.utils import prune
from torch.optim import SGD, AdamW, lr_scheduler, swa_utils

import gradwire
from gradwire.torch import Elastic, _checksums, _generators

pytestmark = [needs_plain_build, pytest.mark.usefixtures("here")]

STEPS = 16


@pytest.fixture
def programs(cluster):
    with closing(Programs(cluster, "rule_cases")) as started:
        yield started


class Program:
    """Subclasses change what they test. It runs through Elastic, or as a plain loop."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
        self.optimizer = AdamW(self.model.parameters(), 0.01)
        self.state, self.options = {}, {}
        self.set_up()

    def set_up(self):
        pass

    def before_run(self):
        pass

    def loss_of(self, step, slot):
        return (self.model(samples(step, slot)) - 1).square().mean()

    def update(self, step):
        self.optimizer.step()

    def values(self):
        modules = [self.model, *(v for v in vars(self).values() if isinstance(v, nn.Module))]
        return torch.cat([p.detach().flatten() for each in modules for p in each.parameters()])

    def run(self, name="job", stop=None):
        options = {"steps": STEPS, "slots": 2, "state": self.state, **self.options}
        job = Elastic(name, self.model, self.optimizer, **options)
        self.before_run()
        for step in job.run(self.loss_of):
            self.reached = step
            self.update(step)
            if step == stop:
                os.kill(os.getpid(), signal.SIGTERM)
        return self.values()

    def plain(self):
        self.before_run()
        for step in range(1, STEPS + 1):
            for module in vars(self).values():
                if isinstance(module, nn.Module):
                    module.zero_grad()
            for slot in range(2):
                (self.loss_of(step, slot) / 2).backward()
            self.update(step)
        return self.values()


class LeftOutScheduler(Program):
    def set_up(self):
        self.scheduler = lr_scheduler.LambdaLR(self.optimizer, lambda step: 1 - step / STEPS)

    def update(self, step):
        self.optimizer.step()
        self.scheduler.step()


class LeftOutSequence(LeftOutScheduler):
    def set_up(self):
        warmup = lr_scheduler.LinearLR(self.optimizer, 0.1, total_iters=3)
        decay = lr_scheduler.CosineAnnealingLR(self.optimizer, STEPS)
        self.scheduler = lr_scheduler.SequentialLR(self.optimizer, [warmup, decay], [3])


class LeftOutPlateauBesideAnotherScheduler(Program):
    def set_up(self):
        self.state["decay"] = lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self.plateau = lr_scheduler.ReduceLROnPlateau(self.optimizer, patience=10)

    def update(self, step):
        self.optimizer.step()
        self.state["decay"].step()
        self.plateau.step(1.0)


class SecondOptimizer(Program):
    def set_up(self):
        self.head = nn.Linear(1, 3)
        self.second = SGD(self.head.parameters(), 0.1, momentum=0.9)
        self.state = {"head": self.head, "second": self.second}

    def loss_of(self, step, slot):
        return (self.head(self.model(samples(step, slot))) - slot).square().mean()

    def update(self, step):
        self.optimizer.step()
        self.second.step()


class OneOptimizerForTwoModules(SecondOptimizer):
    def set_up(self):
        self.head = nn.Linear(1, 3)
        self.optimizer.add_param_group({"params": self.head.parameters(), "lr": 0.1})
        self.state = {"head": self.head}

    update = Program.update


class UpdatedByHand(SecondOptimizer):
    def set_up(self):
        self.state["head"] = self.head = nn.Linear(1, 3)

    def update(self, step):
        self.optimizer.step()
        self.head.weight.data -= 0.1 * self.head.weight.grad


class AveragedTeacher(Program):
    def set_up(self):
        self.state["teacher"] = self.teacher = copy.deepcopy(self.model).requires_grad_(False)
        self.state["mean"] = self.mean = swa_utils.AveragedModel(self.model)

    def loss_of(self, step, slot):
        x = samples(step, slot)
        return (self.model(x) - self.teacher(x) - 1).square().mean()

    def update(self, step):
        self.optimizer.step()
        self.mean.update_parameters(self.model)
        for old, new in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
            old.lerp_(new.detach(), 0.1)


class LossThatReadsState(Program):
    def set_up(self):
        self.state["smoother"] = Smoother(0.9)

    def loss_of(self, step, slot):
        return (self.model(samples(step, slot)) - self.state["smoother"].value).square().mean()

    def update(self, step):
        self.optimizer.step()
        self.state["smoother"].value += 0.5


class FrozenInTheLoop(Program):
    def update(self, step):
        self.optimizer.step()
        if step == 1:
            self.model[0].requires_grad_(False)


class UnfrozenAndGivenAGroup(Program):
    def set_up(self):
        self.optimizer = AdamW(self.model[2].parameters(), 0.01)

    def before_run(self):
        self.model[0].requires_grad_(False)

    def update(self, step):
        self.optimizer.step()
        if step == 3:
            self.model[0].requires_grad_(True)
            self.optimizer.add_param_group({"params": self.model[0].parameters(), "lr": 0.1})


class ModeAndSlopeSetInTheLoop(Program):
    def set_up(self):
        self.model[1] = nn.Sequential(nn.LeakyReLU(0.1), nn.BatchNorm1d(8, momentum=0.0))

    def update(self, step):
        self.optimizer.step()
        self.model[1][0].negative_slope = 0.1 + step / 20
        if step == 3:
            self.model[1][1].eval()


class BodyWithATrainingOfItsOwn(Program):
    def set_up(self):
        self.reader = nn.Linear(8, 1).requires_grad_(False)
        self.apart = [nn.Linear(1, 1)]

    def update(self, step):
        self.optimizer.step()
        self.apart[0](torch.ones(1)).sum().backward()
        SGD(self.apart[0].parameters()).step()


class WeightsThatMustBeInRange(Program):
    def set_up(self):
        self.model.spread = nn.Parameter(torch.tensor([3.0]))

    def loss_of(self, step, slot):
        normal = torch.distributions.Normal(self.model(samples(step, slot)), self.model.spread - 2)
        return -normal.log_prob(torch.ones(1)).mean()


@pytest.mark.parametrize(
    "kind",
    [
        LeftOutScheduler,
        LeftOutSequence,
        LeftOutPlateauBesideAnotherScheduler,
        SecondOptimizer,
        OneOptimizerForTwoModules,
        UpdatedByHand,
        AveragedTeacher,
        LossThatReadsState,
        FrozenInTheLoop,
        UnfrozenAndGivenAGroup,
        ModeAndSlopeSetInTheLoop,
        BodyWithATrainingOfItsOwn,
        WeightsThatMustBeInRange,
    ],
)
def test_it_trains_as_a_plain_loop_and_keeps_its_bits_through_a_restart(kind):
    whole = kind().run("whole")
    torch.testing.assert_close(whole, kind().plain(), rtol=0, atol=2e-5)
    with pytest.raises(SystemExit):
        kind().run(stop=6)
    assert torch.equal(kind().run(), whole)


class Iterator(Program):
    def set_up(self):
        self.steps = itertools.count()

    def loss_of(self, step, slot):
        return super().loss_of(next(self.steps), 0)


class ShortIterator(Iterator):
    def set_up(self):
        self.steps = iter([1])


class BatchKeptForItsStep(Iterator):
    last = None

    def loss_of(self, step, slot):
        if self.last != step:
            self.last, self.batch = step, next(self.steps)
        return Program.loss_of(self, self.batch, slot)


class BatchTakenInTheBody(Program):
    batch = 0

    def loss_of(self, step, slot):
        return super().loss_of(self.batch, slot)

    def update(self, step):
        self.optimizer.step()
        self.batch += 1


class GeneratorOfItsOwn(Program):
    def set_up(self):
        self.generator = np.random.default_rng(0)

    def loss_of(self, step, slot):
        return super().loss_of(step, slot) * self.generator.uniform(1, 2)


class LossThatChangesState(LossThatReadsState):
    def loss_of(self, step, slot):
        self.state["smoother"].decay += 1
        return super().loss_of(step, slot)


class MaxNorm(Program):
    def set_up(self):
        self.model.table = nn.Embedding(20, 8, max_norm=1.0)

    def loss_of(self, step, slot):
        return self.model[0](self.model.table(torch.tensor([step + slot]))).sum()


class LateWriteThroughData(Program):
    def loss_of(self, step, slot):
        if step == 5:
            self.model[2].bias.data.add_(1e-6)
        return super().loss_of(step, slot)


class FirstBatchSetsTheWeights(Program):
    def set_up(self):
        self.model.register_buffer("ready", torch.tensor(False))

    def loss_of(self, step, slot):
        if not self.model.ready:
            self.model[0].bias.data.copy_(-samples(step, slot).mean(0))
            self.model.ready.fill_(True)
        return super().loss_of(step, slot)


class DetachedLoss(Program):
    def loss_of(self, step, slot):
        loss = super().loss_of(step, slot)
        return loss.detach() if step == 4 else loss


class HeadLeftOutOfState(SecondOptimizer):
    def set_up(self):
        super().set_up()
        self.state = {}


class HeadThatIsUsedLater(HeadLeftOutOfState):
    def loss_of(self, step, slot):
        return (SecondOptimizer if step >= 7 else Program).loss_of(self, step, slot)


class SecondOptimizerLeftOutOfState(SecondOptimizer):
    def set_up(self):
        super().set_up()
        del self.state["second"]


class SecondModuleLeftOutOfState(SecondOptimizer):
    def set_up(self):
        super().set_up()
        del self.state["head"]


class FrozenFromTheStart(UnfrozenAndGivenAGroup):
    def set_up(self):
        super().set_up()
        self.before_run()


def at_step_3(change):
    class Changed(Program):
        def update(self, step):
            self.optimizer.step()
            if step == 3:
                change(self)

    return Changed


def group(program):
    program.optimizer.add_param_group({"params": nn.Linear(2, 2).parameters()})


@pytest.mark.parametrize(
    ("kind", "reached", "words"),
    [
        (Iterator, None, "loss_of(1, 0) gave two different results"),
        (ShortIterator, None, "loss_of reads an iterator"),
        (BatchKeptForItsStep, None, "loss_of(1, 0) gave two different results"),
        (GeneratorOfItsOwn, None, "loss_of(1, 0) gave two different results"),
        (BatchTakenInTheBody, 1, "self.batch changes from step to step"),
        (LossThatChangesState, None, "loss_of changes state[smoother]"),
        (MaxNorm, None, "wrote to the parameter table.weight"),
        (LateWriteThroughData, 4, "wrote to the parameter 2.bias"),
        (FirstBatchSetsTheWeights, None, "wrote to the parameter 0.bias"),
        (DetachedLoss, 3, "does not require grad"),
        (HeadLeftOutOfState, 1, "of a Linear(in_features=1, out_features=3"),
        (HeadThatIsUsedLater, 7, "gets a gradient from loss_of and is trained"),
        (SecondOptimizerLeftOutOfState, 1, "SGD that is not in `state` updates state[head].weight"),
        (SecondModuleLeftOutOfState, None, "state[second] has a parameter that is not the model's"),
        (FrozenFromTheStart, 3, "0.weight was frozen when the Elastic was made"),
        (at_step_3(lambda p: p.model.__setitem__(2, nn.Linear(8, 1))), 3, "2 was replaced"),
        (at_step_3(lambda p: prune.l1_unstructured(p.model[0], "weight", 2)), 3, "0.weight was"),
        (at_step_3(lambda p: p.model.half()), 3, "0.weight was replaced, added, removed or"),
        (at_step_3(lambda p: p.model.register_buffer("new", torch.ones(1))), 3, "new was"),
        (at_step_3(group), 3, "the optimizer has a parameter that is not the model's"),
        (at_step_3(lambda p: lr_scheduler.StepLR(p.optimizer, 1)), 3, "a scheduler was attached"),
        (at_step_3(lambda p: AdamW(p.model.parameters()).step()), 3, "AdamW that is not in"),
    ],
)
def test_what_would_give_a_wrong_result_stops_when_it_happens(kind, reached, words):
    program = kind()
    with pytest.raises(gradwire.Error) as raised:
        program.run()
    assert words in str(raised.value)
    assert getattr(program, "reached", None) == reached


def test_a_stream_is_read_once_for_each_slot_if_the_program_says_so():
    program = Iterator()
    program.options["reproducible"] = False
    torch.testing.assert_close(program.run(), Iterator().plain(), rtol=0, atol=2e-5)
    assert next(program.steps) == 2 * STEPS


def test_autocast_around_the_whole_loop_does_not_keep_the_first_weights():
    class Inside(Program):
        def loss_of(self, step, slot):
            with torch.autocast("cpu", torch.bfloat16):
                return super().loss_of(step, slot)

    with torch.autocast("cpu", torch.bfloat16):
        around = Program().run("around")
    assert torch.equal(around, Inside().run())


def test_an_empty_slot_needs_no_gradient():
    class HalfEmpty(Program):
        def loss_of(self, step, slot):
            return (super().loss_of(step, 1), 1) if slot else (torch.zeros(()), 0)

    class Doubled(Program):
        def loss_of(self, step, slot):
            return super().loss_of(step, 1)

    torch.testing.assert_close(HalfEmpty().run(), Doubled().plain(), rtol=0, atol=2e-5)


def test_all_three_generators_give_the_same_numbers_on_any_workers(programs):
    digest, drawn = programs.start(rule_cases.augment, "one", 1).result()
    assert drawn == 3 * 8 * 2
    workers = [programs.start(rule_cases.augment, "two", 2) for _ in range(2)]
    assert [worker.result()[0] for worker in workers] == [digest] * 2


def test_checksums_that_are_stacked_as_on_a_gpu_are_the_same_and_name_a_change(monkeypatch):
    def weights():
        torch.manual_seed(0)
        plain = [torch.randn(shape) for shape in [(4, 256), (7,), (0,), ()] * 5]
        halves = [torch.randn(3).bfloat16() for _ in range(2)]
        permuted = [torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last) for _ in range(2)]
        return dict(enumerate(plain + halves + permuted))

    (expected,) = _checksums.Checksums(weights()).take()
    monkeypatch.setitem(_checksums._STACK_BYTES, "cpu", 2 * 4096)
    checksums = _checksums.Checksums(tensors := weights())
    assert torch.equal(checksums.take()[0], expected)
    for name, tensor in tensors.items():
        before = checksums.take()
        tensor += 1
        assert checksums.first_change(before) == (name if tensor.numel() else None)


@pytest.mark.parametrize(("version", "workspace"), [("2.9.1", ":4096:8"), ("2.11.0+cu130", None)])
def test_a_gpu_is_asked_for_deterministic_kernels_while_the_loop_runs(
    monkeypatch, version, workspace
):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(os, "environ", {})
    with _generators.deterministic_kernels(torch.device("cuda", 0)):
        assert torch.are_deterministic_algorithms_enabled()
        assert not torch.is_deterministic_algorithms_warn_only_enabled()
        assert not torch.backends.cudnn.benchmark
        assert os.environ.get("CUBLAS_WORKSPACE_CONFIG") == workspace
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.backends.cudnn.benchmark


@pytest.mark.parametrize(
    ("reach", "user", "context"),
    [
        ("group", None, "fork"),
        ("group", "loss_of", "fork"),
        ("group", "the body", "fork"),
        ("group", "a new loader in the body", "fork"),
        ("group", "loss_of", "forkserver"),
        ("each", None, "fork"),
        ("each", "loss_of", "fork"),
    ],
)
def test_sigterm_that_reaches_loaders_still_saves_the_step(cluster, programs, reach, user, context):
    program = programs.start(rule_cases.preempt, reach, user, context)
    assert program.exit_code() == 128 + signal.SIGTERM
    status = command(cluster, "status", "job", "--json").result
    assert status["checkpoint_step"] == status["step"] == 30


def test_a_loader_s_worker_that_dies_by_itself_is_still_an_error(programs):
    assert "is killed by signal" in str(programs.start(rule_cases.lose_a_loader).result())
