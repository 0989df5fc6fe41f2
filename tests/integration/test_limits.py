"""Callers that say nothing, read nothing or ask too much, in a cluster that is running a job."""

import asyncio
import contextlib
import json
import queue
import select
import socket

import grpc
import pytest
from cluster import Cluster, read_json
from jobs import Job, add_worker, result_of, wait_until

# A connection of its own, which takes in as little as HTTP/2 allows of what is not read.
NARROW = [
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1024),
]
DESCRIPTORS = 256
WORKER = ["--device", "cpu", "--threads", 1]
Code = grpc.StatusCode


class Site:
    def __init__(self, directory, cluster, stubs):
        self.job, self.cluster, self.stubs = Job(directory), cluster, stubs
        roles = [cluster.spawn("server", host=[]), cluster.spawn("worker", *WORKER, host=[])]
        self.server, self.worker = (read_json(role)["address"] for role in roles)
        self.job.data.write_text(self.job.data.read_text() * 20)
        self.submit("busy", **{"train.steps": 10**9, "train.log_every": 1000})
        self.submit("queued", **{"workers.min": 8})
        self.assert_unharmed()

        # These have the other tests' time in which to be ended.
        self.channels = [grpc.insecure_channel(to) for to in (cluster.address, self.server)]
        self.channels.append(grpc.insecure_channel(self.worker))
        self.sockets = [connect(to) for to in (cluster.address, self.server, self.worker)]
        self.mute, self.never = socket.socketpair()
        methods = [(0, "Coordinator/Attend"), (0, "Coordinator/GetJob"), (0, "Coordinator/Upload")]
        methods += [(1, "Aggregator/Exchange"), (2, "Peer/Pull")]
        self.silent_calls = [
            self.channels[to].stream_stream(f"/gradwire.v1.{method}")(self.nothing())
            for to, method in methods
        ]

    def nothing(self):
        select.select([self.never], [], [])
        yield from ()

    def close(self):
        for each in [self.mute, *self.channels, *self.sockets]:
            each.close()

    def submit(self, name, **settings):
        assert result_of(self.job.submit(self.cluster, settings={"name": name, **settings}))[0] == 0

    def assert_unharmed(self):
        before = self.cluster.last_step("busy")
        wait_until(lambda: self.cluster.last_step("busy") > before + 1)
        assert " lost " not in self.cluster.log.read_text()

    def run(self, scenario, connections=1, to=None):
        async def connected():
            async with contextlib.AsyncExitStack() as stack:
                address = to or self.cluster.address
                made = [grpc.aio.insecure_channel(address, NARROW) for _ in range(connections)]
                channels = [await stack.enter_async_context(channel) for channel in made]
                return await asyncio.wait_for(scenario(*channels), 120)

        return asyncio.run(connected())

    async def command(self, *arguments):
        process = self.cluster.spawn(*arguments)
        code, result = await asyncio.to_thread(result_of, process)
        assert code == 0, result
        return result


def connect(address):
    host, port = address.split(":")
    return socket.create_connection((host, int(port)), timeout=60)


def read_to_end(connection):
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(65536):
            pass


@pytest.fixture(scope="module")
def site(tmp_path_factory, stubs):
    with (
        Cluster(host=["prlimit", f"--nofile={DESCRIPTORS}"]) as cluster,
        contextlib.closing(Site(tmp_path_factory.mktemp("site"), cluster, stubs)) as made,
    ):
        yield made


@pytest.fixture(autouse=True)
def nobody_is_harmed(site):
    yield
    site.assert_unharmed()


async def read_all(call):
    messages = []
    while (message := await call.read()) is not grpc.aio.EOF:
        messages.append(message)
    return messages


@pytest.mark.parametrize(
    ("method", "messages", "code", "words"),
    [
        ("WatchJob", [b"\x0a\x06queued"] * 3, Code.INVALID_ARGUMENT, "takes one request"),
        ("SubmitJob", [b"\x0a\x00" * 2**15 + b"\x10"], Code.RESOURCE_EXHAUSTED, "limit is 64 KiB"),
        ("Attend", [bytes(2**25 + 1)], Code.RESOURCE_EXHAUSTED, str(2**25)),
    ],
    ids=["repeated", "request", "message"],
)
def test_what_is_repeated_or_too_large_is_refused(site, method, messages, code, words):
    with grpc.insecure_channel(site.cluster.address, NARROW) as channel:
        call = channel.stream_stream(f"/gradwire.v1.Coordinator/{method}")(iter(messages))
        with pytest.raises(grpc.RpcError, match=words):
            list(call)
        assert call.code() == code


