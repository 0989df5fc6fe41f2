"""gradwire.transformers.Trainer, beside the stock Trainer and through faults."""

import json
import signal
from collections import Counter
from contextlib import closing

import numpy as np
import peft
import pytest
import torch
import transformers
from cluster import Cluster
from customized_cases import customized, twice
from jobs import command, wait_until
from programs import Programs, needs_plain_build
from torch.utils.data import ChainDataset
from trainer_cases import USUAL, chat, small_llama, texts, train, train_plainly_in_rounds

import gradwire.transformers
from gradwire.transformers import _files

pytestmark = needs_plain_build

BY_EPOCH = dict.fromkeys(("eval_strategy", "save_strategy", "logging_strategy"), "epoch")
BEST = {"load_best_model_at_end": True, "num_train_epochs": 20}


@pytest.fixture(scope="module")
def shared_cluster():
    with Cluster("--lease", "4s") as cluster:
        cluster.add("server")
        yield cluster


@pytest.fixture
def programs(shared_cluster):
    with closing(
        Programs(shared_cluster, "customized_cases", "trl.trainer.sft_trainer")
    ) as started:
        started.status = lambda name: command(shared_cluster, "status", name, "--json").result
        yield started


@pytest.fixture
def output(tmp_path):
    """Its name is the job's, and so must differ from test to test."""
    return tmp_path / f"{tmp_path.name}-{abs(hash(tmp_path))}"


def result_of(program):
    result = program.result()
    assert not isinstance(result, Exception), result
    return result


def assert_alike(ours, stock, tolerance=2e-5):
    assert (ours["steps"], ours["best"]) == (stock["steps"], stock["best"])
    assert len(ours["history"]) == len(stock["history"])
    for entry, expected in zip(ours["history"], stock["history"], strict=True):
        assert entry == pytest.approx(expected, rel=5 * tolerance)
    for name, expected in stock["weights"].items():
        np.testing.assert_allclose(ours["weights"][name], expected, atol=tolerance, err_msg=name)


def await_workers(programs, name, count):
    wait_until(lambda: programs.status(name).get("workers") == count, 90)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("lora", {"gradient_checkpointing": True, "dataloader_num_workers": 1}),
        ("full", {**BY_EPOCH, "num_train_epochs": 2.5, "lr_scheduler_type": "cosine"}),
        ("full", {"label_smoothing_factor": 0.1, "dataloader_drop_last": True, "data_seed": 7}),
        ("full", {"bf16": True, "gradient_accumulation_steps": 2, "max_steps": 6}),
        ("own step", {"max_steps": 7, "max_grad_norm": 0, "optim": "sgd"}),
        ("classifier", {**BEST, "patience": 2, "save_total_limit": 1}),
        (
            "classifier",
            {**BEST, "num_train_epochs": 4, "lr_scheduler_type": "reduce_lr_on_plateau"},
        ),
    ],
)
def test_it_computes_what_the_stock_trainer_does(programs, output, tmp_path, kind, arguments):
    started = programs.start(train, output, kind, **arguments)
    stock = result_of(programs.start(train, tmp_path / "stock", kind, is_stock=True, **arguments))
    ours = result_of(started)
    assert_alike(ours, stock, 2e-3 if "bf16" in arguments else 2e-5)
    assert ours["events"] == stock["events"]
    files, expected = (
        {p.relative_to(d) for p in d.rglob("*")} for d in (output, tmp_path / "stock")
    )
    assert {path for path in files if path.name != "gradwire_job.txt"} == expected


def test_eval_on_start_is_logged_once_before_the_first_update(programs, output, tmp_path):
    arguments = {"eval_on_start": True, "max_steps": 2, "disable_tqdm": False}
    stock = programs.start(train, tmp_path / "stock", is_stock=True, **arguments)
    assert_alike(result_of(programs.start(train, output, **arguments)), result_of(stock))


