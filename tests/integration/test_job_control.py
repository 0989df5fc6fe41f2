"""A cluster that several jobs share, and the commands that list and control them."""

import json
import re
import signal
from contextlib import closing

import pytest
from cluster import Cluster, read_json
from jobs import Job, add_worker, command, overrides, result_of, tree, wait_until, weights_digest
from proxy import OVER_TCP, Proxy

FOREVER = {"train.steps": 10**7}
WILD = FOREVER | {"optimizer.lr": 1000, "optimizer.weight_decay": 1}


def ask(cluster, *arguments):
    outcome = command(cluster, *arguments, "--json")
    assert outcome.code == 0, outcome.stderr
    return outcome.result


def submit(cluster, job, name, settings=None):
    return ask(cluster, "submit", job.file, *overrides({"name": name, **(settings or {})}))


def await_steps(cluster, name, steps=1):
    wait_until(lambda: cluster.last_step(name) >= steps, 60)


def refusal(cluster, *arguments):
    outcome = command(cluster, *arguments)
    assert outcome.code == 2
    return outcome.stderr


def kill_coordinator(cluster):
    cluster.coordinator.kill()
    cluster.coordinator.wait()


def cells(table):
    """Each row by its headings. A cell must begin or end where its heading does."""
    top, *rows = [list(re.finditer(r"\S+( \S+)*", line)) for line in table.splitlines()]
    pairs = [list(zip(top, row, strict=False)) for row in rows]  # the last cell may be empty
    assert all(a.start() == b.start() or a.end() == b.end() for row in pairs for a, b in row), table
    return [{a.group(): b.group() for a, b in row} for row in pairs]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="module")
def digest(job):
    return job.train().result["digest"]


@pytest.fixture(scope="module")
def started():
    with Cluster() as cluster:
        cluster.add("server", "--name", "sums", "--memory", "64MiB")
        cluster.workers = [add_worker(cluster, "--name", f"w-{number}") for number in (10, 9)]
        yield cluster


@pytest.fixture
def shared(started):
    """A server and two workers, without jobs."""
    yield started
    for worker in started.workers:
        worker.send_signal(signal.SIGCONT)
    for left in ask(started, "jobs")["jobs"]:
        if left["ended_time"] is None:
            ask(started, "cancel", left["name"])
        ask(started, "delete", left["name"])


def test_lists_of_nothing_are_empty(cluster):
    assert ask(cluster, "jobs") == {"jobs": []}
    assert ask(cluster, "nodes") == {"nodes": []}
    outcome = command(cluster, "jobs")
    assert (outcome.code, outcome.stdout) == (0, "")
    assert "no jobs" in outcome.stderr


def test_jobs_nodes_and_status_show_who_does_what(job, shared):
    submit(shared, job, "first", FOREVER | {"train.slots": 1})
    submit(shared, job, "a-longer-name", {"workers.min": 2})
    await_steps(shared, "first", 5)
    listed = ask(shared, "jobs")["jobs"]
    assert [(each["name"], each["state"]) for each in listed] == [
        ("first", "running"),
        ("a-longer-name", "queued"),
    ]
    running, queued = cells(command(shared, "jobs").stdout)
    assert (running["NAME"], running["STATE"], running["WORKERS"]) == ("first", "running", "1")
    assert (queued["STEP"], queued["NOTE"]) == ("0/12", "waiting for idle workers (1 of 2)")

    wait_until(lambda: ask(shared, "nodes")["nodes"][-1]["memory_reserved"])  # with a heartbeat
    nodes = ask(shared, "nodes")["nodes"]
    assert [node["name"] for node in nodes] == ["w-9", "w-10", "sums"]
    idle, busy = sorted(nodes[:2], key=lambda node: node["slots"])
    assert (idle["state"], idle["jobs"]) == ("idle", [])
    assert (busy["state"], busy["jobs"], busy["slots"]) == ("working", ["first"], 1)
    assert 0 < nodes[2]["memory_reserved"] < nodes[2]["memory_bytes"] == 64 << 20
    rows = cells(command(shared, "nodes", "--job", "first").stdout)
    assert [(row["NAME"], row["ROLE"], row["JOBS"]) for row in rows] == [
        (busy["name"], "worker", "first"),
        ("sums", "server", "first"),
    ]
    assert "did you mean 'first'?" in refusal(shared, "nodes", "--job", "frist")

    status = ask(shared, "status", "first")
    assert status["slowest"]["worker"].startswith(busy["name"])
    assert min(status["times"]["compute_seconds"], status["times"]["exchange_seconds"]) > 0
    words = command(shared, "status", "first").stdout
    shares = re.search(r"^last step .*: (compute .*)$", words, re.MULTILINE)[1]
    assert 97 <= sum(map(int, re.findall(r"(\d+)%", shares))) <= 103
    assert re.search(f"^slowest +{busy['name']} ", words, re.MULTILINE)