def test_a_watcher_that_is_behind_is_spared_all_but_the_latest(site):
    site.submit("changing", **{"workers.min": 8})
    request, changes = site.stubs.JobRequest(name="changing"), 1200

    async def scenario(slow, quick):
        watcher = site.stubs.CoordinatorStub(slow).WatchJob(request)
        await watcher.read()
        service = site.stubs.CoordinatorStub(quick)
        for _ in range(changes // 100):  # each sends the status anew
            await asyncio.gather(*(service.ResumeJob(request) for _ in range(100)))
        await service.CancelJob(request)
        return [status.state for status in await read_all(watcher)]

    states = site.run(scenario, 2)
    assert len(states) < changes * 3 // 4
    assert states[-1] == site.stubs.JOB_STATE_CANCELLED


def test_idle_clients_are_limited_and_leave_room_for_nodes_and_other_requests(site):
    stubs = site.stubs

    async def scenario(*channels):
        calls = []
        for service in map(stubs.CoordinatorStub, channels[:8]):
            calls += [service.WatchJob(stubs.JobRequest(name="queued")) for _ in range(256)]
            follow = stubs.LogRequest(name="queued", follow=True)
            calls += [service.ReadLog(follow) for _ in range(256)]
            await asyncio.gather(*(call.read() for call in calls[-512:]))
        refused = stubs.CoordinatorStub(channels[8]).WatchJob(stubs.JobRequest(name="queued"))
        assert await refused.code() == Code.RESOURCE_EXHAUSTED
        assert "4096 watchers" in await refused.details()
        assert (await site.command("status", "queued"))["state"] == "queued"
        await asyncio.to_thread(add_worker, site.cluster)

    site.run(scenario, 9)
    wait_until(lambda: result_of(site.cluster.spawn("logs", "queued"))[0] == 0)


def test_pullers_that_read_nothing_do_not_hold_up_another(site):
    """Each is charged two pieces of 128 KiB, so 192 fill what is set aside on a busy link."""
    [data] = [path.parent.name for path in (site.cluster.state / "inputs").rglob("text.txt")]
    stubs = site.stubs

    async def scenario(channel):
        calls = [stubs.PeerStub(channel).Pull() for _ in range(260)]
        for call in calls:
            await call.write(stubs.PullRequest(name=data))
        for call in calls:
            await call.read()
            await call.write(stubs.PullRequest(pieces=[0] * 16))
        await site.command("fetch", "busy", site.job.directory / "fetched")
        assert not any(call.done() for call in calls)

    site.run(scenario)
    first = (site.job.directory / "fetched/metrics.jsonl").read_text().splitlines()[0]
    assert json.loads(first)["step"] == 1


def test_a_rank_that_reads_no_results_loses_only_its_own_stream(site):
    stubs, said = site.stubs, queue.SimpleQueue()
    rank = {"protocol_version": 1, "process_id": 7, "role": stubs.ROLE_LIBRARY, "codecs": [0]}
    join = {"manifest": [{"name": "w", "shape": [8192]}], "fixed": {"job_name": "r", "world": 1}}
    said.put(stubs.NodeMessage(registration=rank))
    said.put(stubs.NodeMessage(join=join))
    session = stubs.CoordinatorStub(site.channels[0]).Attend(iter(said.get, None))
    plan = next(message.plan for message in session if message.HasField("plan"))
    ours = {"job_id": plan.job_id, "generation": plan.generation, "process_id": 7, "weight": 1}
    contributions = (
        stubs.Contribution(**ours, step=step, chunk=chunk, payload=bytes(4 * values))
        for step in range(1, 100)
        for chunk, values in enumerate(plan.chunk_values)
    )
    with grpc.insecure_channel(site.server, NARROW) as link:
        exchange = stubs.AggregatorStub(link).Exchange(contributions)
        wait_until(lambda: exchange.done() or not contributions.gi_frame)
        with pytest.raises(grpc.RpcError, match="unread results"):
            list(exchange)
    said.put(stubs.NodeMessage(leave={}))
    said.put(None)
    list(session)


def test_fetches_are_limited(site):
    async def scenario(channel):
        calls = [site.stubs.PeerStub(channel).Pull() for _ in range(65)]
        for call in calls:
            await call.write(site.stubs.PullRequest(name="output/busy"))
        answers = await asyncio.gather(*(call.read() for call in calls), return_exceptions=True)
        refusals = [answer.details() for answer in answers if isinstance(answer, grpc.RpcError)]
        assert 1 <= len(refusals) <= 2  # an earlier fetch may not have been cleared away
        assert "64 fetches" in refusals[0]

    site.run(scenario)


def test_connections_cannot_take_the_last_descriptors_or_end_the_listening(site):
    with contextlib.ExitStack() as stack:
        flood = [stack.enter_context(connect(site.cluster.address)) for _ in range(2 * DESCRIPTORS)]
        # Those that are taken are sent settings. Which they are depends on when the job's files and
        # earlier callers give up descriptors, but each keeps its own from then on.
        taken = sum(connection.recv(1) != b"" for connection in flood)
        assert DESCRIPTORS // 4 < taken < DESCRIPTORS * 3 // 4
        site.assert_unharmed()
    wait_until(lambda: result_of(site.cluster.spawn("status", "busy"))[0] == 0)


def test_connections_and_calls_that_say_nothing_are_ended(site):
    for call in site.silent_calls:
        wait_until(call.done, 60)
        assert call.code() == Code.UNAVAILABLE
        assert "said nothing" in call.details()
    for connection in site.sockets:
        read_to_end(connection)
