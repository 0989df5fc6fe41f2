"""`scripts/test wheel` unpacks the wheel and names its package in GRADWIRE_BUILD."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from cluster import ROOT
from installed import run
from jobs import Job

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "gradwire/wheel")


def cached(name, make):
    """A directory in the user's cache, which `make` fills unless an earlier run has finished it."""
    directory, finished = CACHE / name, CACHE / f"{name}.finished"
    if not (directory.is_dir() and finished.exists()):
        shutil.rmtree(directory, ignore_errors=True)
        make(directory)
        finished.touch()
    return directory


@pytest.fixture(scope="session")
def wheel():
    (made,) = ROOT.glob("dist/gradwire-*manylinux*.whl")
    return made


@pytest.fixture(scope="session")
def bare_debian():
    """Debian 12 with only apt and Python."""
    if os.geteuid() != 0:
        pytest.skip("debootstrap needs root")
    make = ["unshare", "--mount", "debootstrap", "--variant=minbase", "--include=python3-venv"]
    return cached("debian-12", lambda tree: run(*make, "bookworm", tree))


@pytest.fixture(scope="session")
def conda_python():
    """Its grpcio loads a shared gRPC, of another version than the wheel's."""
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    make = ["micromamba", "create", "-y", "-c", "conda-forge", f"python={version}", "grpcio=1.80"]
    return cached(f"grpcio-{version}", lambda prefix: run(*make, "-p", prefix)) / "bin/python"


@pytest.fixture
def cuobjdump():
    return CACHE / "toolchain/tools/bin/cuobjdump"


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)
