"""The memory that the elastic loop sends its gradients from, and their types."""

import weakref

import pytest
import torch
from programs import needs_plain_build
from torch import nn

import gradwire.torch
from gradwire._arguments import Entry
from gradwire._steps import Steps
from gradwire.torch._gradient_memory import GradientMemory

pytestmark = needs_plain_build


def averages(name, weights, loss_of, slots=4, **options):
    """Each step's gradients. There is no probe, so `loss_of` is called for the slots alone."""
    model = nn.ParameterList(weights)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    job = gradwire.torch.Elastic(
        name, model, optimizer, steps=2, slots=slots, reproducible=False, **options
    )
    found = []
    for _ in job.run(loss_of):
        found.append([None if each.grad is None else each.grad.clone() for each in weights])
        optimizer.step()
    return found


@pytest.mark.parametrize("codec", ["none", "int8"])
def test_sixteen_bit_gradients_get_the_fp32_average_as_pytorch_rounds_it(here, codec):
    forms = [
        torch.zeros(3, dtype=torch.bfloat16),
        torch.zeros(5),
        torch.zeros(70, 31, dtype=torch.float16),
        torch.zeros(31, 70, dtype=torch.bfloat16).t(),
    ]

    def run(name, starts):
        weights = [nn.Parameter(each.clone()) for each in starts]

        def loss_of(step, slot):
            given = [torch.randn(each.shape).to(each.dtype) for each in forms]
            return sum((w * g).sum() for w, g in zip(weights, given, strict=True)), 1 + slot

        return averages(name, weights, loss_of, codec=codec)

    narrow, wide = run("narrow", forms), run("wide", [each.float().contiguous() for each in forms])
    for found, expected, form in zip(narrow[1], wide[1], forms, strict=True):
        assert (found.dtype, found.stride()) == (form.dtype, form.stride())
        assert expected.any()
        assert torch.equal(found, expected.to(form.dtype))


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="PyTorch is too old for it")
@pytest.mark.parametrize(
    ("own", "wanted"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]
)
def test_an_average_has_its_parameters_grad_dtype(here, own, wanted):
    weight = nn.Parameter(torch.zeros(3, dtype=own))
    weight.grad_dtype = wanted
    model = nn.ParameterList([weight])
    job = gradwire.torch.Elastic("job", model, torch.optim.SGD([weight]), steps=1, slots=2)
    for _ in job.run(lambda step, slot: (weight * (1, 2**-10)[slot]).sum()):
        assert torch.equal(weight.grad, torch.full((3,), 0.5 + 2**-11, dtype=wanted))
        assert weight.grad.dtype == wanted
    assert job.digest


def test_a_gradient_leaves_from_where_autograd_has_put_it(here, monkeypatch):
    weight, made, pushed, push = nn.Parameter(torch.zeros(300)), [], [], Steps.push
    weight.register_post_accumulate_grad_hook(lambda _: made.append(weight.grad.data_ptr()))

    def noting_push(steps, tensor, address):
        pushed.extend([address] * (tensor == 2))
        push(steps, tensor, address)

    monkeypatch.setattr(Steps, "push", noting_push)
    found = averages("job", [weight], lambda step, slot: (weight * slot).sum())
    assert pushed == made
    assert len(made) == 8
    assert found[1][0].eq(1.5).all()


def test_micro_batches_add_up_and_a_slot_without_a_gradient_counts_as_zeros(here):
    weights = [nn.Parameter(torch.zeros(300)) for _ in range(4)]
    always, early, once = weights[:3]

    def loss_of(step, slot):
        (always * (1 + slot) + early * (1 + slot)).sum().backward()
        return (always * 8 + (once * 12 if (step, slot) == (1, 1) else 0)).sum()

    found = averages("job", weights, loss_of)
    values = [[None if g is None else g.unique().item() for g in step] for step in found]
    assert values == [[10.5, 2.5, 3, None], [10.5, 2.5, None, None]]


@pytest.mark.parametrize("owner", ["torch", "numpy"])
def test_a_program_may_give_every_slot_the_same_memory_for_its_gradient(here, owner):
    weight, memory = nn.Parameter(torch.zeros(2**22)), torch.zeros(2**22)
    array = memory.numpy().copy()

    def loss_of(step, slot):
        weight.grad = (memory if owner == "torch" else torch.from_numpy(array)).zero_()
        return (weight * (1 + slot)).sum()

    for (found,) in averages("job", [weight], loss_of):
        assert found.eq(2.5).all()


def test_the_gradients_of_a_step_that_was_called_off_are_kept_and_no_more_are_added():
    memory = GradientMemory([Entry("weight", (4,))], torch.device("cpu"))

    def begin(value):
        memory.begin_step()
        gradient = torch.full((4,), value)
        assert memory.hold(0, 0, gradient).eq(value).all()
        return weakref.ref(gradient.untyped_storage())

    storages = [begin(1.0)]
    memory.commit_step()
    storages += [begin(2.0), begin(3.0), begin(4.0)]
    assert [each() is not None for each in storages] == [False, True, False, False]
