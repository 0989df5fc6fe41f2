"""Whatever a peer, a request or a job file names stays text, in paths, SQL, logs and terminals."""

import json
import queue
import re

import grpc
import pytest
from cluster import Cluster
from jobs import gradwire, tree

# It would retitle and clear a terminal, forge a line of a log, and end a string of SQL or JSON.
WILD = "mark\x1b]0;x\x07\x1b[2J\x9b2J\r\nforged '); DROP TABLE jobs; -- \" %s%n"
BAD_NAMES = [WILD, "../up", "a/b", "/root", "..", ".hidden", "-flag", "a b", "é", "z" * 64]
CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f]")


@pytest.fixture(scope="module")
def site():
    with Cluster() as cluster, grpc.insecure_channel(cluster.address) as channel:
        cluster.channel = channel
        cluster.add("server")
        yield cluster


def assert_is_text(text):
    assert not CONTROL.search(text), repr(text)
    assert "\nforged" not in text


def refusal(call):
    with pytest.raises(grpc.RpcError) as caught:
        list(call())
    assert caught.value.code() in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.ABORTED)
    assert_is_text(caught.value.details())
    return caught.value.details()


def job_request(stubs, name, path="/data"):
    settings = {"name": name, "model.from": path, "data.path": path}
    settings |= {"train.steps": "1", "train.batch": "1"}
    return stubs.SubmitJobRequest(settings=[{"key": k, "value": v} for k, v in settings.items()])


def registration(stubs, **fields):
    usual = {"protocol_version": 2, "process_id": 7, "role": stubs.ROLE_TRAINER}
    return stubs.NodeMessage(registration={**usual, "codecs": [stubs.CODEC_INT8], **fields})


@pytest.mark.parametrize("name", BAD_NAMES)
def test_no_call_takes_a_name_that_is_not_plain(site, stubs, name):
    service, peer = stubs.CoordinatorStub(site.channel), stubs.PeerStub(site.channel)
    before = set(tree(site.state.parent))
    assert "is not a name" in refusal(lambda: service.SubmitJob(job_request(stubs, name)))
    named = registration(stubs, name=name)
    assert "is not a name" in refusal(lambda: service.Attend(iter([named])))
    join = stubs.NodeMessage(join={"fixed": {"job_name": name, "world": 1}})
    rank = [registration(stubs, role=stubs.ROLE_LIBRARY), join, stubs.NodeMessage(leave={})]
    assert "is not a name" in list(service.Attend(iter(rank)))[-1].release.fault.message
    for method in (service.GetJob, service.CancelJob, service.DeleteJob, service.ReadLog):
        assert "no job named" in refusal(lambda m=method: m(stubs.JobRequest(name=name)))
    assert "no node named" in refusal(lambda: service.DrainNode(stubs.NodeRequest(name=name)))
    for pulled in (name, f"output/{name}"):
        refusal(lambda p=pulled: peer.Pull(iter([stubs.PullRequest(name=p)])))
    for job_id in (0, 1):
        label = stubs.Delivery(label={"name": name, "job_id": job_id})
        refusal(lambda first=label: service.Upload(iter([first])))
    assert set(tree(site.state.parent)) == before
    assert_is_text(site.log.read_text())


def test_an_input_or_a_pull_cannot_name_a_file_outside_its_directory(site, stubs):
    service, peer = stubs.CoordinatorStub(site.channel), stubs.PeerStub(site.channel)
    for identity, file in [("../" * 21 + "a", ""), ("a" * 64, ".."), ("a" * 64, "../../x")]:
        request = job_request(stubs, "inputs")
        request.inputs.add(key="data.path", id=identity, file=file)
        assert "bad id or file name" in refusal(lambda r=request: service.SubmitJob(r))
    service.SubmitJob(job_request(stubs, "pulled"))
    service.CancelJob(stubs.JobRequest(name="pulled"))
    (site.state / "jobs/pulled").mkdir(parents=True, exist_ok=True)
    for part in ("..", "../..", "/etc", "step-1/../.."):
        first = stubs.PullRequest(name=f"output/pulled/{part}")
        assert "not the name of a checkpoint" in refusal(lambda f=first: peer.Pull(iter([f])))


def test_what_a_node_says_is_shown_and_stored_as_text(site, stubs):
    def shown(*command):
        plain = gradwire(*command, "--coordinator", site.address)
        as_json = gradwire(*command, "--coordinator", site.address, "--json")
        assert_is_text(plain.stdout + plain.stderr + as_json.stdout + as_json.stderr)
        assert not re.search(r"\\[nr]|\\u00[019]", json.dumps(as_json.lines))
        return plain.stdout + plain.stderr

    service, said = stubs.CoordinatorStub(site.channel), queue.SimpleQueue()
    said.put(registration(stubs, device=WILD))
    session = service.Attend(iter(said.get, None))
    job_id = service.SubmitJob(job_request(stubs, "wild", f"/{WILD}")).job_id
    next(message for message in session if message.HasField("assignment"))
    assert "mark?" in shown("nodes")
    said.put(stubs.NodeMessage(notice={"job_id": job_id, "text": WILD}))
    fault = {"cause": stubs.CAUSE_INVALID, "message": WILD}
    said.put(stubs.NodeMessage(failure={"job_id": job_id, "fault": fault}))
    next(message for message in session if message.HasField("release"))
    said.put(None)
    site.coordinator.kill()
    site.coordinator.wait()
    site.start_coordinator()
    for command in ("status", "logs", "wait"):
        assert 'DROP TABLE jobs; -- " %s%n' in shown(command, "wild")
    assert "wild" in shown("jobs")
    assert_is_text(site.log.read_text())


def test_what_a_job_file_or_a_directory_names_is_shown_as_text(job):
    shards = job.directory / "shards"
    shards.mkdir()
    (shards / f"{WILD}.json").touch()
    (shards / f"{WILD}.txt").touch()
    good, wild = job.file.read_text(), json.dumps(WILD)
    changes = [("tiny", wild), ("seed", wild), ("7", wild), ("text.txt", wild)]
    for old, new in [*changes, ("text.txt", "shards")]:
        job.file.write_text(good.replace(old, new))
        outcome = gradwire(*job.arguments())
        assert outcome.code == 2
        assert "mark?" in outcome.stderr
        assert_is_text(outcome.stdout + outcome.stderr)
