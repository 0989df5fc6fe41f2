"""The chart and the plain manifests, as real pods."""

import os
import re
import time

import pytest
import yaml
from cluster import ROOT
from jobs import gradwire, overrides, wait_until, weights_digest
from kube import CHART

LITTLE = {"requests": {"cpu": "50m", "memory": "64Mi"}}


def chart_values(image, **more):
    repository, tag = image.rsplit(":", 1)
    values = {role: {"resources": LITTLE} for role in ("coordinator", "servers", "workers")}
    values["image"] = {"repository": repository, "tag": tag}
    return {section: part | more.get(section, {}) for section, part in values.items()}


def take_the_operators_certificate(namespace, notes):
    """With the commands that the chart prints."""
    commands = re.search(r"export GRADWIRE_TLS=.*?done", notes, re.DOTALL)[0]
    directory = namespace.follow(f"{commands}\necho $GRADWIRE_TLS").strip()
    namespace.variables["GRADWIRE_TLS"] = directory


def uids(namespace):
    return {pod["metadata"]["uid"] for pod in namespace.get("pods")["items"]}


def restarts(namespace):
    statuses = (
        pod["status"].get("containerStatuses", []) for pod in namespace.get("pods")["items"]
    )
    return sum(container["restartCount"] for status in statuses for container in status)


def settle(namespace, workers):
    """Waits until the job makes steps on all the pods that there should be, and on no others."""

    def is_settled():
        time.sleep(0.3)
        nodes = namespace.gradwire("nodes", "--job", "tiny")["nodes"]
        status = namespace.gradwire("status", "tiny")
        assert status["state"] in ("queued", "running"), "the job was to last longer"
        working = {node["name"] for node in nodes if node["state"] == "working"}
        return (
            (status["workers"], status["servers"]) == (workers, 2)
            and working == {*namespace.pods("worker"), *namespace.pods("server")}
            and status["step"]
        )

    step = wait_until(is_settled, 180)
    wait_until(lambda: is_settled() > step, 180)
    assert restarts(namespace) == 0
    print(time.strftime("%X"), f"{workers} workers after step {step}")


def test_a_job_outlives_its_pods_and_an_upgrade_with_the_bits_of_a_local_run(
    kubernetes, namespace, job, tmp_path
):
    # Until the upgrade lifts this limit, the job is too slow to end.
    slow = {"resources": LITTLE | {"limits": {"cpu": "100m"}}}
    values = chart_values(kubernetes.image, workers=slow)
    notes = namespace.helm("install", "gradwire", CHART, values=values)
    settings = {"train.steps": 4000, "train.log_every": 100}
    expected = job.train(settings).result["digest"]
    namespace.await_rollout()
    take_the_operators_certificate(namespace, notes)
    namespace.connect()
    keys = namespace.get("secret", "gradwire-node")["data"]
    namespace.gradwire("submit", job.file, *overrides(settings))
    settle(namespace, workers=2)

    namespace.kubectl("delete", "pod", min(namespace.pods("worker")))
    settle(namespace, workers=2)
    namespace.kubectl("delete", "pod", min(namespace.pods("server")))
    settle(namespace, workers=2)
    namespace.kubectl("delete", "pod", "gradwire-coordinator-0")
    namespace.connect()
    settle(namespace, workers=2)
    for count in (4, 1):
        scale = ("--reuse-values", "--set", f"workers.replicas={count}")
        namespace.helm("upgrade", "gradwire", CHART, *scale)
        settle(namespace, workers=count)

    # This replaces every pod. With no worker but the slow one, the job is there to see it.
    before = uids(namespace)
    values = chart_values(kubernetes.image, workers={"replicas": 1}) | {"logFormat": "json"}
    namespace.helm("upgrade", "gradwire", CHART, values=values)
    namespace.await_rollout()
    namespace.connect()
    result = namespace.gradwire("wait", "tiny")
    print(*result["events"], sep="\n")
    assert (result["state"], result["digest"]) == ("succeeded", expected)
    kinds = [event["kind"] for event in result["events"]]
    assert kinds.count("coordinator_restarted") == 2
    assert {"node_drained", "worker_joined", "server_joined"} <= set(kinds)
    assert [event for event in result["events"] if event["steps_lost"]] == []
    assert namespace.get("secret", "gradwire-node")["data"] == keys
    wait_until(lambda: not before & uids(namespace), 180)
    assert restarts(namespace) == 0

    namespace.gradwire("fetch", "tiny", tmp_path / "fetched")
    assert weights_digest(tmp_path / "fetched/final") == expected
    prompt = ("--prompt", "the gradi", "--temperature", 0, "--tokens", 4)
    assert gradwire("sample", tmp_path / "fetched/final", *prompt).stdout.strip() == "the gradient"


