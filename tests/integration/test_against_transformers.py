"""The arithmetic of every family, from one pass to whole jobs."""

import math

import pytest
import reference
import torch
from cluster import BUILD
from reference import (
    ALL_SHAPES,
    AUX_WEIGHT,
    AWKWARD_SHAPES,
    LLAMA_SHAPES,
    MIXTRAL_SHAPES,
    assert_all_within,
    errors_of_one_pass,
    name_of,
)

EMULATION = BUILD / "tests" / "libemulated-cuda.so"

# Where a token uses only some experts, bf16 may round it to others.
EVERY_EXPERT = MIXTRAL_SHAPES[2] | {"num_experts_per_tok": 4}


@pytest.mark.parametrize("isa", ["portable", "avx2", "avx512"])
@pytest.mark.parametrize("shape", ALL_SHAPES, ids=name_of)
def test_the_loss_and_every_gradient(tmp_path, shape, isa):
    env = {"GRADWIRE_ISA": isa}
    assert_all_within(errors_of_one_pass(tmp_path, shape, 7, 5, "cpu", "fp32", env), 1e-4)


@pytest.mark.parametrize("limit", ["ALL", "AVX2"])  # the latter has no bf16 products
@pytest.mark.parametrize(
    "shape",
    [AWKWARD_SHAPES[3], LLAMA_SHAPES[3], EVERY_EXPERT, reference.QWEN2, reference.QWEN3],
    ids=name_of,
)
def test_bf16_gradients_are_as_close_as_bf16_allows(tmp_path, shape, limit):
    env = {"ONEDNN_MAX_CPU_ISA": limit}
    errors = errors_of_one_pass(tmp_path, shape, 7, 5, "cpu", "bf16", env)
    assert_all_within(errors, 3e-2)
    assert max(errors.values()) > 1e-4, "that was not bf16"


def fine_tuning_job(job, windows, context):
    """Each step's batch is the whole data, so that the order of samples cannot matter."""
    job.data.write_bytes(job.data.read_bytes()[: windows * context + 1])
    job.file.write_text(
        f"model: {{from: model, context: {context}}}\n"
        "data: {path: text.txt}\n"
        f"train: {{steps: 10, batch: {windows}, slots: 3, micro_batch: 2, log_every: 1}}\n"
        "exchange: {codec: none}\n"
    )
    return reference.windows_of(job.data.read_bytes(), context)


SHARES_LEFT = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "constant": lambda _: 1,
}


def train_with_pytorch(model, windows, schedule, clip, micro_batch):
    matrices = [parameter for parameter in model.parameters() if parameter.dim() >= 2]
    vectors = [parameter for parameter in model.parameters() if parameter.dim() < 2]
    groups = [{"params": matrices, "weight_decay": 0.3}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.8, 0.95), eps=1e-5)
    history = []
    for step in range(1, 11):
        rate = 1e-2 * step / 3 if step <= 3 else 1e-3 + 9e-3 * SHARES_LEFT[schedule]((step - 4) / 7)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.zero_grad()
        loss = reference.loss_of(model, windows)
        aux_loss = reference.aux_loss_of(model, windows, micro_batch)
        (loss + AUX_WEIGHT * aux_loss).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip or math.inf)
        optimizer.step()
        history.append(pytest.approx([loss.item(), aux_loss.item(), float(norm), rate], rel=1e-4))
    return history


@pytest.mark.parametrize(
    ("shape", "schedule", "clip", "slots", "micro_batch"),
    [
        (AWKWARD_SHAPES[0], "cosine", 0.5, 3, 2),
        (AWKWARD_SHAPES[2], "linear", 0, 3, 2),
        (AWKWARD_SHAPES[3], "constant", 2, 3, 2),
        (LLAMA_SHAPES[0], "cosine", 0.5, 3, 2),
        (LLAMA_SHAPES[2] | {"tie_word_embeddings": True}, "linear", 0, 3, 2),
        # Only in micro-batches of one or of all is the auxiliary loss blind to the samples' order.
        (MIXTRAL_SHAPES[0], "cosine", 0.5, 3, 1),
        (MIXTRAL_SHAPES[2], "constant", 0, 1, 7),
        (reference.LLAMA3, "cosine", 0.5, 3, 2),
        (reference.MISTRAL, "cosine", 0.5, 3, 2),
        (reference.QWEN2, "cosine", 0.5, 3, 2),
        (reference.QWEN3, "cosine", 0.5, 3, 2),
    ],
    ids=name_of,
)
def test_ten_steps_of_adamw_through_real_processes(job, shape, schedule, clip, slots, micro_batch):
    assert_ten_steps_agree(job, shape, schedule, clip, slots, micro_batch)


