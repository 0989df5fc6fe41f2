"""Trainer scripts, for the stock Trainer and for ours. Each runs in its own process."""

import json
import multiprocessing
import os
import signal
import time

import peft
import tokenizers
import torch
import torch._dynamo  # which an optimizer would import in every forked process
import transformers
from plain_rounds import train_in_rounds
from transformers import (
    DataCollatorForSeq2Seq,
    EarlyStoppingCallback,
    LlamaConfig,
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    PreTrainedTokenizerFast,
    TrainerCallback,
    TrainingArguments,
)

import gradwire.transformers

torch.set_num_threads(1)

WORDS = 40
USUAL = {
    "per_device_train_batch_size": 3,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "num_train_epochs": 2,
    "learning_rate": 5e-3,
    "adam_epsilon": 1e-5,  # or Adam would amplify the rounding of gradients that are nearly 0
    "warmup_steps": 2,
    "weight_decay": 0.01,
    "max_grad_norm": 0.5,
    "logging_steps": 2,
    "eval_strategy": "steps",
    "eval_steps": 4,
    "save_steps": 4,
    "include_num_input_tokens_seen": "non_padding",
    "use_cpu": True,
    "disable_tqdm": True,
}


def tokenizer():
    words = {word: i for i, word in enumerate(["pad", "end", *map(str, range(2, WORDS))])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "pad"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    templates = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    return PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="pad", eos_token="end", chat_template=templates
    )


def texts(count, seed):
    """Counting sequences of many lengths, each of which has the labels of its start masked."""
    generator = torch.Generator().manual_seed(seed)
    samples = []
    for first, length in torch.randint(4, 16, (count, 2), generator=generator).tolist():
        ids = list(range(first, first + length))
        masked = 1 + first % (length - 2)
        samples.append({"input_ids": ids, "labels": [-100] * masked + ids[masked:]})
    return samples


def small_llama(kind=LlamaForCausalLM, dropout=0.0):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    tokens = {"vocab_size": WORDS, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return kind(LlamaConfig(num_hidden_layers=2, attention_dropout=dropout, **sizes, **tokens))


def lora(dropout=0.0):
    targets = ["q_proj", "v_proj", "up_proj", "down_proj"]
    return peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=dropout, target_modules=targets)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Recorder(TrainerCallback):
    """Notes the events of this process."""

    def __init__(self):
        self.events = ["begin"]  # which is not a list of numbers, and so is this worker's own

    def __getattribute__(self, name):
        if name.startswith("on_") and name != "on_prediction_step":
            return lambda args, state, *_, **__: self.events.append(f"{name} {state.global_step}")
        return super().__getattribute__(name)


class Journal(TrainerCallback):
    """Writes the logs to a file, as integrations do, and brings this worker's fault about."""

    def __init__(self, gate, fault):
        self.gate, self.fault = gate, fault

    def strike(self, moment, state):
        if self.fault == (moment, state.global_step) and state.is_world_process_zero:
            die()

    def on_step_end(self, args, state, control, **_):
        self.strike("before the log", state)
        if self.gate and self.gate.exists():
            time.sleep(0.1)

    def on_log(self, args, state, control, logs, **_):
        if state.is_world_process_zero:
            with open(os.path.join(args.output_dir, "journal"), "a") as file:
                print(json.dumps({"step": state.global_step, **logs}), file=file)


class Impatient(TrainerCallback):
    """Stops at its nth evaluation. Nothing exports its count."""

    def __init__(self, limit):
        self.limit, self.count = limit, 0

    def on_evaluate(self, args, state, control, **_):
        self.count += 1
        control.should_training_stop |= self.count == self.limit


