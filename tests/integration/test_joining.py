"""Newcomers fetch the replica while the job trains on, and get slots once they have caught up."""

import pytest
from cluster import Cluster
from jobs import wait_until
from runs import Run

# A proxy lets this much through, which is the replica's listing and none of its pieces.
LISTING_BYTES = 4000


@pytest.fixture
def run(job, cluster):
    return Run(job, cluster)


def hold_a_newcomer_back(run, proxy, settings=None):
    """Starts w0, and w1 whose fetch is stuck until the proxy that this returns allows more."""
    gate = proxy(allowance=LISTING_BYTES)
    run.add_worker(*gate.options)
    run.start(workers=0, servers=2, settings=settings)
    run.add_worker()
    gate.await_passed(LISTING_BYTES)
    run.advance(20)
    assert run.status()["workers"] == 1
    return gate


@pytest.mark.parametrize("codec", ["none", "int8"])
def test_the_job_trains_on_while_a_newcomer_fetches(run, proxy, codec):
    gate = hold_a_newcomer_back(run, proxy, {"exchange.codec": codec})
    gate.allow()
    run.await_nodes(workers=2)
    assert "could not catch up" not in run.cluster.log.read_text()
    run.workers[0].kill()  # from here on, all follows from what the newcomer replayed
    run.await_nodes(workers=1)
    run.end_with_the_undisturbed_bits()


def test_a_follower_goes_along_from_plan_to_plan(run, proxy):
    gate = hold_a_newcomer_back(run, proxy)
    run.add_server()
    run.await_nodes(servers=3)
    run.servers[0].kill()
    run.await_nodes(servers=2)
    run.add_worker()  # which waits for its turn
    gate.allow()
    run.await_nodes(workers=3)
    run.end_with_the_undisturbed_bits()


def test_a_follower_that_dies_costs_the_job_nothing(run, proxy):
    hold_a_newcomer_back(run, proxy)
    plans = run.cluster.log.read_text().count(" plan=")
    run.workers[1].kill()
    wait_until(lambda: "w1" not in str(run.command("nodes")))
    run.advance()
    assert run.cluster.log.read_text().count(" plan=") == plans
    run.end_with_the_undisturbed_bits()


@pytest.mark.parametrize("firewall", ["drops", "refuses"])
def test_workers_that_can_only_dial_out_are_full_members(run, proxy, firewall):
    def add_hidden_worker():
        gate = proxy(allowance=0)
        run.add_worker(*gate.options)
        if firewall == "refuses":
            gate.close()

    add_hidden_worker()
    run.start(workers=0)
    add_hidden_worker()
    add_hidden_worker()
    run.await_nodes(workers=3)
    assert "comes through the coordinator" in run.cluster.log.read_text()
    run.workers[0].kill()
    run.await_nodes(workers=2)
    assert not run.events("worker_failed", "worker_hung")
    run.end_with_the_undisturbed_bits()


def test_a_server_without_memory_for_a_follower_says_so(job, proxy):
    with Cluster() as cluster:
        run = Run(job, cluster)
        run.add_worker()
        run.start(workers=0, settings={"model.width": 192})
        needed = wait_until(lambda: run.command("nodes")["nodes"][-1].get("memory_reserved"))
        run.servers[0].kill()
        run.add_server("--memory", needed + 1000)
        run.workers[0].kill()
        run.add_worker(*proxy(allowance=LISTING_BYTES).options)
        run.await_event("rolled_back")
        run.add_worker()
        wait_until(lambda: "its --memory has no room" in str(run.status().get("notices")))
        run.advance()


def test_a_newcomer_whose_link_is_too_slow_never_gets_slots(job, network):
    net = network(4, 1000)
    net.lab.set_rate(3, 2)
    net.add_server(1)
    net.add_worker(2)
    wide = {"model.width": 384, "model.context": 4, "train.steps": 10**6, "train.batch": 4}
    assert job.submit(net.cluster, "--insecure", settings=wide).wait(60) == 0
    wait_until(lambda: net.cluster.last_step("tiny") > 3)
    net.add_worker(3)
    net.cluster.await_log("worker3 (10.88.0.4) joined")
    began = net.cluster.last_step("tiny")
    words = "could not catch up: its link does not keep up"
    wait_until(lambda: words in str(net.ask("status", "tiny").get("notices")), 60)
    assert net.cluster.last_step("tiny") > began + 2
    assert "workers=2" not in net.cluster.log.read_text()
