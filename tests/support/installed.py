"""Commands as a user runs them, with nothing of the checkout in reach."""

import os
import subprocess

from jobs import Outcome


def environment(extra=None):
    hidden = ("GRADWIRE_", "PYTHON", "PKG_CONFIG_PATH", "CMAKE_PREFIX_PATH")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    return kept | {name: str(value) for name, value in (extra or {}).items()}


def attempt(*command, env=None, cwd=None):
    done = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        timeout=800,
        env=environment(env),
        cwd=cwd,
        check=False,
    )
    return Outcome(done.returncode, done.stdout, done.stderr)


def run(*command, env=None, cwd=None):
    """What a command that must succeed prints."""
    outcome = attempt(*command, env=env, cwd=cwd)
    assert outcome.code == 0, outcome.stdout + outcome.stderr
    return outcome.stdout


def run_together(cluster, commands, env=None, cwd=None):
    """What each prints. They find the cluster through the environment, and must all succeed."""
    env = environment({"GRADWIRE_COORDINATOR": cluster.address, **(env or {})})
    processes = [
        subprocess.Popen(list(map(str, one)), stdout=subprocess.PIPE, text=True, env=env, cwd=cwd)
        for one in commands
    ]
    cluster.processes += processes
    outputs = [process.communicate(timeout=300)[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    return outputs
