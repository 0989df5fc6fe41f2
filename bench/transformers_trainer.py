"""What gradwire.transformers.Trainer adds to a step on one worker, beside the stock Trainer.

The two take turns in one process. The coordinator and a server share its machine.
"""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
import time
from typing import Any

import peft
import torch
import transformers
from cluster import BUILD, ROOT, Cluster
from report import print_table

sys.path.insert(0, str(ROOT / "python"))

import gradwire.transformers

WARM_UP, VOCABULARY, LENGTH = 5, 1024, 64

# Whether it has adapters, the width, the samples in a batch, and the batches in a step.
SETTINGS = {
    "all weights, 1 slot": (False, 192, 10, 1),
    "all weights, 4 slots": (False, 128, 4, 4),
    "LoRA, 1 slot": (True, 256, 8, 1),
    "LoRA, 4 slots": (True, 128, 5, 4),
}


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.moments: dict[int, float] = {}

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self.moments[state.global_step] = time.perf_counter()


def make_model(has_adapters: bool, width: int) -> Any:
    sizes: dict[str, Any] = {"hidden_size": width, "intermediate_size": 4 * width}
    sizes |= {"vocab_size": VOCABULARY, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**sizes))  # type: ignore[no-untyped-call]
    return (
        peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
        if has_adapters
        else model
    )


def step_ms(kind: type[transformers.Trainer], setting: str, steps: int) -> float:
    """The mean, since some of the checks come only now and then."""
    has_adapters, width, batch, slots = SETTINGS[setting]
    transformers.set_seed(0)
    tokens = torch.randint(VOCABULARY, (500, LENGTH))
    clock = Clock()
    with tempfile.TemporaryDirectory(prefix="bench-") as directory:
        args = transformers.TrainingArguments(
            directory,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=slots,
            max_steps=WARM_UP + steps,
            logging_steps=10,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        data: Any = [{"input_ids": each, "labels": each} for each in tokens]
        trainer = kind(make_model(has_adapters, width), args, train_dataset=data, callbacks=[clock])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return 1e3 * (clock.moments[WARM_UP + steps] - clock.moments[WARM_UP]) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    kinds = transformers.Trainer, gradwire.transformers.Trainer
    times: dict[tuple[str, type], list[float]] = {}
    with Cluster() as cluster:
        cluster.add("server", "--threads", 1)
        os.environ["GRADWIRE_COORDINATOR"] = cluster.address
        os.environ["GRADWIRE_LIBRARY"] = str(BUILD / "lib" / "libgradwire.so")
        for _, setting, kind in itertools.product(range(options.rounds), SETTINGS, kinds):
            times.setdefault((setting, kind), []).append(step_ms(kind, setting, options.steps))
    rows = []
    for setting in SETTINGS:
        stock, ours = (statistics.median(times[setting, kind]) for kind in kinds)
        rows.append([setting, f"{stock:.1f} ms", f"{ours:.1f} ms", f"{ours / stock - 1:+.1%}"])
    print_table(["trains", "stock Trainer", "ours", "difference"], rows)


if __name__ == "__main__":
    main()
