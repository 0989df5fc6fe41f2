"""Model directories as transformers and other tools leave them: read, refused, and run."""

import json
import shutil

import numpy as np
import pytest
import reference
import torch
from jobs import add_worker, gradwire, result_of
from safetensors.torch import load_file, save_file

SHAPES = {
    "gpt2": reference.AWKWARD_SHAPES[0],
    "llama": reference.LLAMA_SHAPES[0],
    "tied": reference.LLAMA_SHAPES[0] | {"tie_word_embeddings": True},
    "mixtral": reference.MIXTRAL_SHAPES[0],
    "mistral": reference.MISTRAL | {"max_position_embeddings": 13},
    "qwen2": reference.QWEN2,
    "qwen3": reference.QWEN3 | {"head_dim": 128},
}
FAMILIES = ["gpt2", "llama", "mixtral"]
INDEX = "model.safetensors.index.json"
ABSENT = object()


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, shape in SHAPES.items():
        reference.random_model(root / name, **shape)
    return root


class Directory:
    """A copy of a small model, with tokens to evaluate it on and a job that starts from it."""

    def __init__(self, job, original):
        self.path = job.directory / "model"
        self.data = job.directory / "tokens.npy"
        shutil.copytree(original, self.path)
        np.save(self.data, np.random.default_rng(0).integers(257, size=100))
        job.file.write_text(
            "name: tuned\nmodel: {from: model}\ndata: {path: tokens.npy}\n"
            "train: {steps: 2, batch: 4, slots: 2}\n"
        )

    def evaluate(self, *flags):
        return gradwire("eval", self.path, "--data", self.data, "--device=cpu", "--json", *flags)

    def loss(self, *flags):
        outcome = self.evaluate(*flags)
        assert outcome.code == 0, outcome.stderr
        return outcome.result["loss"]

    def loss_in_transformers(self, context=13):
        windows = reference.windows_of(np.load(self.data), context)
        return pytest.approx(reference.loss_of(reference.load(self.path), windows).item(), rel=1e-6)

    def refusal(self, *flags):
        outcome = self.evaluate(*flags)
        assert outcome.code == 2, outcome.stderr
        return outcome.stderr

    def configure(self, change, name="config.json"):
        config = json.loads((self.path / name).read_text()) | change
        kept = {key: value for key, value in config.items() if value is not ABSENT}
        (self.path / name).write_text(json.dumps(kept))

    def rewrite_weights(self, change):
        path = self.path / "model.safetensors"
        save_file(change({name: value.clone() for name, value in load_file(path).items()}), path)

    def save_again(self, kind=torch.float32, **options):
        model = reference.load(self.path).to(kind)
        shutil.rmtree(self.path)
        model.save_pretrained(self.path, **options)

    def weight_map(self):
        return json.loads((self.path / INDEX).read_text())["weight_map"]


@pytest.fixture
def directory(job, originals):
    return lambda name: Directory(job, originals / name)


