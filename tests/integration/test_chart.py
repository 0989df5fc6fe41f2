"""What deploy/ says, without a cluster. tests/deploy runs it on one."""

import base64
import json
import os
import re
import subprocess

import pytest
import yaml
from cluster import ROOT, Cluster
from jobs import add_worker, gradwire, result_of
from watching import find_tool, tool, tool_path

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm"


def attempt(values=None, release="gradwire"):
    options = ("--kube-version", "1.34.0", "--values", "-")
    return tool("helm")("template", release, CHART, *options, feed=json.dumps(values or {}))


def by_kind_and_name(done):
    assert done.returncode == 0, done.stderr
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(done.stdout) if o}


def render(**values):
    return by_kind_and_name(attempt(values))


def pod(objects, role):
    kind = "StatefulSet" if role == "coordinator" else "Deployment"
    spec = objects[kind, f"gradwire-{role}"]["spec"]["template"]["spec"]
    return spec | spec["containers"][0]


def test_helm_finds_no_fault():
    """CI may not skip it."""
    assert not os.environ.get("CI") or find_tool("helm"), "helm is not installed"
    done = tool("helm")("lint", "--strict", "--kube-version", "1.34.0", CHART)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_plain_manifests_are_the_charts():
    path = f"{os.path.dirname(tool_path('helm'))}:{os.environ['PATH']}"
    made = subprocess.check_output([DEPLOY / "kubernetes/render"], env={"PATH": path}, text=True)
    kept = (DEPLOY / "kubernetes/gradwire.yaml").read_text()
    assert sorted(made.split("---\n")) == sorted(kept.split("---\n"))
    built = by_kind_and_name(tool("kubectl")("kustomize", DEPLOY / "kubernetes"))
    assert built == render(tls={"mode": "existing"})


def test_every_file_names_the_programs_version():
    version = gradwire("--version").stdout.split()[1]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (version, version)
    files = [path for top in (DEPLOY, ROOT / "docs") for path in top.rglob("*") if path.is_file()]
    texts = "".join(path.read_text() for path in [*files, ROOT / "README.md"])
    assert set(re.findall(r"gradwire[:_](\d+\.\d+\.\d+)", texts)) == {version}


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"worker": {"replicas": 1}}, "worker"),
        ({"workers": {"replica": 1}}, "replica"),
        ({"workers": {"replicas": -1}}, "replicas"),
        ({"workers": {"gracePeriodSeconds": 5}}, "gracePeriodSeconds"),
        ({"workers": {"cacheSize": "20G"}}, "cacheSize"),
        ({"servers": {"placement": "beside"}}, "placement"),
        ({"servers": {"maxUnavailable": 0}}, "maxUnavailable"),
        ({"tls": {"mode": False}}, "mode"),
    ],
)
def test_a_wrong_value_is_refused_by_its_name(values, named):
    done = attempt(values)
    assert done.returncode != 0
    assert named in done.stderr


def test_releases_do_not_share_names_and_a_long_one_is_refused():
    first, second = (by_kind_and_name(attempt(release=name)) for name in ("a", "b"))
    assert not first.keys() & second.keys()
    assert "longer than 40" in attempt(release="a" * 40).stderr


def test_the_generated_certificates_run_a_job_and_keep_the_roles_apart(job, tmp_path):
    objects = render()
    for role in ("node", "operator"):
        (tmp_path / role).mkdir()
        for name, content in objects["Secret", f"gradwire-{role}"]["data"].items():
            (tmp_path / role / name).write_bytes(base64.b64decode(content))
    with Cluster(tls=tmp_path / "node") as cluster:
        cluster.add("server")
        add_worker(cluster)
        assert result_of(job.submit(cluster, "--wait", "--tls", tmp_path / "operator"))[0] == 0
        assert "wrong role" in result_of(job.submit(cluster))[1]["error"]


def test_other_sources_of_certificates_leave_no_key_in_the_release():
    existing = render(tls={"mode": "existing", "nodeSecret": "mine"})
    assert pod(existing, "server")["volumes"][0]["secret"]["secretName"] == "mine"
    plain = render(tls={"mode": "none"})
    assert "--insecure" in pod(plain, "server")["args"]
    assert "volumes" not in pod(plain, "server")

    managed = render(tls={"mode": "cert-manager"})
    chain, name = [], "gradwire-node"
    while ("Certificate", name) in managed:
        issuer = managed["Issuer", managed["Certificate", name]["spec"]["issuerRef"]["name"]]
        chain += issuer["spec"]
        name = issuer["spec"].get("ca", {}).get("secretName")
    assert chain == ["ca", "selfSigned"]

    issuer = {"name": "ours", "kind": "ClusterIssuer"}
    issued = render(tls={"mode": "cert-manager", "issuerRef": issuer})
    for role in ("node", "operator"):
        spec = issued["Certificate", f"gradwire-{role}"]["spec"]
        assert (spec["dnsNames"], spec["issuerRef"]) == ([f"{role}.gradwire.internal"], issuer)
    assert "Issuer" not in {kind for kind, _ in issued}
    assert "Secret" not in {kind for kind, _ in [*existing, *plain, *managed, *issued]}


