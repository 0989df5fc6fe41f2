"""Trainer scripts with their own callbacks, data sets and losses. Each runs in its own process."""

import collections
import multiprocessing

import torch
import transformers
from jobs import wait_until
from trainer_cases import USUAL, die, outcome_of, small_llama, texts, tokenizer
from transformers import TrainerCallback

import gradwire.transformers


class Death(TrainerCallback):
    """In step 7, once the job's checkpoint `saved` exists."""

    def __init__(self, saved):
        self.saved = saved

    def on_step_end(self, args, state, control, **_):
        if self.saved and state.global_step == 7:
            wait_until(self.saved.exists)
            die()


class Average(TrainerCallback):
    """The result is an average of the weights, at a rate that follows from the last steps."""

    def on_train_begin(self, args, state, control, model, **_):
        self.weights = {name: p.detach().clone() for name, p in model.named_parameters()}
        self.steps = collections.deque(maxlen=4)

    def on_step_end(self, args, state, control, model, **_):
        self.steps.append(state.global_step)
        for name, parameter in model.named_parameters():
            self.weights[name].lerp_(parameter.detach(), sum(self.steps) / 100)

    def on_train_end(self, args, state, control, model, **_):
        model.load_state_dict(self.weights)


class Curriculum(TrainerCallback, torch.utils.data.Dataset):
    """Its samples are longer in each epoch."""

    def __init__(self):
        self.samples, self.length = texts(24, 1), 3

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        ids = self.samples[index]["input_ids"][: self.length]
        return {"input_ids": ids, "labels": ids}

    def on_epoch_end(self, *_, **__):
        self.length += 2


class Unfreezing(TrainerCallback):
    def on_epoch_begin(self, args, state, control, model, **_):
        model.model.layers.requires_grad_(bool(state.epoch))


class StopBeforeStep(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == 9


class LeadersLog(TrainerCallback):
    """In a step whose loss is due to be logged too."""

    def on_step_end(self, args, state, control, **_):
        if state.is_world_process_zero and state.global_step == 4:
            self.log({"memory": 1.0})


def with_own_loss(base, penalty, logs):
    """The loss is its batch's mean, and so is NaN if that has no label."""

    class Trainer(base):
        def compute_loss(self, model, inputs, *_, **__):
            output = model(**inputs)
            size = output.logits.square().mean()
            if logs:
                self.log({"size": size.item()})
            return output.loss + (penalty * size if self.state.global_step >= 5 else 0)

    return Trainer


def make_trainer(directory, case, is_stock=False, saved=None, penalty=0.5, last_label=None):
    transformers.set_seed(0)
    multiprocessing.set_start_method("fork", force=True)  # as in a script, for its loaders
    kind = transformers.Trainer if is_stock else gradwire.transformers.Trainer
    arguments = USUAL | {"eval_strategy": "no", "max_steps": 12, "num_train_epochs": 3}
    data, collator = texts(36, 1), transformers.DataCollatorForSeq2Seq(tokenizer())
    callbacks, options = [], {}
    match case:
        case "callbacks":
            callbacks = [Average(), Unfreezing(), data := Curriculum()]
            arguments["dataloader_num_workers"] = 1
        case "stop":
            callbacks = [StopBeforeStep()]
        case "leader's log":
            callbacks, options = [LeadersLog()], {"settings": {"workers.min": 2}}
        case "own loss" | "logging loss":
            kind = with_own_loss(kind, penalty, case == "logging loss")
            data[-1]["labels"][-1] = last_label or data[-1]["labels"][-1]
        case "no labels":
            kind = with_own_loss(kind, 0, False)
            arguments["per_device_train_batch_size"] = 1
            for sample in data[::5]:
                sample["labels"] = [-100] * len(sample["labels"])
        case "seeded masks":
            words = tokenizer()
            words.mask_token = "2"
            data = [{"input_ids": sample["input_ids"]} for sample in data]
            collator = transformers.DataCollatorForLanguageModeling(words, True, seed=1)
    trainer = kind(
        small_llama(),
        transformers.TrainingArguments(str(directory), **arguments),
        collator,
        data,
        callbacks=[*callbacks, Death(saved)],
        **{} if is_stock else options,
    )
    if case == "leader's log":
        callbacks[0].log = lambda entry: trainer.log(entry)
    return trainer


def customized(directory, case, **options):
    trainer = make_trainer(directory, case, **options)
    return outcome_of(trainer, trainer.train())


def twice(directory, is_stock=False):
    """Returns the result of a second `train`, and why it was refused under the first name."""
    trainer, refusal = make_trainer(directory, "plain", is_stock), None
    trainer.train()
    try:
        is_stock or trainer.train()
    except gradwire.Error as error:
        refusal = str(error)
    trainer.args.run_name = f"second-{directory.name}"
    return outcome_of(trainer, trainer.train()) | {"refusal": refusal}
