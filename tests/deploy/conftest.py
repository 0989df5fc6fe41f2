import os
import secrets
import shutil
import subprocess
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import images
import lab
import pytest
from cluster import ROOT
from jobs import Job
from kube import Namespace
from s3_server import SeaweedFS


def pytest_addoption(parser):
    parser.addoption("--kind", metavar="NAME", help="use that kind cluster, and Docker to build")
    parser.addoption("--context", metavar="NAME", help="use that context of your kubeconfig")
    parser.addoption("--image", metavar="NAME:TAG", help="the CPU image, where --context finds it")


@dataclass
class Kubernetes:
    image: str
    context: str = ""
    within: list = field(default_factory=list)
    store: Future | None = None


@contextmanager
def starting_store(directory, within):
    """SeaweedFS waits for some 15 s as it starts, and other tests can run meanwhile."""
    with ThreadPoolExecutor() as threads:
        server = threads.submit(SeaweedFS, directory, lab.ADDRESS, within)
        try:
            yield server
        finally:
            if not server.exception():
                server.result().stop()


@pytest.fixture(scope="session")
def own_images():
    """The names of images that were built here."""
    if obstacle := lab.obstacle():
        pytest.skip(f"this machine cannot run a cluster, since {obstacle}; name one with --kind")
    yield {target: images.build_target(target) for target in ("cpu-build", "cpu")}
    images.prune()


@pytest.fixture(scope="session")
def kubernetes(request, tmp_path_factory):
    """Never the current context: it is the lab, unless the caller has named another."""
    kind, context, image = map(request.config.getoption, ("--kind", "--context", "--image"))
    if bool(context) != bool(image) or (kind and context):
        pytest.exit("give --kind, or --context with --image, or none of them", 2)
    if context:
        yield Kubernetes(image, context)
    elif kind:
        image = "gradwire:test"
        subprocess.run(
            ["docker", "build", "-f", "deploy/Dockerfile", "-t", image, "."], cwd=ROOT, check=True
        )
        subprocess.run(["kind", "load", "docker-image", "--name", kind, image], check=True)
        yield Kubernetes(image, f"kind-{kind}")
    else:
        image = request.getfixturevalue("own_images")["cpu"]
        state = tmp_path_factory.mktemp("lab")
        tags = [image, images.build_idle()]
        if os.environ.get("GRADWIRE_FULL_SIZE") == "1":
            tags.append(images.build_pytorch())
        archives = [images.archive(tag, state) for tag in tags]
        with (
            lab.kubernetes(state, archives) as within,
            starting_store(tmp_path_factory.mktemp("store"), within) as store,
        ):
            yield Kubernetes(image, within=within, store=store)
        shutil.rmtree(state / "containerd")
        for archive in archives:
            archive.unlink()


@pytest.fixture(scope="session")
def own_cluster(kubernetes):
    if kubernetes.context:
        pytest.skip("it changes more than a namespace, and so needs the tests' own cluster")
    return kubernetes


@pytest.fixture(scope="session")
def store(own_cluster):
    return own_cluster.store.result()


@pytest.fixture
def namespace(kubernetes, tmp_path, request):
    """A new one, which admits only pods of the level `restricted`."""
    name = f"gradwire-test-{secrets.token_hex(4)}"
    made = Namespace(name, kubernetes.within, kubernetes.context, tmp_path)
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    made.create(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
    )
    failures = request.session.testsfailed
    try:
        yield made
        if request.session.testsfailed > failures:
            made.describe()
    finally:
        made.disconnect()
        made.kubectl("delete", "namespace", name, "--wait=false")


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)