@pytest.mark.cuda
@pytest.mark.skipif(not EMULATION.exists(), reason="the emulation was not built")
@pytest.mark.parametrize("shape", reference.LLAMA_RELATIVES[:4], ids=name_of)
def test_ten_steps_on_an_emulated_gpu(job, shape):
    env = {"GRADWIRE_CUDA_MODULE": str(EMULATION)}
    assert_ten_steps_agree(job, shape, "cosine", 0.5, 2, 4, device="cuda", env=env)


def assert_ten_steps_agree(job, shape, schedule, clip, slots, micro_batch, **options):
    model = reference.random_model(job.directory / "model", **shape)
    before = {name: value.detach().clone() for name, value in model.named_parameters()}
    windows = fine_tuning_job(job, 7, reference.positions_of(shape) - 2)
    optimizer = {"lr": 1e-2, "min_lr": 1e-3, "warmup": 3, "schedule": schedule, "clip": clip}
    optimizer |= {"beta1": 0.8, "beta2": 0.95, "eps": 1e-5, "weight_decay": 0.3}
    settings = {f"optimizer.{key}": value for key, value in optimizer.items()}
    settings |= {"train.slots": slots, "train.micro_batch": micro_batch}
    settings |= {"train.aux_weight": AUX_WEIGHT}
    lines = job.train(settings, workers=2, servers=2, **options).lines

    history = train_with_pytorch(model, windows, schedule, clip, micro_batch)
    keys = ("loss", "aux_loss", "gradient_norm", "learning_rate")
    assert [[line.get(key) or 0 for key in keys] for line in lines[:10]] == history
    ours = dict(reference.load(job.output / "final").named_parameters())
    with torch.no_grad():
        errors = {
            name: reference.relative_error(ours[name] - before[name], after - before[name])
            for name, after in model.named_parameters()
        }
    assert_all_within(errors, 1e-4)


@pytest.mark.parametrize(
    ("keys", "config"),
    [
        ({"hidden_width": 50}, {"model_type": "gpt2", "n_inner": 50}),
        (
            {"family": "llama"},
            {"intermediate_size": 128, "num_key_value_heads": 3, "tie_word_embeddings": False},
        ),
        (
            {"family": "llama", "kv_heads": 1, "tied": "true", "rope_theta": 123456789.5},
            {
                "num_key_value_heads": 1,
                "tie_word_embeddings": True,
                "rope_parameters": {"rope_type": "default", "rope_theta": 123456789.5},
            },
        ),
        (
            {"family": "mixtral", "experts": 5, "experts_per_token": 3, "hidden_width": 20},
            {"num_local_experts": 5, "num_experts_per_tok": 3, "intermediate_size": 20},
        ),
        ({"family": "mistral"}, {"model_type": "mistral", "sliding_window": None}),
        ({"family": "mistral", "window": 4}, {"sliding_window": 4}),
        ({"family": "qwen2", "tied": "true"}, {"model_type": "qwen2", "sliding_window": None}),
        ({"family": "qwen3", "head_width": 10}, {"model_type": "qwen3", "head_dim": 10}),
    ],
)
def test_a_new_model_loads_in_transformers_and_has_the_validation_loss_there(job, keys, config):
    result = job.train({f"model.{key}": value for key, value in keys.items()}, workers=2).result
    model = reference.load(job.output / "final")
    assert model.config.architectures == [type(model).__name__]
    assert {key: getattr(model.config, key) for key in config} == config
    data = job.data.read_bytes()
    windows = reference.windows_of(data[int(len(data) * 0.9) :], 19)
    expected = reference.loss_of(model, windows).item()
    assert result["val_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "llama", "mixtral", "qwen2", "qwen3"])
def test_a_new_model_starts_as_transformers_would_start_it(job, family):
    job.train({"optimizer.lr": 0, "train.steps": 1, "model.width": 192, "model.family": family})
    ours = reference.load(job.output / "final")
    theirs = dict(type(ours)(ours.config).named_parameters())
    for name, value in ours.named_parameters():
        assert value.mean().item() == pytest.approx(theirs[name].mean().item(), abs=2e-3), name
        # transformers shrinks what adds to the residual stream, by sqrt(2 * layers), only in GPT-2.
        shrunk = 2 if "o_proj" in name or "down_proj" in name else 1
        assert value.std().item() == pytest.approx(theirs[name].std().item() / shrunk, rel=0.06), (
            name
        )


def test_a_nan_fails_the_job_and_is_traced_to_its_slot(job):
    model = reference.random_model(job.directory / "model", **AWKWARD_SHAPES[0])
    model.transformer.h[1].mlp.c_fc.bias.data[3] = math.nan
    model.float().save_pretrained(job.directory / "model")
    fine_tuning_job(job, 7, 11)
    outcome = job.attempt(workers=2)
    assert outcome.code == 1
    assert "step 1 is not finite" in outcome.result["error"]
    assert "from slot 0 on worker-" in outcome.result["error"]
    assert not (job.output / "final").exists()
