"""`python -m gradwire.tokenize`, from the package's sources."""

import os
import subprocess
import sys

from cluster import ROOT
from jobs import Outcome

COMMAND = [sys.executable, "-m", "gradwire.tokenize"]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT / "python")}


def tokenize(*arguments, **options):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=300,
        env=ENVIRONMENT,
        check=False,
        **options,
    )
    return Outcome(done.returncode, done.stdout, done.stderr)