class Prunes(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        model.lm_head.weight.data[5] = 0


class ScalesGradients:
    """A `training_step` that needs its backward pass to have happened."""

    def training_step(self, model, *arguments):
        before = model.lm_head.weight.grad
        before = 0 if before is None else before.clone()
        loss = super().training_step(model, *arguments)
        model.lm_head.weight.grad = before + 3 * (model.lm_head.weight.grad - before)
        return loss


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def ingredients(kind, dropout):
    """The arguments of a Trainer, but for `args`. 40 samples leave a short last batch and step."""
    data = {"train_dataset": texts(40, 1), "eval_dataset": texts(15, 2)}
    if kind == "classifier":
        for sample in (*data["train_dataset"], *data["eval_dataset"]):
            sample["labels"] = len(sample["input_ids"]) % 2  # which it can only memorise
        model = small_llama(LlamaForSequenceClassification, dropout)
        return {"model": model, "compute_metrics": accuracy, **data}
    model = small_llama(dropout=dropout)
    if kind == "lora":
        model = peft.get_peft_model(model, lora(dropout))
    return {"model": model, "data_collator": DataCollatorForSeq2Seq(tokenizer()), **data}


def outcome_of(trainer, output):
    weights = {name: t.float().cpu().numpy() for name, t in trainer.model.state_dict().items()}
    timed = ("runtime", "per_second", "preparation_time")
    history = [
        {name: value for name, value in entry.items() if not name.endswith(timed)}
        for entry in trainer.state.log_history
    ]
    return {
        "digest": getattr(trainer, "digest", None),
        "weights": weights,
        "history": history,
        "steps": output.global_step,
        "divisor": trainer.accelerator.gradient_accumulation_steps,
        "best": trainer.state.best_global_step,
    }


def train(
    directory,
    kind="lora",
    *,
    is_stock=False,
    dropout=0.0,
    seed=0,
    patience=None,
    evaluations=None,
    prunes=False,
    gate=None,
    fault=None,
    options=None,
    resume=None,
    **arguments,
):
    """`fault` is a moment and a step, at which this worker dies if it is the one that writes."""
    transformers.set_seed(seed) if seed is not None else torch.seed()
    multiprocessing.set_start_method("fork", force=True)  # as in a script, for its loaders
    base = transformers.Trainer if is_stock else gradwire.transformers.Trainer
    journal, recorder = Journal(gate, fault), Recorder()

    class Trainer(*([ScalesGradients] if kind == "own step" else []), base):
        def _save_optimizer_and_scheduler(self, output_dir):
            if fault == ("within a checkpoint", self.state.global_step):
                die()
            super()._save_optimizer_and_scheduler(output_dir)

    callbacks = [journal, recorder]
    callbacks += [EarlyStoppingCallback(patience)] if patience else []
    callbacks += [Impatient(evaluations)] if evaluations else []
    callbacks += [Prunes()] if prunes else []
    trainer = Trainer(
        args=TrainingArguments(str(directory), **USUAL | arguments),
        processing_class=tokenizer(),
        callbacks=callbacks,
        **ingredients(kind, dropout),
        **options or {},
    )
    output = trainer.train(resume)
    trainer.save_model()
    return outcome_of(trainer, output) | {"events": recorder.events}


def train_plainly_in_rounds(local_steps, divisor):
    """The "full" job of `train`, with its samples in order. Returns its weights and its losses.

    `divisor` is the stock Trainer's: that of transformers 5.3 divides each gradient by the
    accumulation steps once more.
    """
    transformers.set_seed(0)
    parts = ingredients("full", 0)
    model, samples = parts["model"], parts["train_dataset"]
    batches = [parts["data_collator"](samples[i : i + 3]) for i in range(0, len(samples), 3)]
    groups = [{"params": [p], "weight_decay": 0.01 * (p.dim() > 1)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, eps=1e-5)

    def take_step(step, slot):
        of_step = batches[(step - 1) % 5 * 3 :][:3]
        if slot >= len(of_step):
            return 0, 0
        tokens = sum(batch["labels"].ne(-100).sum() for batch in of_step)
        loss = model(**of_step[slot], num_items_in_batch=tokens).loss * len(of_step)
        (loss / divisor).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = 5e-3 * min((step - 1) / 2, (11 - step) / 8)
        optimizer.step()
        return loss.item(), 1

    losses = train_in_rounds(model, [optimizer], take_step, 10, 3, local_steps)
    return {k: v.numpy() for k, v in model.state_dict().items()}, [loss for loss, _ in losses]


def chat(directory, is_stock=False, is_ours_first=True, gate=None):
    """Through TRL's SFTTrainer, which makes the adapters itself."""
    import datasets
    import trl

    bases = [trl.SFTTrainer] if is_stock else [gradwire.transformers.Trainer, trl.SFTTrainer]

    class Trainer(*bases if is_ours_first else reversed(bases)):
        pass

    def prompts(count, seed):
        words = [list(map(str, sample["input_ids"])) for sample in texts(count, seed)]
        pairs = [{"prompt": " ".join(w[:2]), "completion": " " + " ".join(w[2:])} for w in words]
        return datasets.Dataset.from_list(pairs)

    transformers.set_seed(0)
    trainer = Trainer(
        model=small_llama(),
        args=trl.SFTConfig(str(directory), bf16=False, **USUAL | {"num_train_epochs": 6}),
        train_dataset=prompts(40, 1),
        eval_dataset=prompts(15, 2),
        processing_class=tokenizer(),
        peft_config=lora(),
        callbacks=[Journal(gate, None)],
    )
    return outcome_of(trainer, trainer.train())
