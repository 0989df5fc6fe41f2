"""Teaches a small chat model to spell, with LoRA. Start any number of these, and kill some."""

import random

import datasets
import peft
import transformers
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

import gradwire.transformers

WORDS = "apple bridge cloud dance eagle forest garden house island lemon music night river stone"


class Trainer(gradwire.transformers.Trainer, SFTTrainer):
    pass


def conversation(word: str) -> dict[str, list[dict[str, str]]]:
    return {
        "prompt": [{"role": "user", "content": f"Spell {word}."}],
        "completion": [{"role": "assistant", "content": "-".join(word.upper())}],
    }


transformers.set_seed(0)
words = random.choices(WORDS.split(), k=96)
trainer = Trainer(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    SFTConfig(
        output_dir="runs/chat-example",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        learning_rate=2e-3,
        logging_steps=2,
        bf16=False,
    ),
    train_dataset=datasets.Dataset.from_list([conversation(word) for word in words]),
    peft_config=peft.LoraConfig(task_type=peft.TaskType.CAUSAL_LM, lora_dropout=0.05),
)
trainer.train()
trainer.save_model()