def test_status_says_which_slot_and_worker_a_job_waits_for(job, shared):
    submit(shared, job, "held", FOREVER | {"workers.min": 2})
    await_steps(shared, "held")
    shared.workers[1].send_signal(signal.SIGSTOP)
    wait_until(
        lambda: re.search("waiting for .*slot .*w-9", command(shared, "status", "held").stdout)
    )


def test_status_blames_the_servers_links_when_they_are_the_limit(job, cluster, proxy):
    cluster.add("server", *proxy(bytes_per_second=3e6).options, env=OVER_TCP)
    workers = [add_worker(cluster), add_worker(cluster)]
    submit(cluster, job, "slow", FOREVER | {"workers.min": 2, "train.slots": 2})
    await_steps(cluster, "slow", 12)
    status = wait_until(lambda: (now := ask(cluster, "status", "slow")).get("hint") and now)
    assert "the servers' links are the limit" in status["hint"]
    result_bytes = status["exchange"]["bytes_sent"] / status["step"]
    assert status["times"]["network_seconds"] > result_bytes / 3e6 / 2
    assert re.search("^hint +the servers'", command(cluster, "status", "slow").stdout, re.MULTILINE)
    ask(cluster, "cancel", "slow")
    assert [worker.poll() for worker in workers] == [None, None]


def test_a_pause_frees_the_workers_survives_a_restart_and_changes_no_bit(job, shared, digest):
    long = {"train.steps": 150, "workers.min": 2}
    submit(shared, job, "undisturbed", long)
    expected = ask(shared, "wait", "undisturbed")["digest"]
    submit(shared, job, "long", long)
    follower = shared.spawn("wait", "long")
    reader = shared.spawn("logs", "long", "--follow")
    await_steps(shared, "long")
    shared.workers[0].send_signal(signal.SIGSTOP)  # so that the job cannot end meanwhile
    assert submit(shared, job, "short", {"workers.min": 2})["state"] == "queued"
    pausing = shared.spawn("pause", "long")
    wait_until(lambda: "about to pause" in command(shared, "status", "long").stdout)
    shared.workers[0].send_signal(signal.SIGCONT)
    code, paused = result_of(pausing)
    assert (code, paused["state"], paused["workers"]) == (0, "paused", 0)
    assert 0 < paused["step"] == paused["checkpoint_step"] < 150
    assert ask(shared, "wait", "short")["digest"] == digest
    shared.await_log(f"wait job=long is paused after step {paused['step']}; waiting for")
    assert "is paused" in refusal(shared, "submit", job.file, "--set", "name=long")

    kill_coordinator(shared)
    shared.start_coordinator()
    states = {each["name"]: each["state"] for each in ask(shared, "jobs")["jobs"]}
    assert states == {"undisturbed": "succeeded", "long": "paused", "short": "succeeded"}
    assert f"long is paused after step {paused['step']}" in command(shared, "pause", "long").stdout
    assert ask(shared, "resume", "long")["state"] in ("queued", "running")
    shown = [json.loads(line) for line in follower.communicate(timeout=120)[0].splitlines()]
    assert (follower.returncode, shown[-1]["digest"]) == (0, expected)
    assert [line["state"] for line in shown].count("paused") == 1

    followed = [json.loads(line) for line in reader.communicate(timeout=60)[0].splitlines()]
    assert followed == command(shared, "logs", "long", "--json").lines
    assert followed[0]["text"] == "submitted"
    assert expected in followed[-1]["text"]
    written = (shared.state / "jobs/long/metrics.jsonl").read_text().splitlines()
    losses = {line["step"]: line["loss"] for line in map(json.loads, written) if "loss" in line}
    logged = {line["step"]: line["loss"] for line in followed if "step" in line}
    assert logged.keys() >= set(range(10, 151, 10))
    assert logged == pytest.approx({step: losses[step] for step in logged})


def test_a_cancelled_job_keeps_its_checkpoint_until_it_is_deleted(job, shared):
    submit(shared, job, "doomed", FOREVER)
    waiter, watcher = shared.spawn("wait", "doomed"), shared.spawn("watch", "doomed")
    read_json(watcher)
    await_steps(shared, "doomed")
    saved = ask(shared, "checkpoint", "doomed")["checkpoint_step"]
    assert "cancel" in refusal(shared, "delete", "doomed")
    assert f"goes on after step {saved}" in command(shared, "cancel", "doomed").stdout
    for code, result in map(result_of, (waiter, watcher)):
        assert (code, result["state"]) == (1, "cancelled")
    assert ask(shared, "cancel", "doomed")["state"] == "cancelled"
    for name in ("pause", "resume"):
        assert "already been cancelled" in refusal(shared, name, "doomed")
    assert (shared.state / f"jobs/doomed/step-{saved}").is_dir()

    assert command(shared, "delete", "doomed").stdout.startswith("doomed is deleted")
    wait_until(lambda: not list(shared.state.glob("*/*doomed*")))
    for name in ("status", "logs", "watch", "pause", "resume", "cancel", "delete"):
        assert "there is no job named 'doomed'" in refusal(shared, name, "doomed")


