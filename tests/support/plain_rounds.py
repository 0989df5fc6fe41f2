"""The rule of local steps in plain PyTorch, as a reference."""

import copy

import torch


def adam_states(optimizers):
    return [state for each in optimizers for state in each.state.values() if "exp_avg_sq" in state]


def train_in_rounds(model, optimizers, take_step, steps, slots, local_steps, outer=(0.7, 0.9)):
    """`take_step(step, slot)` updates the model, and returns its loss and its weight.

    Returns each step's mean loss and its total weight.
    """
    parameters = list(model.parameters())
    nesterov = torch.optim.SGD(parameters, *outer, nesterov=outer[1] > 0)
    sums = torch.zeros(steps, 2, dtype=torch.float64)
    for first in range(1, steps + 1, local_steps):
        start = copy.deepcopy([each.state_dict() for each in (model, *optimizers)])
        ends, moments, weights = [], [], []
        for slot in range(slots):
            for each, state in zip((model, *optimizers), copy.deepcopy(start), strict=True):
                each.load_state_dict(state)
            weights.append(0)
            for step in range(first, min(first + local_steps, steps + 1)):
                model.zero_grad()
                loss, weight = take_step(step, slot)
                sums[step - 1] += torch.tensor([loss * weight, weight], dtype=torch.float64)
                weights[-1] += weight
            ends.append(copy.deepcopy(model.state_dict()))
            moments.append(copy.deepcopy(adam_states(optimizers)))

        def mean(values, weights=weights):
            return sum(w * each for w, each in zip(weights, values, strict=True)) / sum(weights)

        means = {name: mean([end[name] for end in ends]) for name in ends[0]}
        model.load_state_dict(start[0])
        for name, parameter in model.named_parameters():
            parameter.grad = parameter.detach() - means[name]
        nesterov.step()
        for name, buffer in model.named_buffers():
            if name in means:
                buffer.copy_(means[name])
        for state, of_slots in zip(
            adam_states(optimizers), zip(*moments, strict=True), strict=True
        ):
            state["exp_avg_sq"].copy_(mean([each["exp_avg_sq"] for each in of_slots]))
            state["step"].copy_(mean([each["step"] for each in of_slots]).round())
        for state in (state for each in optimizers for state in each.state.values()):
            for key in state.keys() & {"exp_avg", "momentum_buffer"}:
                state[key].zero_()
    return [(total / weight, weight) for total, weight in sums.tolist()]