def test_the_bits_and_the_logs_are_the_same_through_kills_and_joins(programs, output, tmp_path):
    arguments = {"dropout": 0.1, "num_train_epochs": 30, "evaluations": 24, "logging_steps": 1}
    arguments |= {"dataloader_num_workers": 1, "report_to": "tensorboard"}
    alone = result_of(
        programs.start(train, tmp_path / "alone", run_name=f"a{output.name}", **arguments)
    )
    assert alone["steps"] == 96
    gate = tmp_path / "gate"

    def start(fault=None):
        return programs.start(train, output, gate=gate, fault=fault, **arguments)

    gate.touch()
    first = start(("before the log", 41))
    wait_until(lambda: programs.status(output.name).get("step"), 90)
    others = [start(("within a checkpoint", 52)) for _ in range(2)]
    await_workers(programs, output.name, 3)
    late = start()  # a spare at first, which never sees the first evaluations
    assert first.exit_code() == -signal.SIGKILL
    await_workers(programs, output.name, 3)
    gate.unlink()
    result = result_of(late)
    assert -signal.SIGKILL in [worker.exit_code() for worker in others]
    assert (result["digest"], result["history"]) == (alone["digest"], alone["history"])
    journal = list(map(json.loads, (output / "journal").open()))
    assert [entry["step"] for entry in journal] == [entry["step"] for entry in alone["history"]]
    assert [e.get("loss") for e in journal] == [e.get("loss") for e in alone["history"]]
    for step in range(4, 97, 4):
        assert (output / f"checkpoint-{step}/trainer_state.json").exists()
    values = programs.status(output.name)["values"]
    assert values["eval/loss"] == pytest.approx(alone["history"][-2]["eval_loss"], rel=1e-11)


