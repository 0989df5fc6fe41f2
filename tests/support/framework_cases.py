"""Trains with Lightning, accelerate and Hugging Face's Trainer, without Gradwire and with it.

Under torchrun, `framework_cases.py DIRECTORY` runs every case, and each rank writes what it found.
"""

import json
import os
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import accelerate
import lightning
import pytorch_lightning
import torch
import torch.distributed as dist
import transformers
from ddp_cases import refusal_of
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

import gradwire.lightning
import gradwire.torch
import gradwire.transformers

# Each rank has 10 batches in an epoch, which make 4 updates of up to 3 batches.
SAMPLES, BATCH, ACCUMULATION, EPOCHS = 40, 2, 3, 2


def tokens():
    return torch.randint(23, (SAMPLES, 6), generator=torch.Generator().manual_seed(1))


def make_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(23, 8), nn.Linear(8, 9), nn.Tanh(), nn.Linear(9, 23))


def loss_of(net, batch):
    return nn.functional.cross_entropy(net(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def weights(model):
    whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    return torch.cat([each.detach().flatten() for each in whole]).tolist()


def lightning_module(package, is_sharded=False, fails=False):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = make_net()

        def configure_model(self):
            if is_sharded and not isinstance(self.net, FSDPModule):
                mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("machine", "shard"))
                fully_shard(self.net, mesh=mesh)

        def training_step(self, batch):
            if fails and self.global_step == 1:
                raise ValueError("bad batch")
            return loss_of(self.net, batch)

        def validation_step(self, batch):
            self.log("loss", loss_of(self.net, batch), sync_dist=True)

        test_step = validation_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.2, momentum=0.5)

    return Module()


def lightning_trainer(package, job, **options):
    world = int(os.environ.get("WORLD_SIZE", 1))
    return package.Trainer(
        accelerator="cpu",
        devices=world,
        max_epochs=EPOCHS,
        accumulate_grad_batches=ACCUMULATION,
        callbacks=[gradwire.lightning.Callback(job)] if job else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def with_lightning(job, package=lightning, is_sharded=False):
    """It fits, validates, fits for one more epoch, and tests."""
    module, loader = lightning_module(package, is_sharded), DataLoader(tokens(), BATCH)
    start = weights(module)
    if is_sharded:
        strategy = lightning.pytorch.strategies.ModelParallelStrategy(2, 1)
        trainer = lightning_trainer(package, job, strategy=strategy)
    else:
        trainer = lightning_trainer(package, job, gradient_clip_val=0.3)
    trainer.fit(module, loader, loader)
    losses = trainer.validate(module, loader, verbose=False)
    trainer.fit_loop.max_epochs += 1
    trainer.fit(module, loader, loader)
    losses += trainer.test(module, loader, verbose=False)
    return {"start": start, "weights": weights(module), "losses": [x["loss"] for x in losses]}


def with_pytorch_lightning(job):
    return with_lightning(job, pytorch_lightning)


def with_lightning_and_fsdp(job):
    return with_lightning(job, is_sharded=True)


def with_accelerate(job):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION)
    model = make_net()
    start = weights(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(tokens(), BATCH))
    hook = job and gradwire.torch.register(model, job)
    losses = []
    for _ in range(EPOCHS):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.3)
                optimizer.step()
                optimizer.zero_grad()
        with torch.no_grad():
            losses.append(loss_of(model, tokens()).item())
    if hook:
        hook.close()
    return {"start": start, "weights": weights(model), "losses": losses}


def with_trainer(job, is_prepared_first=False):
    """Twice, it trains with an evaluation before and after each epoch, and evaluates."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=23, n_positions=6, n_embd=8, n_layer=1, n_head=2)
    config.bos_token_id = config.eos_token_id = 0
    model = transformers.GPT2LMHeadModel(config)
    start = weights(model)
    data = [{"input_ids": row, "labels": row.where(row > 5, -100)} for row in tokens()]
    with tempfile.TemporaryDirectory() as directory:
        arguments = transformers.TrainingArguments(
            directory,
            use_cpu=True,
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=ACCUMULATION,
            num_train_epochs=EPOCHS,
            optim="sgd",
            learning_rate=0.1,
            eval_strategy="epoch",
            eval_on_start=True,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
        if job:
            gradwire.transformers.register(trainer, job)
        if is_prepared_first:  # as evaluate() does, after which train() does not wrap the model
            trainer.accelerator.prepare_model(model, evaluation_mode=True)
        losses = []
        for _ in range(2):
            trainer.train()
            losses.append(trainer.evaluate()["eval_loss"])
    return {"start": start, "weights": weights(model), "losses": losses}


CASES = {
    "lightning": with_lightning,
    "pytorch_lightning": with_pytorch_lightning,
    "lightning-fsdp": with_lightning_and_fsdp,
    "accelerate": with_accelerate,
    "trainer": with_trainer,
}


def fail_in_lightning():
    trainer = lightning_trainer(lightning, "failing")
    try:
        trainer.fit(lightning_module(lightning, fails=True), DataLoader(tokens(), BATCH))
    except ValueError as error:
        return str(error)


def fit_without_ddp():
    strategy = lightning.pytorch.strategies.SingleDeviceStrategy()
    trainer = lightning_trainer(lightning, "bare", strategy=strategy)
    trainer.fit(lightning_module(lightning), DataLoader(tokens(), BATCH))


def as_a_single_process(name):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = CASES[name](name)
    return CASES[name](None), found, [str(each.message) for each in caught]


def without_the_launcher():
    """As if `python` had started the script. It saves a second import of the frameworks."""
    with mock.patch.dict(os.environ):
        for name in list(os.environ):
            if name.startswith(("TORCHELASTIC_", "GRADWIRE_")) or name.endswith(("RANK", "_SIZE")):
                del os.environ[name]
        found = {name: as_a_single_process(name) for name in ("lightning", "accelerate", "trainer")}
    accelerate.state.AcceleratorState._reset_state(True)
    return found


def misspell(function, *arguments):
    try:
        function(*arguments, codex="int8")
    except TypeError as error:
        return str(error)


if __name__ == "__main__":
    results = {
        "alone": without_the_launcher(),
        "no group": refusal_of(gradwire.torch.register, make_net(), "job"),
        "misspelt": [
            misspell(gradwire.lightning.Callback, "job"),
            misspell(gradwire.transformers.register, None, "job"),
        ],
    }
    results |= {name: [case(None), case(name)] for name, case in CASES.items()}
    results["failure"] = fail_in_lightning()
    results["without DDP"] = refusal_of(fit_without_ddp)
    results["unwrapped"] = refusal_of(with_trainer, "unwrapped", True)
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
