"""The program as a person meets it: help, bad input and output."""

import re
import socket
import subprocess

import pytest
from cluster import PROGRAM, ROOT
from jobs import TINY, gradwire, on_a_terminal

COMMANDS = [
    "run",
    "up",
    "train",
    "coordinator",
    "server",
    "worker",
    "submit",
    "jobs",
    "nodes",
    "status",
    "watch",
    "logs",
    "pause",
    "resume",
    "cancel",
    "delete",
    "completion",
    "wait",
    "checkpoint",
    "drain",
    "fetch",
    "distribute",
    "receive",
    "eval",
    "sample",
    "bench reduce",
    "certs",
    "token create",
    "token list",
    "token revoke",
]
RANK = ["--job", "j", "--rank", 0, "--world", 1, "--size", "1KiB"]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_the_manual_has_its_options(command):
    assert command in gradwire("--help").stdout
    outcome = gradwire(*command.split(), "--help")
    assert outcome.code == 0
    assert outcome.stdout.startswith(f"Usage: gradwire {command}")
    manual = (ROOT / "docs" / "commands.md").read_text() + (ROOT / "docs/job-file.md").read_text()
    options = re.findall(r"^  (--[a-z-]+|[a-z]+\.[a-z_0-9]+) ", outcome.stdout, re.MULTILINE)
    assert "--json" in options
    assert [option for option in options if f"`{option}" not in manual] == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["trian"], "did you mean 'train'?"),
        (["puase", "j"], "did you mean 'pause'?"),
        (["kill", "j"], "did you mean 'cancel'?"),
        (["completion", "fish"], "for bash, but not for 'fish'"),
        (["bench"], "did you mean 'bench reduce'?"),
        (["train"], "JOB.yaml is missing"),
        (["train", "a", "b"], "unexpected argument 'b'"),
        (["train", "absent.yaml"], "could not open absent.yaml"),
        (["train", "a", "--wrokers", 2], "did you mean --workers?"),
        (["train", "a", "--workers", 0], "--workers: 0 is out of range"),
        (["train", "a", "--workers"], "--workers needs a value"),
        (["train", "a", "--output", "--json"], "--output needs a value"),
        (["train", "a", "--device", "tpu"], "'tpu' is not a device"),
        (["run"], "the command is missing"),
        (["run", "python", "train.py"], "Write: gradwire run [options] -- python train.py"),
        (["run", "--workers", 65, "--", "true"], "--workers: 65 is out of range"),
        (["run", "--servers", 0, "--", "true"], "needs at least one"),
        (["run", "--workers", 2, "--", "torchrun", "a.py"], "starts its ranks by itself"),
        (["run", "--join", "gw1.cut", "--", "true"], "malformed, or was cut short"),
        (["run", "--join", "absent", "--", "true"], "is no file that can be read"),
        (["run", "--join", "a", "--output", "b", "--", "true"], "--output has no use"),
        (["server", "--join", "a", "--coordinator", "127.0.0.1:1"], "takes the place of"),
        (["up", "--advertise", "host:1"], "without a port"),
        (["up", "--ttl", "0s"], "--ttl"),
        (["token"], "did you mean 'token create'?"),
        (["token", "create"], "has not run `gradwire up` here"),
        (["coordinator", "--listen=127.0.0.1:0", "--state=s", "--authority=a"], "needs --tls"),
        (["drain"], "NODE is missing"),
        (["status", "j"], "which coordinator?"),
        (["status", "j", "--coordinator", "nowhere"], "write HOST:PORT"),
        (["status", "j", "--coordinator", "127.0.0.1:1", "--tls", "d"], "d/ca.crt is missing"),
        (["coordinator", "--listen", "0.0.0.0:0", "--state", "s"], "pass --insecure"),
    ],
)
def test_bad_usage_exits_with_2_and_names_the_cause(tmp_path, arguments, words):
    outcome = gradwire(*arguments, cwd=tmp_path, env={"GRADWIRE_COORDINATOR": ""})
    assert outcome.code == 2
    assert words in outcome.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("warmup", "warmpu", "job.yaml:5: unknown key 'optimizer.warmpu'; did you mean"),
        ("steps: 12", "steps: 0", "job.yaml:4: train.steps: 0 is out of range"),
        ("heads: 3", "heads: 5", "job.yaml:2: model.heads: 5 heads do not divide the width of 48"),
        ("text.txt", "absent.txt", "job.yaml:3: data.path: could not open"),
        ("text.txt", "empty.txt", "empty.txt is empty"),
        ("text.txt", ".", "has files of more than one kind"),
        ("text.txt", "tokens.bin", "does not look like UTF-8 text"),
        ("context: 19", "context: 50000", "text.txt is too short"),
        ("0.1", "0.001", "job.yaml:3: data.validation: the validation part of"),
        ("name: tiny", "workers: {min: 3}", "would wait forever for 3 workers"),
    ],
)
def test_a_bad_job_exits_with_2_before_anything_starts(job, old, new, words):
    (job.directory / "empty.txt").touch()
    (job.directory / "tokens.bin").write_bytes(b"a\0" * 1000)
    job.file.write_text(TINY.replace(old, new))
    outcome = job.attempt(workers=2)
    assert outcome.code == 2
    assert words in outcome.stderr
    assert words in outcome.result["error"]
    assert not job.output.exists()


