"""Published weights, which these tests download."""

import os
import sys
from pathlib import Path

import pytest
from cluster import ROOT
from jobs import gradwire

if os.environ.get("GRADWIRE_DOWNLOAD") != "1":
    pytestmark = pytest.mark.skip(reason="downloads 800 MB of weights: set GRADWIRE_DOWNLOAD=1")
else:  # these take seconds to import
    import numpy as np
    import reference
    import torch
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

CONTEXT, WINDOWS = 64, 4


@pytest.fixture(
    scope="module", params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def published(request):
    wanted = ["*.json", "*.txt", "*.jinja", "model.safetensors"]
    return Path(snapshot_download(request.param, allow_patterns=wanted, ignore_patterns=["*/*"]))


def tokens_of(directory):
    text = (ROOT / "README.md").read_text()[:3000]
    return AutoTokenizer.from_pretrained(directory)(text).input_ids[: WINDOWS * CONTEXT + 1]


def loss_in_transformers(directory):
    with torch.no_grad():
        windows = reference.windows_of(tokens_of(directory), CONTEXT)
        return reference.loss_of(reference.load(directory), windows).item()


def run(*arguments):
    outcome = gradwire(*arguments, "--json")
    assert outcome.code == 0, outcome.stderr
    return outcome.result


def test_the_loss_on_a_text_is_that_of_transformers(published, tmp_path):
    np.save(tmp_path / "tokens.npy", tokens_of(published))
    loss = run("eval", published, "--data", tmp_path / "tokens.npy", "--context", CONTEXT)["loss"]
    expected = loss_in_transformers(published)
    print(f"loss {loss:.8f}, which is {abs(loss - expected):.1e} from transformers'")
    assert loss == pytest.approx(expected, abs=1e-4)


def test_greedy_sampling_gives_what_transformers_generates(published):
    prompt = AutoTokenizer.from_pretrained(published)("A parameter server is", return_tensors="pt")
    expected = reference.load(published).generate(**prompt, max_new_tokens=12, do_sample=False)
    ids = prompt.input_ids[0].tolist()
    result = run("sample", published, f"--prompt={ids}", "--temperature=0", "--tokens=12")
    assert ids + result["tokens"] == expected[0].tolist()


def test_a_name_on_the_hub_and_a_text_give_the_text_that_transformers_generates(published):
    name = published.parents[1].name.removeprefix("models--").replace("--", "/")
    tokenizer = AutoTokenizer.from_pretrained(published)
    prompt = tokenizer("A parameter server is", return_tensors="pt")
    expected = reference.load(published).generate(**prompt, max_new_tokens=12, do_sample=False)
    env = {"GRADWIRE_PYTHON": sys.executable, "PYTHONPATH": str(ROOT / "python")}
    arguments = ["--prompt=A parameter server is", "--temperature=0", "--tokens=12"]
    assert (
        gradwire("sample", name, *arguments, env=env).stdout == tokenizer.decode(expected[0]) + "\n"
    )


def test_two_workers_fine_tune_it_and_keep_its_tokenizer(published, job):
    np.save(job.directory / "tokens.npy", tokens_of(published))
    job.file.write_text(
        f"model: {{from: '{published}', context: {CONTEXT}, dropout: 0}}\n"
        "data: {path: tokens.npy, validation: tokens.npy}\n"
        f"train: {{steps: 3, batch: {WINDOWS}, slots: 2, log_every: 1}}\n"
        "optimizer: {lr: 1e-4, schedule: constant}\n"
    )
    outcome = job.train(workers=2)
    final = job.output / "final"
    before, after = loss_in_transformers(published), loss_in_transformers(final)
    first, last = outcome.lines[0]["loss"], outcome.result["val_loss"]
    print(
        f"loss {first:.6f} to {last:.6f}; off by {abs(first - before):.1e}, {abs(last - after):.1e}"
    )
    assert outcome.result["workers"] == 2
    assert [first, last] == pytest.approx([before, after], abs=1e-4)
    assert after < before - 0.3
    for name in ("tokenizer.json", "tokenizer_config.json", "merges.txt", "generation_config.json"):
        assert (final / name).read_bytes() == (published / name).read_bytes()


def test_three_steps_at_the_default_rate_leave_its_answers_intact(published, job):
    tokenizer = AutoTokenizer.from_pretrained(published)
    if not tokenizer.chat_template:
        pytest.skip("it was not trained to answer questions")
    np.save(job.directory / "tokens.npy", tokens_of(published))
    job.file.write_text(
        f"model: {{from: '{published}', context: {CONTEXT}}}\n"
        f"data: {{path: tokens.npy}}\ntrain: {{steps: 3, batch: {WINDOWS}}}\n"
    )
    job.train()
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    arguments = [f"--prompt={prompt}", "--temperature=0", "--tokens=8"]
    answer = tokenizer.decode(run("sample", job.output / "final", *arguments)["tokens"])
    print(answer)
    assert "Paris" in answer