def test_workers_on_spot_gpus_take_their_servers_along():
    spot = {"key": "spot", "operator": "Exists"}
    objects = render(
        workers={"gpu": True, "tolerations": [spot], "nodeSelector": {"pool": "gpus"}},
        servers={"placement": "beside-workers"},
    )
    worker, server = pod(objects, "worker"), pod(objects, "server")
    assert worker["image"] == server["image"] + "-cuda"
    assert worker["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert worker["nodeSelector"] == {"pool": "gpus"}
    assert "--device=cuda" in worker["args"]
    assert [each["key"] for each in worker["tolerations"]] == ["spot", "nvidia.com/gpu"]
    assert server["tolerations"] == worker["tolerations"]
    [rule] = server["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert rule["labelSelector"] == objects["Deployment", "gradwire-worker"]["spec"]["selector"]
    assert "nvidia.com/gpu" not in server["resources"]["limits"]
    assert "tolerations" not in pod(objects, "coordinator")


def test_a_claim_of_data_cannot_be_written_even_by_the_kubelet():
    data = {"volume": {"persistentVolumeClaim": {"claimName": "corpora"}}}
    volumes = pod(render(workers={"data": data}), "worker")["volumes"]
    claim = {"claimName": "corpora", "readOnly": True}
    assert {"name": "data", "persistentVolumeClaim": claim} in volumes


def test_replicas_may_be_none_or_left_to_others():
    objects = render(workers={"replicas": 0}, servers={"replicas": None})
    assert objects["Deployment", "gradwire-worker"]["spec"]["replicas"] == 0
    assert "replicas" not in objects["Deployment", "gradwire-server"]["spec"]


def test_no_rule_of_the_network_policy_is_open_to_all():
    for scrapers in ([], [{"podSelector": {"matchLabels": {"app": "prometheus"}}}]):
        policy = render(networkPolicy={"scrapers": scrapers})["NetworkPolicy", "gradwire"]["spec"]
        assert all(rule["from"] for rule in policy["ingress"])
        assert len(policy["ingress"]) == 1 + len(scrapers)
    job = yaml.safe_load((DEPLOY / "pytorch-job.yaml").read_text())
    labels = job["spec"]["template"]["metadata"]["labels"]
    assert {"podSelector": {"matchLabels": labels}} in policy["ingress"][0]["from"]


def test_prometheus_and_grafana_find_their_parts():
    objects = render(
        podMonitor={"enabled": True, "labels": {"a": "b"}}, dashboard={"enabled": True}
    )
    monitor = objects["PodMonitor", "gradwire"]
    assert monitor["metadata"]["labels"]["a"] == "b"
    [endpoint] = monitor["spec"]["podMetricsEndpoints"]
    assert endpoint["port"] in [port["name"] for port in pod(objects, "worker")["ports"]]
    shipped = objects["ConfigMap", "gradwire-dashboard"]["data"]["gradwire.json"]
    assert json.loads(shipped) == json.loads((CHART / "dashboard.json").read_text())


def test_the_compose_file_hands_on_the_address_and_the_certificates(monkeypatch):
    def services():
        options = ("--file", DEPLOY / "compose.yaml", "--profile", "gpu")
        done = tool("docker-compose")(*options, "config", "--format", "json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["services"].values()

    monkeypatch.delenv("GRADWIRE_NODE_TLS", raising=False)
    assert {service["environment"]["GRADWIRE_TLS"] for service in services()} == {""}
    monkeypatch.setenv("GRADWIRE_NODE_TLS", "/pki/node")
    monkeypatch.setenv("GRADWIRE_COORDINATOR", "head:1")
    for service in services():
        mounts = {volume["target"]: volume["source"] for volume in service["volumes"]}
        assert mounts[service["environment"]["GRADWIRE_TLS"]] == "/pki/node"
        assert service["environment"]["GRADWIRE_COORDINATOR"] == "head:1"