@pytest.mark.parametrize("kind", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", FAMILIES)
def test_shards_of_any_float_type_are_widened_exactly(job, directory, family, kind):
    model = directory(family)
    model.save_again(kind, max_shard_size="10KB")
    shards = set(model.weight_map().values())
    assert len(shards) > 2
    job.train({"optimizer.lr": 0})
    stored = load_file(job.output / "final" / "model.safetensors")
    for shard in shards:
        for name, value in load_file(model.path / shard).items():
            assert value.dtype == kind
            assert torch.equal(stored.pop(name), value.float())
    assert not stored
    assert json.loads((job.output / "final" / "config.json").read_text())["dtype"] == "float32"


def test_a_snapshot_of_links_reaches_a_cluster_and_its_tokenizer_the_output(
    job, directory, cluster
):
    model = directory("llama")
    expected = job.train().result["digest"]
    model.save_again(max_shard_size="20KB")
    companions = {"tokenizer.json": b"{}", "tokenizer.model": b"\0\xff", "merges.txt": b""}
    companions["generation_config.json"] = (model.path / "generation_config.json").read_bytes()
    companions["additional_chat_templates/tool_use.jinja"] = b"{{ tools }}"
    (model.path / "additional_chat_templates").mkdir()
    for name, content in (companions | {"README.md": b"not ours"}).items():
        (model.path / name).write_bytes(content)
    model.path.rename(job.directory / "blobs")
    model.path.mkdir()
    for blob in (job.directory / "blobs").iterdir():
        (model.path / blob.name).symlink_to(f"../blobs/{blob.name}")

    cluster.add("server")
    add_worker(cluster)
    code, result = result_of(job.submit(cluster, "--wait"))
    assert (code, result["digest"]) == (0, expected)
    assert result_of(cluster.spawn("fetch", "tuned", job.directory / "fetched"))[0] == 0
    final = job.directory / "fetched" / "final"
    assert {name: (final / name).read_bytes() for name in companions} == companions
    assert not (final / "README.md").exists()

    (job.directory / "blobs" / "tokenizer.json").unlink()
    assert "tokenizer.json: No such file" in model.refusal()


def as_other_tools_name_gpt2(tensors):
    bare = {name.removeprefix("transformer."): value for name, value in tensors.items()}
    bare |= {"lm_head.weight": bare["wte.weight"].clone(), "h.0.attn.bias": torch.ones(3, 3)}
    return {f"_orig_mod.{name}": value for name, value in bare.items()}


def with_rotary_buffers(tensors):
    return tensors | {"model.layers.1.self_attn.rotary_emb.inv_freq": torch.ones(3)}


def with_only_the_head(tensors):
    return {name.replace("model.embed_tokens", "lm_head"): value for name, value in tensors.items()}


def with_both_tied_names(tensors):
    return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}


def as_a_bare_model(tensors):
    return {name.removeprefix("model."): value for name, value in tensors.items()}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gpt2", as_other_tools_name_gpt2),
        ("llama", with_rotary_buffers),
        ("tied", with_only_the_head),
        ("tied", with_both_tied_names),
        ("tied", as_a_bare_model),
    ],
)
def test_weights_are_found_under_the_names_that_other_tools_give_them(directory, name, change):
    model = directory(name)
    expected = model.loss_in_transformers()
    model.rewrite_weights(change)
    assert model.loss() == expected


