"""The workers of a host add their slots up, send one partial sum, and share one copy of the result.

GRADWIRE_HOST makes several hosts of this machine. The servers keep its own name, so that all
workers' links lead elsewhere.
"""

import os

import pytest
from cluster import last_json
from jobs import add_worker, command, result_of, wait_until

IS_SANITIZED = "ASAN_OPTIONS" in os.environ  # and so too slow for every combination
STATELESS = ["int8"] if IS_SANITIZED else ["none", "bf16", "fp16", "int8", "int4"]
EIGHT = {"train.batch": 19, "train.slots": 8}


def on(host):
    return {"env": {"GRADWIRE_HOST": f"host-{host}"}}


def start(cluster, hosts, *options):
    """Each letter is a worker on the host of that name."""
    for threads in (1, 3):
        cluster.add("server", "--threads", threads)
    return [add_worker(cluster, *options, **on(host)) for host in hosts]


def finish(submitted):
    code, result = result_of(submitted)
    assert code == 0, result
    return result


def events(cluster, name="tiny"):
    """Without those that the speeds of a busy machine may cause."""
    found = command(cluster, "status", name, "--json").result["events"]
    return [each for each in found if not each["kind"].endswith(("_slow", "_dealt"))]


@pytest.fixture(scope="module")
def digests():
    """Of jobs in which every slot reaches the servers alone, by their settings."""
    return {}


def digest_of_slots_apart(digests, job, settings):
    key = str(settings)
    if key not in digests:
        digests[key] = job.train(settings, workers=settings["train.slots"]).result["digest"]
    return digests[key]


@pytest.mark.parametrize("hosts", ["a", "aaaaaaaa", "aab", "abbbcdd", "abcdabcd"])
def test_hosts_and_workers_change_no_bit(cluster, job, digests, hosts):
    start(cluster, hosts)
    for codec in STATELESS:
        settings = EIGHT | {"exchange.codec": codec}
        more = {"name": codec, "workers.min": len(hosts)}
        result = finish(job.submit(cluster, "--wait", settings=settings | more))
        assert result["digest"] == digest_of_slots_apart(digests, job, settings), codec
        assert events(cluster, codec) == []


@pytest.mark.parametrize("codec", STATELESS)
def test_the_worker_that_sums_may_die_like_any_other(cluster, job, codec):
    settings = {"train.batch": 7, "train.slots": 7, "train.steps": 200, "exchange.codec": codec}
    workers = start(cluster, "aaabb")
    submitted = job.submit(cluster, "--wait", settings=settings)
    for step, victim in ((5, 0), (15, 4), (25, 1)):  # a summer, a neighbour, and the next summer
        wait_until(lambda step=step: cluster.last_step("tiny") >= step, 60)
        workers[victim].kill()
    assert finish(submitted)["digest"] == job.train(settings).result["digest"]
    assert [event["kind"] for event in events(cluster)] == ["worker_lost"] * 3


def test_a_worker_sends_little_more_for_eight_slots_than_for_one(job):
    sent = [
        job.train({"train.batch": 16, "train.slots": slots, "model.width": 192}).result["exchange"]
        for slots in (1, 8)
    ]
    assert sent[0]["bytes_sent"] < sent[1]["bytes_sent"] < 1.5 * sent[0]["bytes_sent"]


def start_ranks(cluster, hosts, codec, steps):
    options = ["--job", "ranks", "--world", len(hosts), "--size", "2MiB", "--codec", codec]
    options += ["--steps", steps, "--threads", 2]
    return [
        cluster.spawn("bench", "reduce", "--rank", rank, *options, **on(host))
        for rank, host in enumerate(hosts)
    ]


def results_of(ranks):
    results = [last_json(rank.communicate(timeout=120)[0]) for rank in ranks]
    assert [result["wrong"] for result in results] == [0] * len(ranks)
    return results


@pytest.mark.parametrize(
    ("hosts", "sums", "lone_slots"),
    [("aaaabbbb", 1, 0), ("aaabbb", 1, 1), ("ababa", 0, 1), ("aaaaa", 1, 0)],
)
def test_one_rank_of_a_host_sends_each_of_its_subtrees(cluster, hosts, sums, lone_slots):
    start(cluster, "")
    results = zip(results_of(start_ranks(cluster, hosts, "bf16", 3)), hosts, strict=True)
    mebibytes = sorted(found["bytes_sent"] / 2**20 for found, host in results if host == "a")
    assert mebibytes == [1] * (hosts.count("a") - 1) + [2 * sums + lone_slots]  # a sum is fp32
    assert events(cluster, "ranks") == []


def test_summed_ranks_go_on_without_a_server(cluster):
    start(cluster, "")
    server = cluster.processes[-1]
    ranks = start_ranks(cluster, "aabbb", "int8", 300)
    wait_until(lambda: command(cluster, "status", "ranks", "--json").result.get("step", 0) > 5)
    server.kill()
    results_of(ranks)
    assert "server_lost" in [event["kind"] for event in events(cluster, "ranks")]


def test_workers_that_cannot_reach_each_other_send_their_slots_apart(cluster, job, digests):
    start(cluster, "aa", "--advertise", "127.0.0.1:1")
    settings = EIGHT | {"exchange.codec": "int8"}
    result = finish(job.submit(cluster, "--wait", settings=settings | {"workers.min": 2}))
    assert result["digest"] == digest_of_slots_apart(digests, job, settings)
    assert "so each worker there now sends for itself" in events(cluster)[-1]["cause"]
