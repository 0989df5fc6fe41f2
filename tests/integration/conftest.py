import os
from contextlib import ExitStack, closing

import pytest
from cluster import Cluster
from faulty_store import FaultyStore
from gpu import DEVICES, open_harness
from jobs import Job
from network import Network
from programs import environment
from proxy import Proxy
from s3_server import MinIO, SeaweedFS
from shells import Shell
from stubs import generate, list_methods


@pytest.fixture(scope="session", autouse=True)
def no_cluster_of_the_user(tmp_path_factory):
    """No test may find the cluster that its user has started, or write over its record."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state-home")))
        patch.delenv("GRADWIRE_JOIN", raising=False)
        yield


@pytest.fixture
def machine(tmp_path):
    """Makes a user's shell with a home of its own, and ends what it has started after the test."""
    with ExitStack() as made:
        yield lambda name="home", host=(): made.enter_context(closing(Shell(tmp_path / name, host)))


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture
def cluster():
    with Cluster() as started:
        yield started


@pytest.fixture
def here(cluster, monkeypatch):
    """For an elastic worker in this process."""
    cluster.add("server")
    for name, value in environment(cluster).items():
        monkeypatch.setenv(name, value)


@pytest.fixture(params=DEVICES)
def gpu(request, tmp_path):
    with open_harness(request.param, tmp_path) as harness:
        yield harness


@pytest.fixture
def network():
    """Makes a cluster on that many hosts with links of that speed, and removes it afterwards."""
    with ExitStack() as made:
        yield lambda *arguments, **options: made.enter_context(Network(*arguments, **options))


@pytest.fixture
def proxy():
    """Makes proxies, and closes them after the test."""
    with ExitStack() as made:
        yield lambda **options: made.enter_context(closing(Proxy(**options)))


@pytest.fixture(scope="session")
def stubs(tmp_path_factory):
    pytest.importorskip("grpc_tools", reason="grpcio-tools is not installed")
    return generate(tmp_path_factory.mktemp("stubs"))


@pytest.fixture(scope="session")
def methods(tmp_path_factory):
    return list_methods(tmp_path_factory.mktemp("proto"))


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    kind = {"seaweedfs": SeaweedFS, "minio": MinIO}[os.environ.get("GRADWIRE_S3", "seaweedfs")]
    with kind(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def route(s3):
    """A way to that server which can fail."""
    with FaultyStore(s3) as proxy:
        yield proxy
