"""A user's shell on some machine, with a home of its own and no setting for any cluster."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from cluster import BUILD, PROGRAM, ROOT
from jobs import Outcome, is_running, wait_until

SCRIPT = [sys.executable, ROOT / "tests/support/paced_script.py"]


class Started:
    def __init__(self, command, directory, number, env):
        self._files = [directory / f"{name}-{number}" for name in ("stdout", "stderr")]
        with self._files[0].open("w") as stdout, self._files[1].open("w") as stderr:
            self.process = subprocess.Popen(
                [*map(str, command)], stdout=stdout, stderr=stderr, cwd=directory, env=env
            )

    @property
    def stdout(self):
        return self._files[0].read_text()

    @property
    def stderr(self):
        return self._files[1].read_text()

    def await_words(self, pattern, seconds=120):
        def found():
            has_ended = self.process.poll() is not None
            match = re.search(pattern, self.stdout + self.stderr, re.MULTILINE)
            assert match or not has_ended, self.stderr
            return match

        return wait_until(found, seconds)

    def ready(self):
        return json.loads(self.await_words(r'^{"event": ?"ready".*}$')[0])

    def finish(self):
        return Outcome(self.process.wait(timeout=180), self.stdout, self.stderr)


class Shell:
    """`host` is what to put before a command, for it to run on this shell's machine."""

    def __init__(self, home, host=()):
        home.mkdir()
        self.home, self._host, self._started = home, host, []
        self.state = home / "state/gradwire"
        self.env = {
            name: value for name, value in os.environ.items() if not name.startswith("GRADWIRE_")
        } | {
            "XDG_STATE_HOME": str(self.state.parent),
            "XDG_CACHE_HOME": str(home / "cache"),
            "GRADWIRE_LIBRARY": str(BUILD / "lib/libgradwire.so"),
            "PYTHONPATH": str(ROOT / "python"),
            "GLOO_SOCKET_IFNAME": "lo",
        }

    def start_command(self, *command, **variables):
        where = self.home, len(self._started), self.env | variables
        self._started.append(Started([*self._host, *command], *where))
        return self._started[-1]

    def start(self, *arguments, **variables):
        return self.start_command(PROGRAM, *arguments, **variables)

    def gradwire(self, *arguments, **variables):
        return self.start(*arguments, **variables).finish()

    def ask(self, *arguments):
        outcome = self.gradwire(*arguments, "--json")
        assert outcome.code == 0, outcome.stderr
        return outcome.result

    def processes(self):
        """Each that descends from this shell, whoever its parent is now, with its arguments."""
        mark, found = f"XDG_STATE_HOME={self.state.parent}".encode(), {}
        for place in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if mark in (place / "environ").read_bytes().split(b"\0") and is_running(place.name):
                    found[int(place.name)] = (place / "cmdline").read_text().split("\0")
        return found

    def signal_all(self, number):
        for pid in sorted(self.processes()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def close(self):
        wait_until(lambda: self.signal_all(signal.SIGKILL) or not self.processes())
        for each in self._started:
            each.process.wait()
            print(each.process.args, each.stderr[-5000:])  # shown on failure