def test_the_best_model_is_the_result_also_for_a_worker_with_another_disk(
    programs, shared_cluster, output, tmp_path
):
    arguments = {**BEST, "patience": 2, "run_name": output.name, "save_total_limit": 1}
    first = result_of(programs.start(train, output, "classifier", **arguments))
    assert first["best"] < first["steps"]
    late = result_of(programs.start(train, tmp_path / "elsewhere", "classifier", **arguments))
    np.testing.assert_equal(late["weights"], first["weights"])
    final = shared_cluster.state / "jobs" / output.name / "final"
    for directory in (final, tmp_path / "elsewhere", output / f"checkpoint-{first['best']}"):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(directory)
        np.testing.assert_equal(
            {k: t.numpy() for k, t in model.state_dict().items()}, first["weights"]
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(final)
    assert tokenizer("5 6").input_ids == [5, 6]
    assert tokenizer.chat_template["tool_use"] == "{{ tools }}"


def test_a_longer_run_goes_on_from_the_last_weights_and_not_the_best(programs, output, tmp_path):
    arguments = {**BEST, "lr_scheduler_type": "constant"}
    whole = programs.start(
        train, tmp_path / "stock", "classifier", is_stock=True, max_steps=28, **arguments
    )
    assert (
        result_of(programs.start(train, output, "classifier", max_steps=20, **arguments))["best"]
        < 20
    )
    longer = result_of(
        programs.start(train, output, "classifier", max_steps=28, resume=True, **arguments)
    )
    assert_alike(longer, result_of(whole))


def test_an_edit_is_named_and_can_be_continued(programs, output):
    result_of(programs.start(train, output, max_steps=4))
    refused = programs.start(train, output, max_steps=4, max_grad_norm=2).result()
    assert "config.max_grad_norm was 0.5, and is 2" in str(refused)
    options = {"on_change": "continue"}
    longer = result_of(
        programs.start(train, output, max_steps=10, learning_rate=0.1, options=options)
    )
    rates = [entry["learning_rate"] for entry in longer["history"] if "learning_rate" in entry]
    assert rates[2:] == pytest.approx([0.1 * (10 - done) / 8 for done in (5, 7, 9)])


def resumed(programs, cluster, output, case):
    """The result of a copy that goes on from the checkpoint of one that was killed."""
    saved = cluster.state / "jobs" / output.name / "step-4"
    assert programs.start(customized, output, case, saved=saved).exit_code() == -signal.SIGKILL
    return result_of(programs.start(customized, output, case))


def test_an_average_a_curriculum_and_unfreezing_outlast_a_kill(
    programs, shared_cluster, output, tmp_path
):
    stock = programs.start(customized, tmp_path / "stock", "callbacks", is_stock=True)
    assert_alike(resumed(programs, shared_cluster, output, "callbacks"), result_of(stock))


def test_a_batch_whose_loss_is_nan_is_logged_as_by_the_stock_trainer(programs, output, tmp_path):
    stock = programs.start(customized, tmp_path / "stock", "no labels", is_stock=True)
    assert_alike(result_of(programs.start(customized, output, "no labels")), result_of(stock))


def test_a_stop_in_on_step_begin_comes_before_that_step(programs, output, tmp_path):
    stock = programs.start(customized, tmp_path / "stock", "stop", is_stock=True)
    found, expected = result_of(programs.start(customized, output, "stop")), result_of(stock)
    for result in (found, expected):
        del result["history"][-1]  # the stock summary counts one batch that no update has used
    assert_alike(found, expected)
    assert found["steps"] == 9


def test_a_collators_own_seed_does_not_change_the_bits_after_a_kill(
    programs, shared_cluster, output
):
    alone = programs.start(customized, output.with_name(f"a{output.name}"), "seeded masks")
    found = resumed(programs, shared_cluster, output, "seeded masks")
    assert found["digest"] == result_of(alone)["digest"]


def test_a_log_of_the_leader_alone_does_not_replace_the_one_that_is_due(programs, output, tmp_path):
    workers = [programs.start(customized, output, "leader's log") for _ in range(2)]
    expected = result_of(programs.start(customized, tmp_path / "stock", "plain", is_stock=True))
    results = list(map(result_of, workers))
    assert any("memory" in entry for each in results for entry in each["history"])
    for found in results:
        history = [entry for entry in found["history"] if "memory" not in entry]
        assert_alike(found | {"history": history}, expected)


def test_what_compute_loss_logs_is_kept_for_each_steps_first_batch(programs, output, tmp_path):
    stock = programs.start(customized, tmp_path / "stock", "logging loss", is_stock=True)
    ours, theirs = (
        [entry["size"] for entry in result_of(each)["history"] if "size" in entry]
        for each in (programs.start(customized, output, "logging loss"), stock)
    )
    assert len(ours) == 12
    assert ours == pytest.approx(theirs[::3], rel=1e-4)


def test_edits_that_the_first_steps_do_not_show_are_named(programs, output):
    first = result_of(programs.start(customized, output, "own loss"))
    data, loss, same = (
        programs.start(customized, output, "own loss", **edit).result()
        for edit in ({"last_label": 3}, {"penalty": 0.25}, {})
    )
    assert "the digest of loader 1's tokens or labels" in str(data)
    assert "0.25" in str(loss)
    assert same["digest"] == first["digest"]


def test_a_second_train_needs_another_name_and_then_trains_on(programs, output, tmp_path):
    stock = programs.start(twice, tmp_path / "stock", is_stock=True)
    found = result_of(programs.start(twice, output))
    assert "set another args.run_name" in found["refusal"]
    assert_alike(found, result_of(stock))


def test_copies_of_an_unseeded_script_make_one_job(programs, output, tmp_path):
    gate = tmp_path / "gate"
    gate.touch()
    arguments = {"seed": None, "gate": gate, "num_train_epochs": 20, "save_strategy": "no"}
    workers = [programs.start(train, output, "classifier", **arguments) for _ in range(2)]
    await_workers(programs, output.name, 2)
    gate.unlink()
    first, second = map(result_of, workers)
    np.testing.assert_equal(first["weights"], second["weights"])


@pytest.mark.parametrize("is_ours_first", [True, False])
def test_sft_trainer_on_two_workers_matches_the_stock_one(
    programs, shared_cluster, output, tmp_path, is_ours_first
):
    gate = tmp_path / "gate"
    stock = result_of(programs.start(chat, tmp_path / "stock", is_stock=True))
    gate.touch()
    workers = [programs.start(chat, output, False, is_ours_first, gate) for _ in range(2)]
    await_workers(programs, output.name, 2)
    gate.unlink()
    for worker in workers:
        assert_alike(result_of(worker), stock, 1e-4)
    assert Counter(name for entry in stock["history"] for name in entry)["num_tokens"] == 15
    transformers.set_seed(0)
    final = shared_cluster.state / "jobs" / output.name / "final"
    loaded = peft.PeftModel.from_pretrained(small_llama(), final).state_dict()
    for name, expected in stock["weights"].items():
        np.testing.assert_allclose(loaded[name], expected, atol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"auto_find_batch_size": True}, "auto_find_batch_size cannot work"),
        ({"push_to_hub": True}, "push_to_hub cannot work"),
        ({"optim": "galore_adamw_layerwise"}, "optim='galore_adamw_layerwise' cannot work"),
        ({"data": ChainDataset([]), "max_steps": 2}, "train_dataset can only be iterated"),
        ({"resume": "."}, "resume_from_checkpoint is ., which this job has not written"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, arguments, words):
    data, resume = arguments.pop("data", texts(4, 0)), arguments.pop("resume", None)
    args = transformers.TrainingArguments(tmp_path, **USUAL | {"eval_strategy": "no"} | arguments)
    with pytest.raises(gradwire.Error, match=words):
        gradwire.transformers.Trainer(small_llama(), args, train_dataset=data).train(resume)


