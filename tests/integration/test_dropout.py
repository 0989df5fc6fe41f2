"""Dropout in whole jobs. test_against_transformers.py has its gradients."""

import json

import dropout_masks
import numpy as np
import pytest
import reference
import torch

RATES = {"attn_pdrop": 0.3, "embd_pdrop": 0.1, "resid_pdrop": 0.2}
CONTEXT, BATCH, SEED = 13, 7, 5


def fine_tune(job, rates):
    """The data is one window, so that only their masks tell the samples apart."""
    model = reference.random_model(job.directory / "model", **reference.AWKWARD_SHAPES[0] | rates)
    job.data.write_bytes(job.data.read_bytes()[: CONTEXT + 1])
    job.file.write_text(
        "model: {from: model}\ndata: {path: text.txt, validation: text.txt}\noptimizer: {lr: 0}\n"
        f"train: {{steps: 3, batch: {BATCH}, slots: 2, seed: {SEED}, log_every: 1}}\n"
    )
    return model, reference.windows_of(job.data.read_bytes(), CONTEXT).expand(BATCH, -1)


@torch.no_grad()
def losses_in_transformers(model, windows):
    losses = []
    for step in range(3):
        with dropout_masks.given_to(model, SEED, range(step * BATCH, (step + 1) * BATCH)):
            losses.append(reference.loss_of(model, windows).item())
    return pytest.approx(losses, rel=1e-5)


def losses_of(outcome):
    return [line["loss"] for line in outcome.lines[:3]]


def test_a_sample_has_its_own_masks_wherever_it_is_computed_and_validation_has_none(job):
    model, windows = fine_tune(job, RATES)
    plain = reference.loss_of(model.eval(), windows).item()
    expected = losses_in_transformers(model, windows)
    for workers, settings in [(1, {}), (3, {"train.slots": 5}), (2, {"train.micro_batch": 3})]:
        outcome = job.train(settings, workers=workers)
        assert losses_of(outcome) == expected
        assert outcome.result["val_loss"] == pytest.approx(plain, rel=1e-5)


@pytest.mark.parametrize("rate", [0, 0.4])
def test_the_job_s_rate_overrides_the_config_and_goes_into_the_output(job, rate):
    _, windows = fine_tune(job, RATES)
    outcome = job.train({"model.dropout": rate})
    config = json.loads((job.output / "final" / "config.json").read_text())
    assert [config[key] for key in RATES] == [rate] * 3
    assert losses_of(outcome) == losses_in_transformers(
        reference.load(job.output / "final"), windows
    )


def test_a_job_that_had_no_dropout_gets_none_unasked(job):
    job.train({"model.dropout": 0})
    longer = {"train.steps": 14, "model.dropout": 0.1}
    refused = job.attempt(longer, output=job.output)
    assert refused.code == 2
    assert "model.dropout was" in refused.stderr
    output = job.directory / "output-1"
    assert (
        job.train(longer, output=output, **{"on-change": "continue"}).result["resumed_step"] == 12
    )


def test_a_config_that_gains_dropout_is_noticed(job):
    fine_tune(job, {})
    job.train()
    fine_tune(job, RATES)
    refused = job.attempt({"train.steps": 4}, output=job.output)
    assert "model.dropout was not set, and is 0.3, 0.1 and 0.2" in refused.stderr


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_masks_have_their_rate_and_no_pattern(rate):
    """Each statistic is in standard deviations of independent draws. The other tests tie the
    backends to these masks."""
    size = 1024
    masks = np.stack(
        [dropout_masks.kept(0, 0, 1, i // 2, i % 2, size, size, rate) for i in range(4)]
    )
    units = (masks - (1 - rate)) / np.sqrt(rate * (1 - rate))
    for axis in (1, 2):
        assert (units.sum(axis) / np.sqrt(size)).std() == pytest.approx(1, abs=0.05)
    assert abs(units.sum((1, 2)) / size).max() < 4
    spectra = np.fft.rfft2(units)
    correlations = np.fft.irfft2(spectra[0].conj() * spectra) / size  # at every shift
    correlations[0, 0, 0] = 0
    assert abs(correlations).max() < 6