def test_experts_may_be_stacked_as_transformers_has_them_in_memory(directory):
    model = directory("mixtral")
    expected = model.loss_in_transformers()
    model.save_again(save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(model.path / "model.safetensors")
    assert model.loss() == expected
    model.configure({"intermediate_size": 46})
    assert "gate_up_proj has shape [23, 36], but config.json implies [46, 36]" in model.refusal()


OLD_SPELLING = {"rope_parameters": ABSENT, "dtype": ABSENT, "torch_dtype": "float32"}
NOTHING_OPTIONAL = dict.fromkeys(
    ["rope_parameters", "rms_norm_eps", "head_dim", "hidden_act", "tie_word_embeddings"], ABSENT
)
LLAMA3 = reference.LLAMA3_ROPE | {"original_max_position_embeddings": 12}
NO_TYPES = {"layer_types": ABSENT}
SECOND_SLIDES = {"layer_types": ["full_attention", "sliding_attention"]}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("llama", OLD_SPELLING | {"rope_scaling": LLAMA3}),
        ("llama", {"rope_parameters": LLAMA3, "original_max_position_embeddings": 7}),
        ("llama", OLD_SPELLING | {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("llama", {"sliding_window": 3}),
        ("mixtral", {"sliding_window": 3}),
        ("gpt2", {"attn_pdrop": 0.5, "embd_pdrop": 0.5, "resid_pdrop": 0.5}),  # not in evaluation
        ("mistral", {"sliding_window": None}),
        ("mistral", NOTHING_OPTIONAL | {"sliding_window": ABSENT}),
        ("qwen2", NO_TYPES | {"sliding_window": 3, "max_window_layers": 0}),
        ("qwen2", NO_TYPES | reference.SLIDING),
        ("qwen2", NO_TYPES | reference.SLIDING | {"max_window_layers": 0}),
        ("qwen3", SECOND_SLIDES | reference.SLIDING | {"max_window_layers": 2}),
        ("qwen3", NO_TYPES | NOTHING_OPTIONAL),
        ("llama", OLD_SPELLING | {"rope_theta": 50, "rope_scaling": None}),
        ("llama", {"rope_theta": 50, "rope_parameters": {"rope_theta": 7.5}}),
        ("llama", {"rope_theta": 50, "rope_parameters": {"rope_type": "default"}}),
        ("llama", NOTHING_OPTIONAL),
        ("mixtral", NOTHING_OPTIONAL | {"num_experts_per_tok": ABSENT}),
        ("mixtral", OLD_SPELLING | {"rope_theta": 50.0, "sliding_window": 13}),
        ("gpt2", {"n_head": ABSENT, "num_attention_heads": 7}),
    ],
)
def test_a_config_means_what_it_means_to_transformers(directory, name, change):
    model = directory(name)
    model.configure(change)
    assert model.loss() == model.loss_in_transformers()


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("gpt2", {"model_type": "gemma"}, "model_type is gemma"),
        ("gpt2", {"activation_function": "relu"}, "activation_function is relu"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("gpt2", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("gpt2", {"resid_pdrop": 1}, "resid_pdrop must be a number from 0 to below 1"),
        ("llama", {"attention_dropout": "0.1"}, "attention_dropout must be a number"),
        ("gpt2", {"n_head": 4}, "4 heads do not divide the width of 21"),
        ("gpt2", {"n_layer": 3}, "lacks the tensor transformer.h.2.ln_1.weight"),
        ("gpt2", {"n_layer": 1}, "transformer.h.1.attn.c_attn.bias has no place"),
        ("gpt2", {"n_embd": 24}, "has shape [257, 21], but config.json implies [257, 24]"),
        ("gpt2", {"n_embd": "wide"}, "n_embd must be a whole number"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ("llama", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act is gelu"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"pad_token_id": "<pad>"}, "pad_token_id must be a token's id"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"rope_scaling": {"type": "yarn"}}, "rope_scaling is of type yarn"),
        ("llama", {"rope_parameters": {"rope_type": "llama3"}}, "rope_parameters: factor must be"),
        ("llama", {"rope_scaling": LLAMA3 | {"high_freq_factor": 0.1}}, "high_freq_factor must be"),
        ("llama", {"rope_parameters": {"factor": 2}}, "rope_parameters.factor"),
        ("llama", {"rope_parameters": {"rope_theta": "high"}}, "rope_theta must be a number"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"num_key_value_heads": 4}, "do not divide"),
        ("llama", {"head_dim": 7}, "even"),
        ("llama", {"tie_word_embeddings": True}, "lm_head.weight differs from the token table"),
        ("tied", {"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ("mistral", {"sliding_window": 0}, "sliding_window must be a whole number"),
        ("mistral", SECOND_SLIDES, "layer_types is implemented only for"),
        ("qwen2", SECOND_SLIDES, "with use_sliding_window"),
        ("qwen2", {"layer_types": ["full_attention"]}, "layer_types must list 2 layers"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("mixtral", {"router_jitter_noise": 0.01}, "router_jitter_noise"),
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok must be a whole number"),
    ],
)
def test_a_model_that_we_would_get_wrong_is_refused_by_name(directory, name, change, words):
    model = directory(name)
    model.configure(change)
    assert words in model.refusal()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"sliding_window": 9}, "model.window was not set, and is 9"),
        ({"pad_token_id": 0}, "model.pad_token was none, and is 0"),
        ({"rope_parameters": LLAMA3 | {"rope_theta": 1e6}}, "rope_factor was not set, and is 8"),
    ],
)
def test_a_config_that_gains_an_option_makes_another_job(job, directory, change, words):
    model = directory("mixtral")
    job.train()
    model.configure(change)
    assert words in job.attempt({"train.steps": 4}, output=job.output).stderr


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(36)}, "q_proj.bias has no place"),
        ({"model.norm.weight": torch.ones(36, dtype=torch.int8)}, "norm.weight is of type I8"),
        ({"norm.weight": torch.ones(36)}, "a tensor is there twice"),
    ],
)
def test_a_tensor_that_we_would_get_wrong_is_refused_by_name(directory, extra, words):
    model = directory("llama")
    model.rewrite_weights(lambda tensors: tensors | extra)
    assert words in model.refusal()


