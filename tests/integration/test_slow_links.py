"""Jobs on hosts whose links differ. The tests assert what a job decides, and never its speed."""

import pytest
from jobs import overrides, wait_until

MEGABIT = 125_000  # bytes a second
# On a busy machine a probe may settle nothing, and the next one comes about three minutes later.
TWO_PROBES_S = 300
ENDLESS = {
    "model.width": 192,
    "model.context": 4,
    "train.steps": 10**8,
    "train.batch": 2,
    "train.slots": 2,
    "train.eval_every": 0,
    "optimizer.schedule": "constant",
    "checkpoint.every": 0,
}


def start(net, job, settings=None):
    net.ask("submit", job.file, *overrides({**ENDLESS, **(settings or {})}))
    wait_until(lambda: status(net)["step"] > 0, 120)


def status(net, name="tiny"):
    return net.ask("status", name)


def nodes(net):
    return {node["name"]: node for node in net.ask("nodes")["nodes"]}


def causes(net, kind, name="tiny"):
    return [event["cause"] for event in status(net, name)["events"] if event["kind"] == kind]


def await_slots(net, **wanted):
    wait_until(
        lambda: all(nodes(net)[name]["slots"] == wanted[name] for name in wanted), TWO_PROBES_S
    )


def assert_only_slow(net, name, megabits, job="tiny"):
    (cause,) = causes(net, "link_slow", job)
    assert cause.startswith(name)
    (named,) = wait_until(lambda: status(net, job)["slow_links"])
    assert named.startswith(name)
    listed = nodes(net)
    assert [node["name"] for node in listed.values() if node["link"]["is_slow"]] == [name]
    rate = min(listed[name]["link"]["send_rate"], listed[name]["link"]["receive_rate"])
    assert 0.3 < rate / (megabits * MEGABIT) < 2


def assert_undisturbed_bits(net, job):
    step = net.ask("pause", "tiny")["step"]
    alone = job.train({**ENDLESS, "train.steps": step}).result["digest"]
    net.ask("cancel", "tiny")
    settings = overrides({**ENDLESS, "train.steps": step})
    assert net.ask("submit", job.file, "--wait", *settings)["digest"] == alone


def test_a_worker_whose_link_becomes_slow_gives_way_to_a_spare(network, job):
    net = network(5, 1000)
    net.add_server(1)
    for host in (2, 3):
        net.add_worker(host)
    start(net, job)
    await_slots(net, worker2=1, worker3=1)
    net.add_worker(4)
    net.lab.set_rate(3, 10)
    await_slots(net, worker2=1, worker3=0, worker4=1)
    assert_only_slow(net, "worker3", 10)
    (cause,) = causes(net, "worker_slow")
    assert cause.startswith("worker3")


def test_a_slow_worker_stays_while_it_is_needed_and_the_hint_names_it(network, job):
    net = network(4, 1000)
    net.lab.set_rate(3, 20)
    net.add_server(1)
    for host in (2, 3):
        net.add_worker(host)
    start(net, job, {"workers.min": 2, "train.batch": 4, "train.slots": 4})
    await_slots(net, worker2=3, worker3=1)
    assert_only_slow(net, "worker3", 20)
    wait_until(lambda: "the link of worker3" in status(net).get("hint", ""), 60)


def test_local_steps_are_suggested_while_every_link_is_the_limit(network, job):
    net = network(3, 20)
    for host in (1, 2):
        net.add_server(host)
        net.add_worker(host)
    start(net, job, {"workers.min": 2})
    wait_until(lambda: "with train.local_steps " in status(net).get("hint", ""), 60)
    net.ask("cancel", "tiny")
    net.ask("delete", "tiny")
    start(net, job, {"workers.min": 2, "train.local_steps": 2})
    hint = wait_until(lambda: status(net).get("hint"), 60)
    assert hint.endswith("more local steps send less")


def test_a_slow_server_is_left_out_until_its_link_is_mended(network, job):
    net = network(5, 1000)
    net.lab.set_rate(2, 10)
    for host in (1, 2):
        net.add_server(host)
    for host in (3, 4):
        net.add_worker(host)
    start(net, job)
    wait_until(lambda: nodes(net)["server1"]["share"] == 1, TWO_PROBES_S)
    assert_only_slow(net, "server2", 10)
    net.lab.set_rate(2, 1000)
    wait_until(lambda: nodes(net)["server2"]["share"] == pytest.approx(0.5, abs=0.1), TWO_PROBES_S)
    await_slots(net, worker3=1, worker4=1)
    assert_undisturbed_bits(net, job)


def test_fixed_ranks_get_shards_by_the_servers_links(network):
    net = network(5, 200)
    for host, megabits in ((1, 60), (2, 20)):
        net.lab.set_rate(host, megabits)
        net.add_server(host)
    for rank in (0, 1):
        options = ("--rank", rank, "--world", 2, "--size", "2MiB", "--steps", 10**5, "--insecure")
        net.cluster.spawn("bench", "reduce", "--job", "ranks", *options, host=net.lab.on(3 + rank))
    wait_until(lambda: 0 < nodes(net)["server2"]["share"] < 0.4, TWO_PROBES_S)
    assert nodes(net)["server2"]["share"] == pytest.approx(20 / (20 + 60), abs=0.1)
    assert_only_slow(net, "server2", 20, "ranks")


def test_even_links_are_measured_and_change_nothing(network, job):
    """The worker with two slots sets the pace, so that all other links seem to be faster."""
    net = network(5, 50)
    for host in (1, 2):
        net.add_server(host)
    for host in (3, 4):
        net.add_worker(host)
    start(net, job, {"train.batch": 3, "train.slots": 3})
    wait_until(lambda: status(net)["step"] >= 30, 120)
    assert causes(net, "link_slow") == causes(net, "worker_slow") == []
    for node in nodes(net).values():
        assert node["link"]["send_rate"] > 0
        assert node["link"]["receive_rate"] > 0
        assert not node["link"]["is_slow"]
        assert node.get("share", 0.5) == pytest.approx(0.5, abs=0.1)
