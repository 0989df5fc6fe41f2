"""Disks that are small, slow or failing, for the commands that are put after their `host`."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest
from cluster import ROOT
from jobs import in_mount_namespace, wait_until


class FaultyDisk:
    def __init__(self, path, scratch):
        library, source = scratch / "faulty_disk.so", ROOT / "tests/support/faulty_disk.c"
        subprocess.run(
            ["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", library, source], check=True
        )
        sanitizer = os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0"
        self.host = [
            "env",
            f"LD_PRELOAD={library}",
            f"FAULTY_DISK={path}",
            f"ASAN_OPTIONS={sanitizer}",
        ]
        self.path = path

    @contextlib.contextmanager
    def fault(self, name):
        """Gives a context in which the disk has one of the faults of faulty_disk.c."""
        switch = self.path.with_suffix(f".{name}")
        switch.touch()
        try:
            yield
        finally:
            switch.unlink()


class SmallDisk:
    """A file system that only the commands after `host` see. It outlasts their restarts."""

    def __init__(self, path, mebibytes=16):
        self.size = mebibytes << 20
        mount = in_mount_namespace(f"mount -t tmpfs -o size={self.size} none {path}")
        self.holder = subprocess.Popen([*mount, "sleep", "7200"])
        wait_until(lambda: Path(f"/proc/{self.holder.pid}/comm").read_text() == "sleep\n")
        self.host = ["nsenter", f"-t{self.holder.pid}", "-U", "-m", "--preserve-credentials"]
        self.path = Path(f"/proc/{self.holder.pid}/root{path}")

    def fill(self, leaving=0):
        filler = self.path / "filler"
        with pytest.raises(OSError, match="No space"), filler.open("ab") as file:
            file.write(bytes(2 * self.size))
        os.truncate(filler, filler.stat().st_size - leaving)

    def use_up_reserve(self):
        os.truncate(self.path / "reserve", 0)
        self.fill()

    def make_room(self):
        (self.path / "filler").unlink()

    def close(self):
        self.holder.kill()
        self.holder.wait()