def test_save_model_leaves_equal_files_alone_and_replaces_the_others(tmp_path):
    model = small_llama()
    args = transformers.TrainingArguments(str(tmp_path), use_cpu=True)
    trainer = gradwire.transformers.Trainer(model, args)
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    trainer.save_model()
    before = {path.name: path.stat().st_ino for path in tmp_path.iterdir()}
    assert [name for name in before if "safetensors" in name] == ["model.safetensors"]
    with torch.no_grad():
        model.lm_head.weight += 1
    trainer.save_model()
    changed = [path.name for path in tmp_path.iterdir() if path.stat().st_ino != before[path.name]]
    assert changed == ["model.safetensors"]
    assert torch.equal(type(model).from_pretrained(tmp_path).lm_head.weight, model.lm_head.weight)


def test_any_run_name_or_directory_gives_a_name_of_its_own():
    def name(directory="out", run_name=None):
        return _files.job_name(transformers.TrainingArguments(directory, run_name=run_name))

    assert (name("runs/first/"), name(run_name="second")) == ("first", "second")
    odd = [name(run_name=each) for each in ("a b", "a/b", "é", "x" * 99, "x" * 100)]
    assert len(set(odd)) == 5
    assert all(each[0].isalnum() and each.isascii() and len(each) < 64 for each in odd)


def test_local_steps_follow_plain_pytorch_and_keep_the_stock_events(programs, output, tmp_path):
    stock = result_of(programs.start(train, tmp_path / "stock", "full", is_stock=True))
    ours = result_of(
        programs.start(
            train, output, "full", options={"local_steps": 4}, train_sampling_strategy="sequential"
        )
    )
    weights, losses = result_of(programs.start(train_plainly_in_rounds, 4, stock["divisor"]))
    for name, expected in weights.items():
        np.testing.assert_allclose(ours["weights"][name], expected, atol=2e-5, err_msg=name)
    logged = [entry["loss"] for entry in ours["history"] if "loss" in entry]
    assert logged == pytest.approx(np.reshape(losses, (-1, 2)).mean(1), rel=1e-4)
    same = ("step", "epoch", "learning_rate")
    assert [(set(e), *map(e.get, same)) for e in ours["history"]] == [
        (set(e), *map(e.get, same)) for e in stock["history"]
    ]
    assert (
        ours["history"][-1]["num_input_tokens_seen"]
        == stock["history"][-1]["num_input_tokens_seen"]
    )
    assert [e for e in ours["events"] if "optimizer" not in e] == [
        e for e in stock["events"] if "optimizer" not in e
    ]


def test_local_steps_give_the_same_bits_and_logs_through_a_kill(programs, output, tmp_path):
    arguments = {
        **BEST,
        "dropout": 0.1,
        "num_train_epochs": 8,
        "options": {"local_steps": 3, "codec": "int8"},
    }
    alone = result_of(
        programs.start(train, tmp_path / "alone", run_name=f"a{output.name}", **arguments)
    )
    arguments["options"] = arguments["options"] | {"settings": {"workers.min": 2}}
    doomed = [
        programs.start(train, output, fault=("before the log", 14), **arguments) for _ in range(2)
    ]
    wait_until(lambda: not all(each.process.is_alive() for each in doomed), 90)
    arguments["options"]["settings"] = {}
    doomed.append(programs.start(train, output, **arguments))
    for ours in (result_of(each) for each in doomed if each.process.is_alive()):
        assert (ours["digest"], ours["history"], ours["best"]) == (
            alone["digest"],
            alone["history"],
            alone["best"],
        )


def test_with_local_steps_a_round_is_evaluated_once_and_callbacks_may_change_weights(
    programs, output
):
    arguments = {"eval_steps": 1, "save_steps": 1, "evaluations": 2, "prunes": True}
    ours = result_of(programs.start(train, output, "full", options={"local_steps": 4}, **arguments))
    assert [entry["step"] for entry in ours["history"] if "eval_loss" in entry] == [4, 8]
    assert sorted(each.name for each in output.glob("checkpoint-*")) == [
        "checkpoint-4",
        "checkpoint-8",
    ]
    assert (ours["steps"], ours["weights"]["lm_head.weight"][5].any()) == (8, False)


@pytest.mark.parametrize("argument", ["fp16", "eval_on_start"])
def test_what_cannot_work_with_local_steps_is_refused(programs, output, argument):
    refusal = programs.start(train, output, options={"local_steps": 4}, **{argument: True}).result()
    assert f"{argument} cannot work with local_steps" in str(refusal)
