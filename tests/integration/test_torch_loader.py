"""An elastic job's loader: its epochs, its weights, and its independence from the workers."""

import signal
from contextlib import closing

import numpy as np
import pytest
import torch
from cluster import Cluster
from jobs import command, wait_until
from loop_cases import SAMPLES, Numbered, counting, curriculum, loading
from programs import Programs, needs_plain_build
from torch.utils.data import ChainDataset, DataLoader, WeightedRandomSampler

import gradwire

pytestmark = needs_plain_build

STEP_SIZES = (20, 20, 3)


@pytest.fixture(scope="module")
def programs():
    with Cluster("--lease", "2s") as cluster, closing(Programs(cluster, "loop_cases")) as started:
        cluster.add("server")
        started.status = lambda name: command(cluster, "status", name, "--json").result
        yield started


def test_each_sample_counts_once_in_each_epoch_whoever_dies(programs, tmp_path):
    gate, epochs = tmp_path / "gate", 40
    gate.touch()
    options = {"epochs": epochs, "gate": gate, "loader_workers": 1}
    survivor = programs.start(loading, "killed", **options)
    wait_until(lambda: programs.status("killed").get("step"), 60)
    doomed = [programs.start(loading, "killed", dies_at=step, **options) for step in (100, 111)]
    wait_until(lambda: programs.status("killed").get("workers") == 3, 60)
    gate.unlink()
    found = survivor.result()
    assert [worker.exit_code() for worker in doomed] == [-signal.SIGKILL] * 2
    shares = np.array(list(found["shares"].values())).reshape(epochs, len(STEP_SIZES), SAMPLES)
    counts = shares * np.array(STEP_SIZES)[:, None]
    np.testing.assert_allclose(counts.sum(1), 1, atol=1e-5)
    assert len({tuple(np.flatnonzero(epoch[0])) for epoch in counts}) == epochs
    assert found["digest"] == programs.start(loading, "alone", epochs=epochs).result()["digest"]


@pytest.mark.parametrize("is_persistent", [False, True])
def test_a_loaders_workers_see_a_setting_that_the_loop_changes(programs, is_persistent):
    levels = programs.start(curriculum, f"curriculum-{is_persistent}", is_persistent).result()
    assert levels == [0, 0, 0, 1, 1, 1, 2, 2]


def test_without_shuffling_the_batches_are_a_dataloaders():
    job, *_ = counting("job")
    data = [{"x": torch.full((2,), index)} for index in range(11)]
    loader = job.loader(data, 2, shuffle=False, drop_last=True)
    batches = [loader(s, slot) for s in (4, 5, 6) for slot in range(loader.batches_in(s))]
    expected = DataLoader(data, 2, drop_last=True)
    assert [batch["x"].tolist() for batch in batches] == [batch["x"].tolist() for batch in expected]
    assert (len(loader), loader.epoch_of(4), loader.ends_epoch(6)) == (3, 1, True)
    with pytest.raises(gradwire.Error, match="slot 1 has no batch in step 3"):
        loader(3, 1)


def test_a_batch_neither_reads_nor_changes_any_generator():
    def first_batches():
        job, *_ = counting("job")
        sampler = WeightedRandomSampler([1] * SAMPLES, 8, generator=torch.Generator())
        sampler.generator.seed()
        loader = job.loader(Numbered(), 4, sampler=sampler)
        torch.seed()
        before = torch.get_rng_state()
        batches = [loader(step, 0)[1].tolist() for step in (2, 1, 2)]
        assert torch.equal(torch.get_rng_state(), before)
        return batches

    batches = first_batches()
    assert batches[0] == batches[2] != batches[1]
    assert first_batches() == batches


def test_another_batch_size_is_named_when_the_job_is_run_again(here):
    def train(batch_size):
        job, optimizer, _, loss_of = counting("job", steps=2)
        job.loader(Numbered(), batch_size)
        for _ in job.run(loss_of):
            optimizer.step()

    train(5)
    with pytest.raises(gradwire.Error, match="loader 1 was 43 samples in 9 batches"):
        train(6)


def test_edited_samples_are_named_although_the_probe_does_not_read_them(here):
    def train(last):
        job, optimizer, _, loss_of = counting("job", steps=2)
        job.loader(torch.tensor([*range(39), last], dtype=torch.float32), 2, shuffle=False)
        for _ in job.run(loss_of):
            optimizer.step()

    train(39)
    train(39.001)  # as another machine might decode it
    with pytest.raises(gradwire.Error, match="loader 1's data"):
        train(0)


def test_data_that_cannot_be_divided_is_refused(here):
    job, _, _, loss_of = counting("job")
    with pytest.raises(gradwire.Error, match="can only be iterated"):
        job.loader(ChainDataset([]), 2)
    with pytest.raises(gradwire.Error, match="has no batch"):
        job.loader(Numbered(3), 4, drop_last=True)
    loaders = job.loader(Numbered(8), 2), job.loader(Numbered(6), 2)
    with pytest.raises(gradwire.Error, match="reads several loaders"):
        list(job.run(lambda *at: [loader(*at) for loader in loaders] and loss_of()))
