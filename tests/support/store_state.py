"""Writes the state of a coordinator with three elastic jobs, for tests/fixtures.

    store_state.py DIRECTORY

GRADWIRE_BUILD and PYTHONPATH choose the version that writes it. The jobs' paths go through the
coordinator's working directory, so that the state opens anywhere.
"""

import contextlib
import json
import os
import shutil
import sqlite3
import sys
from pathlib import Path

from cluster import Cluster, read_json
from jobs import command
from programs import LIBRARY
from rerun_cases import Script, train

SCRIPT = Script(optimizer="Adam", options={"settings": {"checkpoint.every": 0}})
SCRIPTS = {
    "finished": SCRIPT.but(steps=10),
    "interrupted": SCRIPT,
    "forgetful": SCRIPT.but(forgets_scheduler=True),
}


def move_to(cluster, directory):
    """Replaces the cluster's coordinator with one whose state is that directory."""
    cluster.coordinator.terminate()
    cluster.coordinator.wait()
    listen, inside = ("--listen", cluster.address), ("env", "-C", directory)
    cluster.coordinator = cluster.spawn(
        "coordinator", *listen, "--state=/proc/self/cwd", host=inside
    )
    read_json(cluster.coordinator)


def store(directory):
    directory.mkdir()
    with Cluster() as cluster:
        move_to(cluster, directory)
        cluster.add("server")
        os.environ.update(GRADWIRE_COORDINATOR=cluster.address, GRADWIRE_LIBRARY=str(LIBRARY))
        for name, script in SCRIPTS.items():
            with contextlib.suppress(SystemExit):
                train(script, name, None if name == "finished" else 9, "SIGTERM")
        fields = ("state", "steps", "slots", "checkpoint_step", "digest")
        results = {name: command(cluster, "status", name, "--json").result for name in SCRIPTS}
    statuses = {name: {k: r[k] for k in fields if k in r} for name, r in results.items()}
    (directory / "statuses.json").write_text(json.dumps(statuses, indent=2) + "\n")
    with contextlib.closing(sqlite3.connect(directory / "coordinator.db")) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        lines = [*database.iterdump(), f"PRAGMA user_version = {version};", ""]
    (directory / "coordinator.sql").write_text("\n".join(lines))
    for name in ("coordinator.db", "reserve"):
        (directory / name).unlink()
    for unneeded in (*directory.glob("jobs/*/tensorboard"), directory / "inputs"):
        shutil.rmtree(unneeded, ignore_errors=True)


if __name__ == "__main__":
    store(Path(sys.argv[1]).absolute())
