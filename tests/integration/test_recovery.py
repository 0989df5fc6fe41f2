"""One fault at a time, done to real processes from outside.

Most jobs here have no last step, so that none can end before its fault however fast the machine is.
A test ends by saving one, and demands the bits of an undisturbed run of as many steps.
"""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
import time

import pytest
from cluster import Cluster
from faults import flip_a_bit, hung_step, training_thread
from jobs import result_of, wait_until
from runs import Run
from safetensors.numpy import load_file

LEASE = ("--lease", "1s")
# The rows of tokens that the text lacks keep their first values, and so can be found in memory.
STILL_ROWS = {"model.family": "llama", "optimizer.weight_decay": 0}


@pytest.fixture
def run(job):
    with Cluster(*LEASE) as cluster:
        yield Run(job, cluster)
        print(cluster.log.read_text())  # shown if the test has failed


@pytest.mark.parametrize(
    ("victim", "settings"),
    [(0, {}), (2, {"model.family": "mixtral", "model.experts": 3, "train.precision": "bf16"})],
)
def test_a_killed_workers_slots_go_to_the_survivors(run, victim, settings):
    run.start(workers=3, settings=settings)
    run.workers[victim].kill()
    event = run.await_event("worker_lost", f"w{victim}")
    assert event["steps_lost"] == 0
    assert all(event[f"{phase}_seconds"] >= 0 for phase in ("detect", "plan", "transfer"))
    assert event["first_step_seconds"] > 0
    run.await_nodes(workers=2)
    run.end_with_the_undisturbed_bits()


def test_a_spare_takes_a_lost_workers_place(run):
    run.start(workers=2, settings={"train.slots": 2})
    run.add_worker()
    run.advance()
    assert run.status()["workers"] == 2
    run.workers[0].kill()
    run.await_event("worker_lost", "w0")
    run.await_nodes(workers=2)
    run.workers[1].kill()  # so that only the spare's copy is left
    run.await_event("worker_lost", "w1")
    run.end_with_the_undisturbed_bits()


def test_below_its_minimum_of_workers_a_job_waits_and_says_so(run):
    run.start(workers=2, settings={"workers.min": 2})
    run.workers[0].kill()
    run.await_waiting("1 of 2")
    step = run.status()["step"]
    run.add_server()
    assert run.status()["step"] == step
    assert run.save() == step  # there is no next one to wait for
    run.add_worker()
    run.await_nodes(workers=2)
    run.end_with_the_undisturbed_bits()


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_with_no_replica_left_a_job_goes_back(run, has_checkpoint):
    run.start(workers=1)
    saved = run.save() if has_checkpoint else 0
    run.advance()
    run.workers[0].kill()
    run.await_waiting("worker")
    reached = run.status()["step"]
    run.add_worker()
    assert run.await_event("rolled_back")["steps_lost"] == reached - saved
    run.end_with_the_undisturbed_bits(rolled_back=True)


def test_newcomers_pull_the_replica_and_take_slots(run):
    run.start(workers=1, settings={"train.precision": "bf16"})
    run.add_worker()
    run.add_worker()
    assert run.await_event("worker_joined", "w1")["transfer_seconds"] > 0
    run.await_nodes(workers=3)
    run.workers[0].kill()
    run.await_nodes(workers=2)
    run.end_with_the_undisturbed_bits()


def test_servers_come_and_go_and_without_one_a_job_waits(run):
    run.start(workers=2)
    run.add_server()
    run.await_event("server_joined", "s1")
    run.await_nodes(servers=2)
    run.servers[0].kill()
    run.await_event("server_lost", "s0")
    run.await_nodes(servers=1)
    run.servers[1].kill()
    run.await_waiting("server")
    run.add_server()
    run.await_event("server_lost", "s1")
    run.end_with_the_undisturbed_bits()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_restarted_coordinator_loses_no_step(run, number):
    run.start(workers=2, servers=2)
    for restarts in range(1, 4):
        reached = run.status()["step"]
        run.cluster.coordinator.send_signal(number)
        run.cluster.coordinator.wait()
        run.cluster.start_coordinator(*LEASE)
        run.advance()
        events = run.events("coordinator_restarted")
        assert len(events) == restarts
        assert run.status()["step"] > reached
    run.await_nodes(workers=2, servers=2)
    run.end_with_the_undisturbed_bits()