def test_a_repeated_submit_makes_one_job_and_a_finished_one_is_not_run_again(job, shared, digest):
    racers = [job.submit(shared, settings={"workers.min": 3}) for _ in range(3)]
    assert sorted(code for code, _ in map(result_of, racers)) == [0, 2, 2]
    assert len(ask(shared, "jobs")["jobs"]) == 1
    ask(shared, "cancel", "tiny")
    for resumed_step in (0, 12):
        result = ask(shared, "submit", job.file, "--wait")
        assert (result["digest"], result["resumed_step"]) == (digest, resumed_step)
    lines = command(shared, "watch", "tiny").stdout
    assert re.search(r"^[-\d]{10} [:\d]{8} INFO +step=12 loss", lines, re.MULTILINE)
    assert re.search(f"^digest +{digest}$", lines, re.MULTILINE)
    assert "\033" not in lines


def test_a_job_that_fails_leaves_the_one_beside_it_alone(job, shared, digest):
    alone = {"train.slots": 1}
    submit(shared, job, "steady", FOREVER | alone)
    await_steps(shared, "steady")
    submit(shared, job, "wild", WILD | alone)
    submit(shared, job, "next")
    assert result_of(shared.spawn("wait", "wild"))[0] == 1
    assert ask(shared, "wait", "next")["digest"] == digest
    await_steps(shared, "steady", shared.last_step("steady") + 1)
    steady = ask(shared, "status", "steady")
    assert (steady["state"], steady["events"]) == ("running", [])
    assert "finite" in cells(command(shared, "jobs").stdout)[1]["NOTE"]
    assert command(shared, "logs", "wild", "--json").result["level"] != "info"


def test_jobs_take_turns_at_a_server_s_memory(job, cluster):
    alone = {"train.slots": 1}
    roomy = cluster.add("server")
    add_worker(cluster)
    add_worker(cluster)
    submit(cluster, job, "first", FOREVER | alone)
    needed = wait_until(lambda: ask(cluster, "nodes")["nodes"][-1]["memory_reserved"])
    cluster.add("server", "--memory", needed * 3 // 2)
    roomy.terminate()
    assert roomy.wait(60) == 0
    submit(cluster, job, "second", alone)
    wait_until(lambda: "memory" in ask(cluster, "status", "second").get("waiting_for", ""))
    await_steps(cluster, "first", cluster.last_step("first") + 1)
    assert ask(cluster, "status", "second")["step"] == 0
    ask(cluster, "pause", "first")
    assert ask(cluster, "wait", "second")["state"] == "succeeded"
    submit(cluster, job, "too-large", alone | {"model.width": 192})
    code, result = result_of(cluster.spawn("wait", "too-large"))
    assert code == 1
    assert "--memory" in result["error"]


def test_every_command_waits_for_a_coordinator_that_is_restarting(job, cluster):
    for name in ("pause", "resume", "cancel", "delete"):
        submit(cluster, job, name)
    ask(cluster, "pause", "resume")
    ask(cluster, "cancel", "delete")
    kill_coordinator(cluster)
    commands = [[name, name] for name in ("pause", "resume", "cancel", "delete")]
    commands += [["jobs"], ["nodes"], ["logs", "pause"], ["watch", "cancel"]]
    waiting = [cluster.spawn(*words, "--connect-timeout", "2m") for words in commands]
    cluster.await_log("waiting up to 2m00s", len(commands))
    cluster.start_coordinator()
    assert [code for code, _ in map(result_of, waiting)] == [0] * 7 + [1]
    states = {each["name"]: each["state"] for each in ask(cluster, "jobs")["jobs"]}
    assert states == {"pause": "paused", "resume": "queued", "cancel": "cancelled"}


@pytest.mark.parametrize("outlasts_the_transfer", [False, True])
def test_a_fetch_goes_on_after_a_restart(job, digest, tmp_path, outlasts_the_transfer):
    with closing(Proxy(allowance=100_000)) as gate, Cluster(listen=gate.options[1]) as cluster:
        cluster.add("server")
        add_worker(cluster)
        ask(cluster, "submit", job.file, "--wait")
        timeout = "1s" if outlasts_the_transfer else "2m"
        fetch = cluster.spawn(
            "fetch", "tiny", tmp_path / "back", "--coordinator", gate.address, "--timeout", timeout
        )
        gate.await_passed(100_000)
        kill_coordinator(cluster)
        gate.allow()
        if outlasts_the_transfer:
            cluster.await_log("fetch waiting up to 5m00s")
        cluster.start_coordinator()
        assert result_of(fetch)[0] == 0
        assert weights_digest(tmp_path / "back/final") == digest
        assert tree(tmp_path / "back") == tree(cluster.state / "jobs/tiny")