@pytest.mark.parametrize("kept_bytes", [0, 5, 100, -1])
def test_a_cut_weights_file_is_refused(directory, kept_bytes):
    model = directory("gpt2")
    weights = model.path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:kept_bytes])
    assert "cut short" in model.refusal()


@pytest.mark.parametrize(
    ("offsets", "words"),
    [([0, 4], "overlaps another"), ([8, 12], "b follows a gap"), ([4, 8], "last 4 bytes")],
)
def test_tensors_must_cover_their_file_exactly(directory, offsets, words):
    model = directory("gpt2")
    places = {"b": offsets, "a": [0, 4]}
    tensors = {n: {"dtype": "F32", "shape": [1], "data_offsets": at} for n, at in places.items()}
    header = json.dumps(tensors).encode()
    content = len(header).to_bytes(8, "little") + header + bytes(12)
    (model.path / "model.safetensors").write_bytes(content)
    assert words in model.refusal()


def test_weights_in_other_formats_are_refused_by_name(directory):
    model = directory("llama")
    (model.path / "model.safetensors").unlink()
    assert f"has neither model.safetensors nor {INDEX}" in model.refusal()
    (model.path / "pytorch_model.bin").touch()
    assert "pytorch_model.bin: only safetensors" in model.refusal()
    (model.path / "adapter_config.json").touch()
    assert "adapters are not implemented" in model.refusal()


def test_an_index_names_only_files_that_lie_beside_it(job, directory):
    model = directory("llama")
    model.save_again(max_shard_size="20KB")
    names = model.weight_map()
    moved = names["lm_head.weight"]
    (model.path / moved).rename(job.directory / moved)
    assert f"{moved}: No such file" in model.refusal()
    for outside in (f"../{moved}", str(job.directory / moved), "..", "", 7):
        changed = {name: outside if file == moved else file for name, file in names.items()}
        model.configure({"weight_map": changed}, INDEX)
        assert "not the name of a file beside the index" in model.refusal()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"kv_heads": 1}, "model.kv_heads: model.family is gpt2"),
        ({"tied": "true"}, "model.tied: model.family is gpt2"),
        ({"family": "llama", "experts": 4}, "model.experts: model.family is llama"),
        ({"family": "llama", "kv_heads": 2}, "model.kv_heads: 2 do not divide the 3 heads"),
        ({"family": "llama", "width": 45}, "model.heads: rotary positions need heads of an even"),
        ({"family": "qwen2", "window": 4}, "model.window: model.family is qwen2"),
        ({"family": "qwen3", "head_width": 7}, "model.head_width: rotary positions need heads of"),
        ({"family": "mixtral", "experts": 1}, "model.experts_per_token: 2 is more than"),
    ],
)
def test_a_key_that_does_not_fit_the_family_is_refused(job, settings, words):
    outcome = job.attempt({f"model.{key}": value for key, value in settings.items()})
    assert outcome.code == 2
    assert words in outcome.stderr


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("model.rope_theta", 5, "model.from decides this"),
        ("model.hidden_width", 53, "model.from decides this"),
        ("model.family", "mixtral", "model.from is a model of another family"),
        ("model.context", 14, "14 is more than the 13 positions"),
    ],
)
def test_a_key_that_contradicts_the_directory_is_refused(job, directory, key, value, words):
    directory("llama")
    outcome = job.attempt({key: value})
    assert outcome.code == 2
    assert f"{key}: {words}" in outcome.stderr