def test_a_worker_that_dialled_into_the_void_is_back_before_a_newcomer_starts_over(run):
    lease = ("--lease", "4s")
    run.cluster.stop()
    run.cluster.start_coordinator(*lease)
    run.start(workers=1)
    run.workers[0].send_signal(signal.SIGSTOP)
    run.cluster.coordinator.kill()
    run.servers[0].kill()
    run.cluster.coordinator.wait()
    run.servers[0].wait()
    with socket.create_server(("127.0.0.1", int(run.cluster.address.split(":")[1]))) as void:
        void.settimeout(30)
        run.workers[0].send_signal(signal.SIGCONT)
        unanswered, _ = void.accept()
    with unanswered:
        run.cluster.start_coordinator(*lease)
        run.add_server()
        run.add_worker()
        run.await_nodes(workers=2)
    run.end_with_the_undisturbed_bits()


def test_a_coordinator_that_was_frozen_for_longer_than_the_lease_loses_no_step(run):
    run.start(workers=2)
    run.cluster.coordinator.send_signal(signal.SIGSTOP)
    time.sleep(1.6)
    run.cluster.coordinator.send_signal(signal.SIGCONT)
    run.advance()
    run.await_nodes(workers=2, servers=1)
    run.end_with_the_undisturbed_bits()


@pytest.fixture
def island(tmp_path):
    """A hosts file, and what to put before a command for it to see only that and a loopback."""
    hosts = tmp_path / "hosts"
    hosts.touch()
    if not all(map(shutil.which, ["ip", "nsenter", "unshare"])):
        pytest.skip("iproute2 or util-linux is not installed")
    script = 'mount --bind "$0" /etc/hosts && ip link set lo up && echo ready && exec cat'
    command = ["unshare", "--mount", "--net", "--map-root-user", "sh", "-c", script, hosts]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as keeper:
        if not keeper.stdout.readline():
            pytest.skip("this machine does not allow mount and network namespaces")
        enter = f"nsenter -t {keeper.pid} --user --preserve-credentials --mount --net"
        yield hosts, [*enter.split(), "env", "GRADWIRE_INSECURE=1"]


def test_nodes_find_a_coordinator_at_a_new_address_behind_the_same_name(job, island):
    hosts, inside = island
    with Cluster(*LEASE, listen="127.0.0.2:0", host=inside) as cluster:
        port = cluster.address.split(":")[1]
        hosts.write_text("127.0.0.2 coordinator.test\n")
        cluster.address = f"coordinator.test:{port}"
        run = Run(job, cluster)
        run.start(workers=2)
        cluster.coordinator.kill()
        cluster.coordinator.wait()
        hosts.write_text("127.0.0.3 coordinator.test\n")
        cluster.address = f"127.0.0.3:{port}"
        cluster.start_coordinator(*LEASE)
        run.await_event("coordinator_restarted")
        run.await_nodes(workers=2, servers=1)
        run.end_with_the_undisturbed_bits()


@pytest.mark.parametrize("role", ["workers", "servers"])
def test_a_frozen_node_is_given_up_and_rejoins_when_it_returns(run, role):
    run.start(workers=2, servers=2)
    frozen, other = getattr(run, role)
    frozen.send_signal(signal.SIGSTOP)
    run.await_nodes(**{role: 1})
    event = run.events(f"{role[:-1]}_lost", "link_lost")[0]
    assert f"{role[0]}0" in event["cause"]
    assert event["detect_seconds"] > 0.5
    frozen.send_signal(signal.SIGCONT)
    run.await_nodes(**{role: 2})
    other.kill()
    run.await_nodes(**{role: 1})
    run.end_with_the_undisturbed_bits()


def test_the_only_replica_counts_again_when_its_frozen_worker_returns(run):
    run.start(workers=1)
    run.workers[0].send_signal(signal.SIGSTOP)
    run.await_waiting("worker")
    wait_until(lambda: run.events("worker_lost"))
    run.workers[0].send_signal(signal.SIGCONT)
    run.end_with_the_undisturbed_bits()


