"""A tiny job on disk, and ways to run the program on it."""

import json
import os
import random
import subprocess
import time
from dataclasses import dataclass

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
        flags = {"device": "cpu", "output": self.output, **flags}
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
