"""A tiny job on disk, and ways to run the program on it."""

import contextlib
import hashlib
import json
import os
import pty
import random
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from cluster import PROGRAM, last_json

TINY = """\
name: tiny
model: {layers: 2, heads: 3, width: 48, context: 19}
data: {path: text.txt, validation: 0.1}
train: {steps: 12, batch: 10, slots: 4, seed: 7}
optimizer: {lr: 3e-3, warmup: 2}
"""


@dataclass
class Outcome:
    code: int
    stdout: str
    stderr: str

    @property
    def result(self):
        return last_json(self.stdout)

    @property
    def lines(self):
        return [json.loads(line) for line in self.stdout.splitlines()]


def gradwire(*arguments, env=None, cwd=None):
    done = subprocess.run(
        [PROGRAM, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=300,
        env={**os.environ, **(env or {})},
        cwd=cwd,
        check=False,
    )
    return Outcome(done.returncode, done.stdout, done.stderr)


def command(cluster, *arguments):
    return gradwire(*arguments, "--coordinator", cluster.address)


def on_a_terminal(*arguments):
    """What a command that succeeds shows there."""
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm"}
    command = [PROGRAM, *map(str, arguments)]
    subprocess.run(command, stdout=theirs, stderr=theirs, env=env, timeout=60, check=True)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):
        while piece := os.read(ours, 65536):
            shown += piece
    os.close(ours)
    return shown


def overrides(settings):
    return [f"--set={key}={value}" for key, value in (settings or {}).items()]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


class Job:
    def __init__(self, directory):
        self.directory = directory
        self.file = directory / "job.yaml"
        self.data = directory / "text.txt"
        self.runs = 0
        words = ["gradient", "bucket", "slot", "server", "worker", "the", "of", "sums"]
        self.data.write_text(" ".join(random.Random(1).choices(words, k=2000)))
        self.file.write_text(TINY)

    def arguments(self, settings=None, **flags):
        self.runs += 1
        self.output = self.directory / f"output-{self.runs}"
        flags = {"device": "cpu", "threads": 1, "output": self.output, **flags}
        options = [f"--{name}={value}" for name, value in flags.items()]
        return ["train", self.file, *options, *overrides(settings)]

    def attempt(self, settings=None, env=None, **flags):
        return gradwire(*self.arguments(settings, **flags), "--json", env=env)

    def train(self, settings=None, env=None, **flags):
        outcome = self.attempt(settings, env, **flags)
        assert outcome.code == 0, outcome.stderr
        return outcome

    def submit(self, cluster, *flags, settings=None):
        return cluster.spawn("submit", self.file, *flags, *overrides(settings))


def result_of(process):
    result = last_json(process.communicate(timeout=120)[0])
    return process.returncode, result


def add_worker(cluster, *options, **where):
    usual = ["--device", "cpu", "--threads", 1, "--data-root", tempfile.gettempdir()]
    return cluster.add("worker", *usual, *options, **where)


def weights_digest(directory):
    """As a job's `digest` is defined."""
    content = (directory / "model.safetensors").read_bytes()
    return hashlib.sha256(content[8 + int.from_bytes(content[:8], "little") :]).hexdigest()


def history(output):
    """What each whole line of a job's metrics has that no fault may change."""
    lines = map(json.loads, (output / "metrics.jsonl").read_text().split("\n")[:-1])
    fields = ("step", "loss", "aux_loss", "gradient_norm", "learning_rate", "val_loss")
    return [{field: line.get(field) for field in fields} for line in lines]


def slots_computed(trace):
    """Each step and slot whose passes ran to their end."""
    events = json.loads(trace.read_text())
    return [
        (each["args"]["step"], each["args"]["slot"]) for each in events if each["name"] == "slot"
    ]


def tree(directory):
    """What a directory holds, with links followed: the SHA-256 of each file, and each directory."""
    found = {}
    for parent, directories, files in os.walk(directory, followlinks=True):
        for name in directories + files:
            path = Path(parent, name)
            found[path.relative_to(directory)] = name in files and file_facts(path)
    return found


def file_facts(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest(), os.access(path, os.X_OK)


def in_mount_namespace(mount):
    """What to put before a command, for it alone to see the file system after `mount`."""
    prefix = ["unshare", "--mount", "--map-root-user", "sh", "-c", f'{mount} && exec "$@"', "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("this machine does not allow a mount namespace")
    return prefix


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rsplit(") ")[-1][0] != "Z"
    return False