@pytest.mark.parametrize("other_servers", [1, 0])
def test_a_job_goes_around_a_link_that_is_cut_between_one_worker_and_one_server(
    run, proxy, other_servers
):
    link = proxy()
    run.add_server(*link.options)
    run.start(workers=2, servers=other_servers)
    link.cut_off(run.workers[0].pid)
    cause = run.await_event("link_lost")["cause"]
    assert "w0" in cause
    assert "s0" in cause
    run.advance()
    link.cut_off(None)
    run.end_with_the_undisturbed_bits()


@pytest.mark.parametrize("victim", [0, 1])
def test_a_worker_whose_step_hangs_is_blamed_although_its_heartbeat_lives(run, victim):
    run.start(workers=2)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(hung_step(run.workers[victim].pid))
        except PermissionError:
            pytest.skip("this machine does not allow ptrace")
        run.await_event("worker_hung", f"w{victim}")
        run.await_nodes(workers=1)
    assert len(run.events("worker_hung", "worker_lost")) == 1
    run.end_with_the_undisturbed_bits()


def test_a_step_that_is_longer_than_the_lease_expires_nothing(run):
    """The batch grows until that is so on this machine."""
    run.add_server()
    run.add_worker()
    run.add_worker()
    batch, seconds = 300, 0
    while seconds < 1.4:
        batch = int(batch * 2 / seconds) if seconds else batch
        settings = {"train.steps": 1, "train.batch": batch, "train.micro_batch": 50}
        settings |= {"train.slots": 3, "name": f"batch-{batch}"}
        code, result = result_of(run.job.submit(run.cluster, "--wait", settings=settings))
        assert (code, result["events"]) == (0, [])
        seconds = batch * 19 / result["tokens_per_second"]
    assert result["digest"] == run.job.train(settings, workers=3).result["digest"]


@pytest.mark.parametrize("way", ["signal", "command"])
def test_a_drained_node_hands_over_and_no_step_is_repeated(run, way):
    run.start(workers=3, servers=2)
    for name, node in [("w0", run.workers[0]), ("s0", run.servers[0]), ("w2", run.workers[2])]:
        node.terminate() if way == "signal" else run.command("drain", name)
        assert node.wait(timeout=30) == 0
        run.await_event("node_drained", name)
    run.await_nodes(workers=1, servers=1)
    assert {event["kind"] for event in run.status()["events"]} <= {"node_drained", "slots_dealt"}
    run.end_with_the_undisturbed_bits()


@pytest.mark.parametrize("has_server", [True, False])
def test_the_last_worker_to_leave_saves_a_checkpoint(run, has_server):
    run.start(workers=2)
    if not has_server:
        run.servers[0].terminate()
        assert run.servers[0].wait(timeout=30) == 0
    for worker in run.workers:
        worker.terminate()
    assert [worker.wait(timeout=30) for worker in run.workers] == [0, 0]
    status = run.status()
    assert status["checkpoint_step"] == status["step"] >= 10
    run.add_server()
    run.add_worker()
    run.advance()
    assert not any(event["steps_lost"] for event in run.status()["events"])
    run.end_with_the_undisturbed_bits(rolled_back=bool(run.events("rolled_back")))


@contextlib.contextmanager
def slowed(process):
    """It runs for about a tenth of the time."""
    done = threading.Event()

    def throttle():
        while not done.wait(0.0005):
            process.send_signal(signal.SIGSTOP)
            time.sleep(0.008)
            process.send_signal(signal.SIGCONT)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_a_slow_worker_gets_fewer_slots_is_named_and_gives_way_to_a_spare(run):
    run.start(workers=2, settings={"train.batch": 48, "train.eval_every": 0})
    with slowed(run.workers[0]):
        dealt = run.await_event("slots_dealt", seconds=120)  # a sanitizer makes its steps long
        gain = re.search(r"(\S+) times as fast", dealt["cause"])
        assert 1 < float(gain[1]) <= 2  # for one slot where it had two
        assert "w0" in wait_until(lambda: run.status()["slow_workers"])[0]
        for _ in range(3):  # two have a slot to take, and one is left over
            run.add_worker()
        run.await_event("worker_slow", "w0", seconds=120)
    run.await_nodes(workers=4)
    run.end_with_the_undisturbed_bits()


