"""A job's digest follows from its settings, and from nothing else."""

import hashlib

import pytest

ARRANGEMENTS = [
    # workers, servers, threads, settings
    (1, 1, 1, {}),
    (2, 2, 2, {"exchange.bucket": "1KiB", "exchange.in_flight": 1}),
    (3, 3, 1, {"exchange.bucket": "10000", "data.prefetch": 0, "exchange.connections": 3}),
    (4, 1, 2, {"exchange.bucket": "1GiB", "train.eval_every": 5}),
    (5, 2, 1, {"exchange.bucket": "64KiB", "exchange.in_flight": 64}),  # one is a spare
]


def summary(outcome):
    return tuple(outcome.result[key] for key in ("digest", "loss", "val_loss", "gradient_norm"))


@pytest.mark.parametrize("codec", ["none", "bf16", "fp16", "int8", "int4"])
def test_workers_servers_threads_and_buckets_change_no_bit(job, codec):
    results = {
        summary(job.train({"exchange.codec": codec, **more}, workers=w, servers=s, threads=t))
        for w, s, t, more in ARRANGEMENTS
    }
    assert len(results) == 1


def test_topk_keeps_a_residual_for_each_slot_wherever_that_is(job):
    topk = {"exchange.codec": "topk", "exchange.ratio": 0.05}
    alone, spread = job.train(topk), job.train(topk, workers=4, servers=2)
    assert summary(alone) == summary(spread) != summary(job.train(topk | {"exchange.ratio": 0.1}))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_threads_change_no_bit_of_a_model_with_several_tiles(job, precision):
    large = {
        **{"model.width": 264, "model.context": 150, "model.layers": 1},
        **{"train.steps": 2, "train.batch": 9, "train.slots": 1, "train.micro_batch": 5},
        "train.precision": precision,
    }
    assert len({summary(job.train(large, threads=threads)) for threads in (1, 2, 3)}) == 1


def test_recomputing_activations_saves_memory_and_changes_no_bit_even_from_a_checkpoint_on(job):
    deep = {"model.layers": 6, "model.dropout": 0.1, "train.batch": 40, "train.slots": 1}
    deep |= {"optimizer.schedule": "constant"}
    kept = job.train(deep | {"train.steps": 4})
    job.train(deep | {"train.steps": 2})
    recomputed = job.train(deep | {"train.steps": 4, "train.recompute": "true"}, output=job.output)
    assert recomputed.result["resumed_step"] == 2
    assert summary(recomputed) == summary(kept)
    assert recomputed.result["memory"]["peak"] < kept.result["memory"]["peak"] / 2


def test_what_should_change_the_digest_does(job):
    changes = [{}, {"train.seed": 8}, {"train.slots": 2}, {"exchange.codec": "none"}]
    assert len({job.train(change).result["digest"] for change in changes}) == len(changes)


def test_the_digest_is_the_sha256_of_the_stored_weights(job):
    digest = job.train().result["digest"]
    stored = (job.output / "final" / "model.safetensors").read_bytes()
    header_bytes = int.from_bytes(stored[:8], "little")
    assert digest == hashlib.sha256(stored[8 + header_bytes :]).hexdigest()


def test_servers_on_other_instruction_sets_and_threads_give_the_same_digest(job, cluster):
    cluster.add("server", "--threads", 1, env={"GRADWIRE_ISA": "portable"})
    cluster.add("server", "--threads", 4, "--weight", 2.5, env={"GRADWIRE_ISA": "avx2"})
    for _ in range(2):
        cluster.add("worker", "--device", "cpu")
    output, _ = job.submit(cluster, "--wait").communicate(timeout=120)
    assert job.train().result["digest"] in output


def test_replicas_on_different_instruction_sets_stay_identical(job, cluster):
    """The job succeeds only if all its workers end with one digest."""
    cluster.add("server")
    for isa in ("portable", "avx2", "avx512"):
        cluster.add("worker", "--device", "cpu", env={"GRADWIRE_ISA": isa})
    submitted = job.submit(cluster, "--wait")
    output, _ = submitted.communicate(timeout=120)
    assert submitted.returncode == 0, output
    assert '"workers": 3' in output
