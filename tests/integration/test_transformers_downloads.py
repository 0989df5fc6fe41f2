"""The elastic Trainer with a published model, and with the oldest transformers that it supports."""

import os
import subprocess
import sys

import pytest
from cluster import ROOT
from jobs import command, wait_until
from programs import needs_plain_build, python

pytestmark = [
    needs_plain_build,
    pytest.mark.skipif(
        os.environ.get("GRADWIRE_DOWNLOAD") != "1",
        reason="downloads 300 MB of weights and packages: set GRADWIRE_DOWNLOAD=1",
    ),
]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_two_workers_fine_tune_a_chat_model_although_one_is_killed(cluster, tmp_path):
    import peft
    import transformers

    def status():
        return command(cluster, "status", "chat-example", "--json").result

    def answer(model):
        question = [{"role": "user", "content": "Spell river."}]
        inputs = tokenizer.apply_chat_template(
            question, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)
        return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    cluster.add("server")
    first, second = (
        python(cluster, ROOT / "examples/fine-tuning/chat.py", cwd=tmp_path) for _ in "12"
    )
    wait_until(lambda: status().get("workers") == 2 and status()["step"] >= 6, 400)
    first.kill()
    errors = second.communicate(timeout=450)[1]
    assert second.returncode == 0, errors
    assert "worker_lost" in [event["kind"] for event in status()["events"]]
    final = cluster.state / "jobs/chat-example/final"
    assert sum(path.stat().st_size for path in final.glob("*.safetensors")) < 5e6
    tokenizer = transformers.AutoTokenizer.from_pretrained(final)
    assert answer(base) != "R-I-V-E-R"
    assert answer(peft.PeftModel.from_pretrained(base, final)) == "R-I-V-E-R"
    saved = tmp_path / "runs/chat-example/adapter_model.safetensors"
    assert saved.read_bytes() == (final / saved.name).read_bytes()


def test_the_trainer_works_with_the_oldest_transformers(tmp_path):
    """With the peft and TRL of its time."""
    install = [sys.executable, "-m", "pip", "install", "-q", "--target", tmp_path]
    subprocess.run([*install, "transformers==5.3.0", "datasets<5", "kernels<0.13"], check=True)
    subprocess.run([*install, "--no-deps", "peft==0.18.1", "trl==1.0.0"], check=True)  # no torch
    tests = ["-q", "-p", "no:cacheprovider", "tests/integration/test_transformers_trainer.py"]
    variables = os.environ | {"PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run([sys.executable, "-m", "pytest", *tests], cwd=ROOT, env=variables, check=True)
