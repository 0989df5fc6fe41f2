"""A private cluster for a script that was started with no coordinator, and so works alone."""

import atexit
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

from gradwire import _paths
from gradwire._connection import Error, close_all

_STOP_SECONDS = 30


def is_needed(coordinator: str | None, tls: object) -> bool:
    """A script that has certificates or a token is meant for a cluster, and must not work alone."""
    is_set = any(map(os.environ.get, ("GRADWIRE_COORDINATOR", "GRADWIRE_TLS", "GRADWIRE_JOIN")))
    return coordinator is None and tls is None and not is_set


def _output() -> Path:
    """The same as for `gradwire run`, so that either goes on from the other's checkpoints."""
    main = sys.modules["__main__"]
    module = getattr(getattr(main, "__spec__", None), "name", "").removesuffix(".__main__")
    return Path("runs", module or Path(getattr(main, "__file__", "python")).stem)


def _stop(cluster: "subprocess.Popen[str]", owner: int) -> None:
    if os.getpid() == owner:
        close_all()
        cluster.communicate(timeout=_STOP_SECONDS)


@functools.cache
def coordinator() -> str:
    """The cluster ends with its input, and so also when this process is killed."""
    command = [str(_paths.program()), "run", "--serve", "--json", "--output", str(_output())]
    pipe = subprocess.PIPE
    cluster = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
    assert cluster.stdin
    assert cluster.stdout
    said = json.loads(cluster.stdout.readline() or "{}")
    if "address" not in said:
        cluster.communicate()
        raise Error(
            f"no coordinator is set, and a private one did not start: {said.get('error')}. For"
            " several workers, use `gradwire run --workers N -- python SCRIPT`"
        )
    os.register_at_fork(after_in_child=cluster.stdin.close)
    atexit.register(_stop, cluster, os.getpid())
    return str(said["address"])
