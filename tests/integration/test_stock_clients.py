"""Clients that have nothing of ours but the .proto files, or not even those."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from cluster import ROOT
from jobs import Job, result_of, wait_until, weights_digest
from stubs import PROTO
from watching import WatchedCluster, tool

grpc = pytest.importorskip("grpc", reason="grpcio is not installed")

EXAMPLE = ROOT / "examples" / "stock_client.py"
STANDARD = [
    "grpc.health.v1.Health",
    "grpc.reflection.v1.ServerReflection",
    "grpc.reflection.v1alpha.ServerReflection",
]
# HealthCheckResponse, as encoded.
SERVING, NOT_SERVING, SERVICE_UNKNOWN = b"\x08\x01", b"\x08\x02", b"\x08\x03"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with WatchedCluster() as cluster:
        cluster.job = Job(tmp_path_factory.mktemp("job"))
        cluster.nodes = {
            "coordinator": cluster.head,
            "server": cluster.watch("server"),
            "worker": cluster.watch("worker", "--data-root", cluster.job.directory),
        }
        cluster.watch("server")
        yield cluster


@pytest.fixture(scope="module")
def example(stubs):
    pytest.importorskip("xxhash", reason="xxhash is not installed")
    spec = importlib.util.spec_from_file_location("stock_client", EXAMPLE)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def connect():
    with ExitStack() as opened:
        options = [("grpc.enable_http_proxy", 0)]
        yield lambda node: opened.enter_context(grpc.insecure_channel(node.address, options))


def run_example(cluster, stubs, *arguments):
    env = {**os.environ, "PYTHONPATH": stubs.directory, "GRADWIRE_COORDINATOR": cluster.address}
    command = [sys.executable, EXAMPLE, *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120, check=True)


def text_field(number, text):
    return bytes([number << 3 | 2, len(text)]) + text.encode()


def check(channel, service=""):
    return channel.unary_unary("/grpc.health.v1.Health/Check")(text_field(1, service), timeout=30)


def watch(channel, service=""):
    return channel.unary_stream("/grpc.health.v1.Health/Watch")(text_field(1, service), timeout=60)


def reflect(channel, questions, version="v1"):
    method = f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
    return channel.stream_stream(method)(iter(questions), timeout=60)


def test_the_example_submits_and_follows_a_job(shared, stubs, example):
    settings = "model.layers=1 model.heads=2 model.width=16 model.context=8 train.batch=2"
    data = f"data.path={shared.job.data}"
    done = run_example(
        shared, stubs, "train", "name=stock", "train.steps=5", data, *settings.split()
    )
    first, *_, last = (line.split() for line in done.stdout.splitlines())
    assert first[0] in ("JOB_STATE_QUEUED", "JOB_STATE_RUNNING")
    assert last[:3] == ["JOB_STATE_SUCCEEDED", "step", "5"]
    assert last[-1] == weights_digest(shared.state / "jobs" / "stock" / "final")


def test_the_example_averages_arrays(shared, stubs, example, tmp_path):
    arrays = np.random.default_rng(1).standard_normal((2, 300, 1001), np.float32)

    def average(rank):
        np.save(tmp_path / f"{rank}.npy", arrays[rank])
        files = [tmp_path / f"{rank}.npy", tmp_path / f"mean-{rank}.npy"]
        run_example(shared, stubs, "average", "arrays", rank, 2, *files)
        return np.load(files[1])

    with ThreadPoolExecutor() as pool:
        for mean in pool.map(average, range(2)):
            np.testing.assert_array_equal(mean, (arrays[0] + arrays[1]) / 2)


def test_stock_ranks_get_the_weighted_mean_of_every_tensor(shared, example):
    shapes = {"table": (700, 301), "bias": (5,), "gain": (3, 11, 2)}
    random = np.random.default_rng(2)
    given = [[random.standard_normal(s, np.float32) for s in shapes.values()] for _ in range(3)]

    def work(rank):
        worker = example.Rank(shared.address, "weighted", rank, 3, shapes)
        means = [worker.average([t * step for t in given[rank]], rank + 1) for step in (1, 2)]
        worker.close()
        return means

    with ThreadPoolExecutor() as pool:
        for steps in pool.map(work, range(3), timeout=120):
            for step, means in enumerate(steps, 1):
                for mean, *tensors in zip(means, *given, strict=True):
                    expected = step * np.average(tensors, axis=0, weights=[1, 2, 3])
                    np.testing.assert_allclose(mean, expected, atol=2e-6, equal_nan=False)


def bench_gradient(rank, step, count):
    """What a rank of `bench reduce` contributes: SplitMix64, with a period of 8191."""

    def draw(key, counter):
        bits = key + (counter + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
        return bits ^ bits >> 31

    places = (np.arange(count, dtype=np.uint64) + 16 * step) % 8191
    bits = draw(draw(0, np.array([rank], np.uint64)), places)
    return (2 * ((bits >> 12) + 0.5) / 2**52 - 1).astype(np.float32)


def test_a_stock_rank_works_beside_one_of_the_library(shared, example):
    count = 200_000
    place = ("--job", "mixed", "--rank", 0, "--world", 2)
    theirs = shared.spawn("bench", "reduce", *place, "--size", 4 * count, "--steps", 1)
    worker = example.Rank(shared.address, "mixed", 1, 2, {"part.0": [count]})
    barrier = example.Rank(shared.address, "mixed.barrier", 1, 2, {"nothing": []})
    for step in range(3):
        gradients = [bench_gradient(rank, step, count) for rank in range(2)]
        barrier.average([np.zeros((), np.float32)])
        np.testing.assert_array_equal(worker.average(gradients[1:])[0], np.mean(gradients, axis=0))
    code, result = result_of(theirs)
    assert (code, result["wrong"]) == (0, 0)
    worker.close()
    barrier.close()


@pytest.mark.parametrize(
    ("role", "own"),
    [
        ("coordinator", ["Coordinator", "Peer"]),
        ("server", ["Aggregator"]),
        ("worker", ["Aggregator", "Peer"]),
    ],
)
def test_grpcurl_lists_describes_and_checks_a_role(shared, role, own):
    grpcurl, address = tool("grpcurl"), shared.nodes[role].address
    services = [f"gradwire.v1.{name}" for name in own]
    assert grpcurl("-plaintext", address, "list").stdout.split() == services + STANDARD
    described = grpcurl("-plaintext", address, "describe").stdout
    assert all(f"{service} is a service" in described for service in services + STANDARD)
    for service in services:
        asked = json.dumps({"service": service})
        answer = grpcurl("-plaintext", "-d", asked, address, "grpc.health.v1.Health/Check")
        assert json.loads(answer.stdout) == {"status": "SERVING"}


def test_grpcurl_calls_each_roles_own_service(shared):
    grpcurl = tool("grpcurl")

    def call(role, method, request):
        address = shared.nodes[role].address
        return grpcurl("-plaintext", "-d", json.dumps(request), address, f"gradwire.v1.{method}")

    assert shared.nodes["worker"].name in call("coordinator", "Coordinator/ListNodes", {}).stdout
    assert "nowhere" in call("coordinator", "Coordinator/GetJob", {"name": "nowhere"}).stderr
    assert int(json.loads(call("server", "Aggregator/Identify", {}).stdout)["processId"]) > 0
    assert "not sharing nothing" in call("worker", "Peer/Pull", {"name": "nothing"}).stderr
    assert "Unimplemented" in call("worker", "Aggregator/Identify", {}).stderr
    address = shared.nodes["server"].address
    assert "not found" in grpcurl("-plaintext", address, "describe", "gradwire.v1.Nope").stderr


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_gives_the_real_files_and_their_imports(
    shared, stubs, connect, tmp_path, version
):
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTO}", f"-o{tmp_path / 'set'}"]
    subprocess.run([*protoc, *PROTO.glob("g*/**/v1/*.proto")], check=True, timeout=60)
    real = {
        f.name: f
        for f in descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    }
    pool = descriptor_pool.DescriptorPool()
    pool.Add(real["grpc/reflection/v1/reflection.proto"])
    response = pool.FindMessageTypeByName("grpc.reflection.v1.ServerReflectionResponse")

    questions = [text_field(4, "gradwire.v1.Coordinator.GetJob"), text_field(3, "nope.proto"), b""]
    answers = reflect(connect(shared.head), questions, version)
    found, missing, empty = map(message_factory.GetMessageClass(response).FromString, answers)
    packed = found.file_descriptor_response.file_descriptor_proto
    files = list(map(descriptor_pb2.FileDescriptorProto.FromString, packed))
    assert files[0].name == "gradwire/v1/coordinator.proto"
    assert sorted(file.name for file in files[1:]) == sorted(files[0].dependency)
    for file in files:
        file.ClearField("source_code_info")
        assert file == real[file.name]
    assert missing.error_response.error_code == grpc.StatusCode.NOT_FOUND.value[0]
    assert empty.error_response.error_code == grpc.StatusCode.INVALID_ARGUMENT.value[0]


def test_health_does_not_know_another_roles_service(shared, connect):
    channel = connect(shared.nodes["server"])
    with pytest.raises(grpc.RpcError) as refusal:
        check(channel, "gradwire.v1.Coordinator")
    assert refusal.value.code() == grpc.StatusCode.NOT_FOUND
    assert next(watch(channel, "gradwire.v1.Coordinator")) == SERVICE_UNKNOWN


def test_reflection_bounds_what_one_call_may_take(shared, connect):
    channel = connect(shared.head)
    for questions in ([text_field(4, "gradwire.v1.Coordinator")] * 200, [b"\0" * 5000]):
        with pytest.raises(grpc.RpcError) as refusal:
            list(reflect(channel, questions))
        assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_idle_calls_do_not_keep_a_probe_out(shared, connect):
    channel = connect(shared.nodes["worker"])
    watchers = []
    for _ in range(140):
        watchers.append(watch(channel))
        assert next(watchers[-1]) == SERVING
    assert check(channel) == SERVING
    with pytest.raises(grpc.RpcError) as ending:
        next(watchers[0])
    assert ending.value.code() != grpc.StatusCode.DEADLINE_EXCEEDED


def test_a_node_serves_only_while_it_is_registered(connect):
    with WatchedCluster() as cluster:
        nodes = [cluster.watch("server"), cluster.watch("worker")]
        watchers = [watch(connect(node)) for node in nodes]

        def expect(health, readiness):
            for node, watcher in zip(nodes, watchers, strict=True):
                assert next(watcher) == check(connect(node)) == health
                assert (node.get("/healthz")[0], node.get("/readyz")[0]) == (200, readiness)
                assert node.samples()["gradwire_ready"] == (readiness == 200)

        expect(SERVING, 200)
        cluster.coordinator.kill()
        cluster.coordinator.wait()
        expect(NOT_SERVING, 503)
        cluster.start_coordinator()
        expect(SERVING, 200)


@pytest.mark.parametrize("how", ["signal", "command"])
def test_a_node_that_drains_is_not_serving_though_it_still_works(connect, example, how):
    with WatchedCluster() as cluster:
        server = cluster.watch("server")
        rank = example.Rank(cluster.address, "holder", 0, 1, {"value": [1]})
        watcher = watch(connect(server))
        assert next(watcher) == SERVING
        if how == "signal":
            server.process.send_signal(signal.SIGTERM)
        else:
            cluster.spawn("drain", server.name)
        assert next(watcher) == NOT_SERVING
        assert (server.get("/healthz")[0], server.get("/readyz")[0]) == (200, 503)
        draining = "gradwire_nodes{role=server,state=draining}"
        wait_until(lambda: cluster.head.samples()[draining] == 1)
        rank.close()
        assert server.process.wait(60) == 0