def test_a_model_that_does_not_fit_says_what_it_needs_and_what_to_lower(job):
    outcome = job.attempt({"train.batch": 800000, "train.slots": 1, "model.layers": 1000})
    assert outcome.code == 1
    assert re.search(r"it needs [\d.]+ TiB .* lower train.micro_batch", outcome.stderr)


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def test_an_unreachable_coordinator_exits_with_3(job, closed_port):
    patience = ["--connect-timeout", "0.3s"]
    for arguments in (
        ["status", "tiny"],
        ["wait", "tiny", *patience],
        ["checkpoint", "tiny", *patience],
        ["drain", "worker-1", *patience],
        ["submit", job.file, *patience],
        ["bench", "reduce", *RANK],
        ["server", *patience],
        ["worker", *patience],
        ["fetch", "tiny", job.directory / "back", *patience],
        ["jobs", *patience],
        ["nodes", *patience],
        *([name, "tiny", *patience] for name in ("watch", "logs", "pause", "delete")),
        ["receive", "m", job.directory / "back", *patience],
        ["distribute", "m", job.directory, "--receivers", 1, *patience],
    ):
        outcome = gradwire(*arguments, "--coordinator", closed_port)
        assert outcome.code == 3
        assert f"could not reach the coordinator at {closed_port}" in outcome.stderr


def test_a_taken_port_and_a_taken_state_directory_are_refused(cluster, tmp_path):
    for arguments, words in [
        (["coordinator", "--listen", cluster.address, "--state", tmp_path], "already in use"),
        (["server", "--listen", cluster.address, "--coordinator", cluster.address], "in use"),
        (["coordinator", "--listen", "127.0.0.1:0", "--state", cluster.state], "in use by another"),
    ]:
        outcome = gradwire(*arguments)
        assert outcome.code == 2
        assert words in outcome.stderr


def test_a_server_that_advertises_a_wrong_address_is_told_so(cluster, closed_port):
    options = ["--advertise", closed_port, "--connect-timeout", "1s"]
    outcome = gradwire("server", "--coordinator", cluster.address, *options)
    assert outcome.code == 2
    assert f"it advertises {closed_port}, but dialling that failed" in outcome.stderr


def test_json_is_one_object_a_line_and_the_last_is_the_result(job, closed_port):
    proxy = dict.fromkeys(("http_proxy", "grpc_proxy"), f"http://{closed_port}")
    outcome = job.train({"train.log_every": 4}, env=proxy, workers=4)
    assert [line["step"] for line in outcome.lines][:4] == [1, 4, 8, 12]
    result = outcome.result
    assert (result["state"], result["step"], len(result["digest"])) == ("succeeded", 12, 64)
    assert 0 < result["loss"] < outcome.lines[0]["loss"]
    assert result["tokens_per_second"] > 0
    assert 3.8 < result["exchange"]["bytes_raw"] / result["exchange"]["bytes_sent"] < 4
    assert re.search(r"step 8/12  loss \d\.\d+  norm .* tokens/s  ETA", outcome.stderr)
    assert "\r" not in outcome.stderr


def test_a_result_that_cannot_be_written_is_a_failure(job):
    with open("/dev/full", "w") as full:
        done = subprocess.run([PROGRAM, *job.arguments()], stdout=full, timeout=60, check=False)
    assert done.returncode == 1


def test_a_terminal_gets_a_bar(job):
    shown = on_a_terminal(*job.arguments())
    assert re.search(rb"\r\[#+\] 12/12  loss .* ETA", shown)
