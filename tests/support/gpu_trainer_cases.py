"""A Trainer script on any device, for the stock Trainer and for ours."""

import os

import peft
import torch
import transformers
from gpu_net import arrays, prepare
from jobs import wait_until
from trainer_cases import USUAL, WORDS, die, lora, outcome_of, texts, tokenizer

import gradwire.transformers


class Death(transformers.TrainerCallback):
    def __init__(self, step):
        self.is_due = lambda state: state.global_step == step

    def on_step_end(self, args, state, control, **_):
        if self.is_due(state):
            die()


def make_model(kind, dropout):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_dropout": dropout}
    tokens = {"vocab_size": WORDS, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = transformers.LlamaConfig(**sizes, **heads, **tokens)
    dtype = torch.bfloat16 if kind == "lora on bf16" else torch.float32
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="sdpa", dtype=dtype
    )
    return model if kind == "full" else peft.get_peft_model(model, lora(dropout))


def train(
    device,
    directory,
    kind,
    *,
    is_stock=False,
    dropout=0.0,
    workers=1,
    dies_at=None,
    awaits=None,
    **given,
):
    """The job waits for that many `workers`. This one joins once the file `awaits` exists."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[0]
    prepare(device)
    transformers.set_seed(0)
    model = make_model(kind, dropout)
    start = arrays(model.state_dict())
    arguments = USUAL | {"use_cpu": device == "cpu", "adam_epsilon": 1e-3, "report_to": []} | given
    trainer = (transformers.Trainer if is_stock else gradwire.transformers.Trainer)(
        model,
        transformers.TrainingArguments(str(directory), **arguments),
        transformers.DataCollatorForSeq2Seq(tokenizer()),
        train_dataset=texts(40, 1),
        eval_dataset=texts(15, 2),
        processing_class=tokenizer(),
        callbacks=[Death(dies_at)],
        **{} if is_stock else {"settings": {"workers.min": workers}},
    )
    if given.get("fp16"):  # two steps overflow. accelerate itself gives the CPU no scaler
        trainer.accelerator.scaler = torch.amp.GradScaler(device, 2.0**40, backoff_factor=2**-15)
        trainer.accelerator.native_amp = True
    if awaits:
        wait_until(awaits.exists, 90)
    output = trainer.train()
    assert model.device.type == device
    return outcome_of(trainer, output) | {"start": start}
