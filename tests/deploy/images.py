"""Builds deploy/Dockerfile with no engine and no registry. Its layers stay in the user's cache."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from cluster import ROOT

STORE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "gradwire/images")
BASE = "localhost/bare-debian:12"


def buildah(*arguments, **options):
    """In a mount namespace, so that it leaves nothing mounted, and no cache in /var/lib."""
    (STORE / "lib").mkdir(parents=True, exist_ok=True)
    alone = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /var/lib && exec "$@"']
    store = ["--root", STORE / "layers", "--runroot", STORE / "run", "--storage-driver", "overlay"]
    command = [*alone, STORE / "lib", "buildah", *store, *arguments]
    return subprocess.run(command, **{"check": True, "timeout": 1800, **options})


def build(tag, context, *options):
    steps = ("--isolation=chroot", "--network=host")  # so it makes no bridge, rule or cgroup
    buildah("build", "--pull-never", "--layers", *steps, "--tag", tag, *options, context)
    return tag


def build_from(tag, dockerfile, *options):
    with tempfile.TemporaryDirectory() as context:
        Path(context, "Dockerfile").write_text(dockerfile)
        return build(tag, context, *options)


def make_base():
    """Debian with nothing but apt, in place of debian:12-slim."""
    if buildah("inspect", "--type=image", BASE, check=False, capture_output=True).returncode == 0:
        return
    with tempfile.TemporaryDirectory() as context:
        tree = Path(context, "tree")
        debootstrap = ["debootstrap", "--variant=minbase", "bookworm", tree]
        subprocess.run(["unshare", "--mount", *debootstrap], check=True, timeout=1800)
        for downloads in ("var/cache/apt", "var/lib/apt/lists"):
            shutil.rmtree(tree / downloads)
        (tree / "etc/dpkg/dpkg.cfg.d/no-sync").write_text("force-unsafe-io\n")
        path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        Path(context, "Dockerfile").write_text(f"FROM scratch\nCOPY tree /\nENV PATH={path}\n")
        build(BASE, context)


def build_target(target, *options):
    make_base()
    dockerfile = ("--file", ROOT / "deploy/Dockerfile", f"--build-arg=BASE={BASE}")
    return build(f"localhost/gradwire:{target}", ROOT, *dockerfile, "--target", target, *options)


def build_pytorch():
    """Its pip trusts whom ours does."""
    with tempfile.NamedTemporaryFile("w") as settings:
        mounts = [f"--volume={settings.name}:/etc/pip.conf:ro"]
        if trusted := os.environ.get("PIP_CERT"):
            print("[global]\ncert = /etc/pip.crt", file=settings, flush=True)
            mounts.append(f"--volume={trusted}:/etc/pip.crt:ro")
        return build_target("pytorch", *mounts)


def build_idle():
    """For a pod's sandbox."""
    return build_from("localhost/idle:latest", f'FROM {BASE}\nENTRYPOINT ["sleep", "infinity"]\n')


def archive(tag, directory):
    path = directory / f"{tag.replace('/', '-').replace(':', '-')}.tar"
    buildah("push", "--quiet", tag, f"docker-archive:{path}:{tag}")
    return path


def unpack(tag, tree):
    """`--output` leaves out the last step if that was in the cache, so it gets one that is not."""
    build_from("localhost/unpacked", f"FROM {tag}\nRUN true\n", "--no-cache", f"--output={tree}")


def prune():
    """Removes the layers that no image with a name needs."""
    buildah("rmi", "--prune")
