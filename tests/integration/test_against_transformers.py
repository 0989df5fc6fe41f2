import json
import math

import pytest
import reference
import torch
from reference import AWKWARD_SHAPES, assert_all_within, errors_of_one_pass
from safetensors.torch import load_file, save_file


@pytest.mark.parametrize("isa", ["portable", "avx2", "avx512"])
@pytest.mark.parametrize("shape", AWKWARD_SHAPES)
def test_the_loss_and_every_gradient(tmp_path, shape, isa):
    env = {"GRADWIRE_ISA": isa}
    assert_all_within(errors_of_one_pass(tmp_path, shape, 7, 5, "cpu", "fp32", env), 1e-4)


@pytest.mark.parametrize("limit", ["ALL", "AVX2"])  # the latter has no bf16 products
def test_bf16_gradients_are_as_close_as_bf16_allows(tmp_path, limit):
    env = {"ONEDNN_MAX_CPU_ISA": limit}
    errors = errors_of_one_pass(tmp_path, AWKWARD_SHAPES[3], 7, 5, "cpu", "bf16", env)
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


def train_with_pytorch(model, windows, schedule, clip):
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
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip or math.inf)
        optimizer.step()
        history.append(pytest.approx([loss.item(), float(norm), rate], rel=1e-4))
    return history


@pytest.mark.parametrize(
    ("shape", "schedule", "clip"),
    [
        (AWKWARD_SHAPES[0], "cosine", 0.5),
        (AWKWARD_SHAPES[2], "linear", 0),
        (AWKWARD_SHAPES[3], "constant", 2),
    ],
)
def test_ten_steps_of_adamw_through_real_processes(job, shape, schedule, clip):
    model = reference.random_model(job.directory / "model", **shape)
    before = {name: value.detach().clone() for name, value in model.named_parameters()}
    windows = fine_tuning_job(job, 7, shape["n_positions"] - 2)
    optimizer = {"lr": 1e-2, "min_lr": 1e-3, "warmup": 3, "schedule": schedule, "clip": clip}
    optimizer |= {"beta1": 0.8, "beta2": 0.95, "eps": 1e-5, "weight_decay": 0.3}
    settings = {f"optimizer.{key}": value for key, value in optimizer.items()}
    lines = job.train(settings, workers=2, servers=2).lines

    history = train_with_pytorch(model, windows, schedule, clip)
    keys = ("loss", "gradient_norm", "learning_rate")
    assert [[line[key] for key in keys] for line in lines[:10]] == history
    ours = dict(reference.load(job.output / "final").named_parameters())
    with torch.no_grad():
        errors = {
            name: reference.relative_error(ours[name] - before[name], after - before[name])
            for name, after in model.named_parameters()
        }
    assert_all_within(errors, 1e-4)


def test_a_new_model_loads_in_transformers_and_has_the_validation_loss_there(job):
    result = job.train(workers=2).result
    data = job.data.read_bytes()
    windows = reference.windows_of(data[int(len(data) * 0.9) :], 19)
    expected = reference.loss_of(reference.load(job.output / "final"), windows).item()
    assert result["val_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_new_model_starts_as_transformers_would_start_it(job):
    job.train({"optimizer.lr": 0, "train.steps": 1, "model.width": 192})
    ours = reference.load(job.output / "final")
    theirs = dict(type(ours)(ours.config).named_parameters())
    for name, value in ours.named_parameters():
        assert value.mean().item() == pytest.approx(theirs[name].mean().item(), abs=2e-3), name
        assert value.std().item() == pytest.approx(theirs[name].std().item(), rel=0.06), name


@pytest.fixture
def pretrained(job):
    reference.random_model(job.directory / "model", **AWKWARD_SHAPES[0])
    fine_tuning_job(job, 7, 11)
    return job.directory / "model"


def rewrite_weights(directory, change):
    path = directory / "model.safetensors"
    save_file(change({name: value.clone() for name, value in load_file(path).items()}), path)


def test_weights_are_found_under_the_names_that_other_tools_give_them(job, pretrained):
    expected = job.train().result["digest"]

    def rename(tensors):
        bare = {name.removeprefix("transformer."): value for name, value in tensors.items()}
        bare |= {"lm_head.weight": bare["wte.weight"].clone(), "h.0.attn.bias": torch.ones(3, 3)}
        return {f"_orig_mod.{name}": value for name, value in bare.items()}

    rewrite_weights(pretrained, rename)
    assert job.train().result["digest"] == expected


@pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16])
def test_sixteen_bit_weights_are_widened_exactly(job, pretrained, kind):
    rewrite_weights(pretrained, lambda tensors: {n: v.to(kind) for n, v in tensors.items()})
    job.train({"optimizer.lr": 0})
    stored = load_file(job.output / "final" / "model.safetensors")
    for name, value in load_file(pretrained / "model.safetensors").items():
        assert torch.equal(stored[name], value.float())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "llama"}, "model_type is llama"),
        ({"activation_function": "relu"}, "activation_function is relu"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"tie_word_embeddings": False}, "tie_word_embeddings"),
        ({"n_head": 4}, "4 heads do not divide the width of 21"),
        ({"n_layer": 3}, "lacks the tensor transformer.h.2.ln_1.weight"),
        ({"n_layer": 1}, "has no place in a GPT-2"),
        ({"n_embd": 24}, "has shape [257, 21], but config.json implies [257, 24]"),
        ({"n_embd": "wide"}, "n_embd must be a whole number"),
    ],
)
def test_a_model_that_we_would_get_wrong_is_refused_by_name(job, pretrained, change, words):
    config = pretrained / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    outcome = job.attempt()
    assert outcome.code == 2
    assert words in outcome.stderr


@pytest.mark.parametrize("kept_bytes", [0, 5, 100, -1])
def test_a_cut_weights_file_is_refused(job, pretrained, kept_bytes):
    weights = pretrained / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:kept_bytes])
    outcome = job.attempt()
    assert outcome.code == 2
    assert "cut short" in outcome.stderr


def test_a_nan_fails_the_job_and_is_traced_to_its_slot(job, pretrained):
    def poison(tensors):
        tensors["transformer.h.1.mlp.c_fc.bias"][3] = math.nan
        return tensors

    rewrite_weights(pretrained, poison)
    outcome = job.attempt(workers=2)
    assert outcome.code == 1
    assert "step 1 is not finite" in outcome.result["error"]
    assert "from slot 0 on worker-" in outcome.result["error"]
    assert not (job.output / "final").exists()
