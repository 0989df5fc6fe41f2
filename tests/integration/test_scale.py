"""Many jobs through one cluster, and many nodes on one job. GRADWIRE_FULL_SIZE=1 has far more."""

import os
import re
from pathlib import Path

from cluster import Cluster, read_json
from jobs import add_worker, command, overrides, result_of, wait_until

IS_FULL_SIZE = os.environ.get("GRADWIRE_FULL_SIZE") == "1"
JOBS, WORKERS, SERVERS = (100, 64, 8) if IS_FULL_SIZE else (15, 8, 3)
WARM_UP_JOBS = 20 if IS_FULL_SIZE else 5

# A job takes over 1 MiB on a worker and on a server, so keeping a tenth of each would show at full
# size. The coordinator does keep every job's status.
SLACK_KIB, KIB_FOR_EACH_JOB = 2048, 8


def holdings(process):
    root = Path(f"/proc/{process.pid}")
    status = (root / "status").read_text()
    return {
        "kib": int(re.search(r"RssAnon:\s*(\d+)", status)[1]),
        "threads": int(re.search(r"Threads:\s*(\d+)", status)[1]),
        "descriptors": len(os.listdir(root / "fd")),
    }


def has_a_sanitizer(process):
    """One holds freed memory back on purpose, and looks for leaks itself."""
    return re.search("lib[at]san", Path(f"/proc/{process.pid}/maps").read_text())


def run_five(job, cluster, first, digest):
    """Three succeed, one fails and one is cancelled while it runs."""
    endless = {"train.steps": 10**7}
    kinds = [{}, endless, {}, endless | {"optimizer.lr": 1000, "optimizer.weight_decay": 1}, {}]
    names = [f"job-{first + index}" for index in range(len(kinds))]
    for name, kind in zip(names, kinds, strict=True):
        outcome = command(cluster, "submit", job.file, *overrides({"name": name, **kind}))
        assert outcome.code == 0, outcome.stderr
    wait_until(lambda: cluster.last_step(names[1]), 120)
    assert command(cluster, "cancel", names[1]).code == 0
    results = [command(cluster, "wait", name, "--json").result for name in names]
    states = ["succeeded", "cancelled", "succeeded", "failed", "succeeded"]
    assert [result["state"] for result in results] == states
    assert [result["digest"] for result in results[::2]] == [digest] * 3


def test_many_short_jobs_leave_memory_threads_and_descriptors_flat(job, cluster):
    job.file.write_text(job.file.read_text().replace("steps: 12", "steps: 3"))
    digest = job.train().result["digest"]
    roles = {"coordinator": cluster.coordinator, "server": cluster.add("server")}
    roles |= {f"worker {number}": add_worker(cluster) for number in (1, 2)}
    for first in range(0, JOBS, 5):
        if first == WARM_UP_JOBS:
            warm = {name: holdings(process) for name, process in roles.items()}
        run_five(job, cluster, first, digest)
    assert len(command(cluster, "jobs", "--json").result["jobs"]) == JOBS

    # gRPC starts and ends a thread or two as it pleases, and closes sockets a moment late.
    allowed = {"kib": SLACK_KIB + KIB_FOR_EACH_JOB * JOBS, "threads": 3, "descriptors": 2}
    if has_a_sanitizer(cluster.coordinator):
        del allowed["kib"]
    for name, process in roles.items():

        def is_flat(before=warm[name], process=process):
            now = holdings(process)
            return all(now[what] - before[what] <= most for what, most in allowed.items())

        try:
            wait_until(is_flat)
        finally:
            print(f"{name}: {warm[name]} after {WARM_UP_JOBS}, {holdings(process)} after {JOBS}")


def test_many_workers_and_servers_give_the_digest_of_one(job):
    settings = {"train.steps": 5, "train.batch": WORKERS, "train.slots": WORKERS}
    settings |= {"exchange.timeout": "5m"}  # they share this machine's few cores
    with Cluster("--lease", "2m") as cluster:
        nodes = [cluster.spawn("server", "--threads", 1) for _ in range(SERVERS)]
        nodes += [cluster.spawn("worker", "--device=cpu", "--threads=1") for _ in range(WORKERS)]
        assert all(read_json(node, 120)["event"] == "ready" for node in nodes)
        assert len(command(cluster, "nodes").stdout.splitlines()) == 1 + WORKERS + SERVERS
        follower = job.submit(cluster, "--wait", settings=settings | {"workers.min": WORKERS})
        code, result = result_of(follower)
        assert (code, result["events"]) == (0, [])
        assert f"slots={WORKERS} workers={WORKERS} servers={SERVERS}" in cluster.log.read_text()
    assert result["digest"] == job.train(settings).result["digest"]