def corrupt(run, worker):
    weights = load_file(run.output / f"step-{run.save()}/model.safetensors")
    run.advance()
    try:
        assert flip_a_bit(worker.pid, weights["model.embed_tokens.weight"][200].tobytes()) > 0
    except PermissionError:
        pytest.skip("this machine does not allow writing to a child's memory")


@pytest.mark.parametrize("victim", [0, 2])
def test_a_corrupt_replica_is_outvoted_and_reloaded(run, victim):
    run.start(workers=3, settings=STILL_ROWS)
    corrupt(run, run.workers[victim])
    run.await_event("replica_deviated", f"w{victim}")
    run.await_nodes(workers=3)
    for other in {0, 1, 2} - {victim}:
        run.workers[other].kill()
    run.end_with_the_undisturbed_bits()


def test_two_replicas_that_differ_go_back_to_a_checkpoint(run):
    run.start(workers=2, settings=STILL_ROWS)
    corrupt(run, run.workers[0])
    assert run.await_event("rolled_back")["steps_lost"] >= 10
    run.await_nodes(workers=2)
    run.end_with_the_undisturbed_bits(rolled_back=True)


def test_a_slot_that_kills_its_worker_cannot_kill_them_all(run):
    def seconds_computed(worker):
        ticks = (training_thread(worker.pid) / "stat").read_text().split()[13]
        return int(ticks) / os.sysconf("SC_CLK_TCK")

    run.add_server()
    settings = {"train.slots": 1, "train.batch": 10**6, "train.micro_batch": 10}
    submitted = run.job.submit(run.cluster, "--wait", settings=settings | {"workers.attempts": 2})
    for _ in range(2):
        worker = run.add_worker()
        wait_until(lambda worker=worker: seconds_computed(worker) > 0.3)
        assert run.status()["state"] == "running"
        worker.kill()
    run.add_worker()
    code, result = result_of(submitted)
    assert (code, result["state"]) == (1, "failed")
    assert "step 1 has cost 2 workers that had slot 0" in result["error"]
    _, next_job = result_of(run.job.submit(run.cluster, "--wait"))
    assert next_job["digest"] == run.job.train().result["digest"]


def step_of_ranks(run):
    return result_of(run.cluster.spawn("status", "ranks"))[1].get("step", 0)


@pytest.mark.parametrize("codec", ["none", "int8"])
def test_fixed_ranks_ride_out_lost_servers_and_a_lost_coordinator(run, codec):
    def restart_coordinator():
        run.cluster.coordinator.kill()
        run.cluster.coordinator.wait()
        run.cluster.start_coordinator(*LEASE)

    def replace_the_only_server():
        run.servers[2].kill()
        run.add_server()

    for _ in range(3):
        run.add_server()
    ranks = run.cluster.ranks("ranks", 3, ["--size", "4MiB", "--codec", codec, "--steps", 150])
    faults = [run.servers[0].kill, restart_coordinator]
    faults += [lambda: run.servers[1].send_signal(signal.SIGSTOP), replace_the_only_server]
    for fault in faults:
        goal = step_of_ranks(run) + 2
        wait_until(lambda goal=goal: step_of_ranks(run) >= goal)
        fault()
    for rank in ranks:
        code, result = result_of(rank)
        assert (code, result.get("wrong")) == (0, 0), result


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_fixed_ranks_name_one_that_is_lost(run, number):
    run.add_server()
    ranks = run.cluster.ranks("ranks", 3, ["--size", "1MiB", "--steps", 10**7, "--timeout", "6s"])
    wait_until(lambda: step_of_ranks(run))
    ranks.pop(1).send_signal(number)
    for rank in ranks:
        code, result = result_of(rank)
        assert code == 1
        assert "rank 1" in result["error"]