def test_the_plain_manifests_run_a_job(kubernetes, namespace, job, tmp_path):
    assert gradwire("certs", tmp_path / "pki").code == 0
    namespace.kubectl(
        "create", "secret", "generic", "gradwire-node", f"--from-file={tmp_path}/pki/node"
    )
    name, tag = kubernetes.image.rsplit(":", 1)
    smaller = [{"op": "add", "path": "/spec/template/spec/containers/0/resources", "value": LITTLE}]
    overlay = {
        "resources": [os.path.relpath(ROOT / "deploy/kubernetes", tmp_path)],
        "images": [{"name": "gradwire", "newName": name, "newTag": tag}],
        "patches": [{"target": {"group": "apps"}, "patch": yaml.safe_dump(smaller)}],
    }
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(overlay))
    namespace.kubectl("apply", "--kustomize", tmp_path)
    namespace.connect()
    namespace.variables["GRADWIRE_TLS"] = tmp_path / "pki/operator"
    assert (
        namespace.gradwire("submit", job.file, "--wait")["digest"] == job.train().result["digest"]
    )


def test_workers_read_a_data_volume_without_tls_and_with_servers_beside_them(
    kubernetes, namespace, job
):
    namespace.kubectl("create", "configmap", "corpus", f"--from-file={job.data}")
    values = chart_values(
        kubernetes.image,
        workers={"replicas": 1, "data": {"volume": {"configMap": {"name": "corpus"}}}},
        servers={"replicas": 1, "placement": "beside-workers"},
    )
    values |= {"tls": {"mode": "none"}, "dashboard": {"enabled": True}}
    namespace.helm("install", "gradwire", CHART, values=values)
    namespace.connect()
    mounted = overrides({"data.mounted": "true", "data.path": "/data/text.txt"})
    result = namespace.gradwire("submit", job.file, "--wait", *mounted)
    assert result["digest"] == job.train().result["digest"]


@pytest.mark.skipif(
    os.environ.get("GRADWIRE_FULL_SIZE") != "1",
    reason="its image has 6 GB: set GRADWIRE_FULL_SIZE=1",
)
def test_the_pytorch_job_outlives_an_eviction_with_the_same_bits(kubernetes, namespace):
    if kubernetes.context:
        pytest.skip("only the lab gets the PyTorch image")
    values = chart_values(kubernetes.image, workers={"replicas": 0})
    take_the_operators_certificate(
        namespace, namespace.helm("install", "gradwire", CHART, values=values)
    )
    namespace.connect()
    example = yaml.safe_load((ROOT / "deploy/pytorch-job.yaml").read_text())
    [container] = example["spec"]["template"]["spec"]["containers"]
    container["image"] = "localhost/gradwire:pytorch"
    container["resources"]["limits"] = {"cpu": "500m"}  # so that it lasts

    def train(disturb):
        namespace.create(example)
        wait_until(lambda: [j["workers"] for j in namespace.gradwire("jobs")["jobs"]] == [2], 180)
        disturb()
        namespace.kubectl(
            "wait", "--for=condition=Complete", "job/elastic-example", "--timeout=300s"
        )
        namespace.kubectl("delete", "job/elastic-example")
        result = namespace.gradwire("status", "elastic-example")
        namespace.gradwire("delete", "elastic-example")
        return result

    def evict():
        victim = namespace.get("pods", "--selector=gradwire-client")["items"][0]["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": victim}}
        namespace.create(
            eviction, f"--raw=/api/v1/namespaces/{namespace.name}/pods/{victim}/eviction"
        )

    calm, disturbed = train(lambda: None), train(evict)
    assert "node_drained" in [event["kind"] for event in disturbed["events"]]
    assert disturbed["digest"] == calm["digest"]
