"""The final/ of an elastic job loads with the model's own `from_pretrained`."""

import peft
import pytest
import torch
import transformers
from programs import needs_plain_build
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from gradwire.torch import Elastic

pytestmark = needs_plain_build

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
TOKENS = torch.arange(2, 18).view(2, 8)


def made(family, kind=AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
    return kind.from_config(AutoConfig.for_model(family, **SIZES | ids | options))


def logits_of(model):
    return model.eval()(input_ids=TOKENS, labels=TOKENS).logits


def trained(model, cluster):
    before = logits_of(model)
    optimizer = torch.optim.Adam([p for p in model.train().parameters() if p.requires_grad], 0.01)
    job = Elastic("job", model, optimizer, steps=3, slots=1)
    for _ in job.run(lambda *_: model(input_ids=TOKENS, labels=TOKENS).loss):
        optimizer.step()
    assert not torch.equal(logits_of(model), before)
    return cluster.state / "jobs/job/final"


@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        ("gpt2", AutoModelForCausalLM, {}),
        ("llama", AutoModelForCausalLM, {"intermediate_size": 32, "dtype": "bfloat16"}),
        ("mixtral", AutoModelForCausalLM, {"intermediate_size": 32, "num_key_value_heads": 1}),
        ("t5", AutoModelForSeq2SeqLM, {"d_ff": 32, "decoder_start_token_id": 0}),
        ("bert", transformers.AutoModelForMaskedLM, {"intermediate_size": 32}),
    ],
)
def test_a_mostly_frozen_model_of_transformers_loads_whole(here, cluster, family, kind, options):
    model = made(family, kind, **options)
    for parameter in list(model.parameters())[:-2]:
        parameter.requires_grad_(False)
    loaded = kind.from_pretrained(trained(model, cluster))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(logits_of(loaded), logits_of(model))


@pytest.mark.parametrize("way", ["peft", "named", "transformers"])
def test_adapters_load_onto_their_base(here, cluster, tmp_path, way):
    made("llama", intermediate_size=512).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, modules_to_save=["lm_head"])
    if way == "transformers":
        model.add_adapter(config)
    else:
        model = peft.get_peft_model(model, config, "mine" if way == "named" else "default")
    final = trained(model, cluster)
    stored = sum(path.stat().st_size for path in final.glob("*.safetensors"))
    assert stored < (tmp_path / "model.safetensors").stat().st_size / 10
    for kind in (peft.AutoPeftModelForCausalLM, AutoModelForCausalLM):
        assert torch.equal(logits_of(kind.from_pretrained(final)), logits_of(model))
