"""Real S3 servers that check signatures, for benchmarks and tests."""

import abc
import contextlib
import http.client
import json
import os
import pathlib
import shutil
import socket
import subprocess
import sys
import time
import unittest
from collections.abc import Callable, Sequence
from typing import Any

import boto3
import botocore.config
import botocore.exceptions

BUCKET = "gradwire"
REGION = "us-east-1"
WRITER = "WRITERACCESSKEY", "writer-secret-0123456789"
READER = "READERACCESSKEY", "reader-secret-0123456789"


def environment_for(endpoint: str, identity: tuple[str, str] = WRITER) -> dict[str, str]:
    """The variables that lead to `endpoint`, and that hide the user's own AWS settings."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_REGION": REGION,
        "AWS_ACCESS_KEY_ID": identity[0],
        "AWS_SECRET_ACCESS_KEY": identity[1],
        "AWS_SESSION_TOKEN": "",
        "AWS_PROFILE": "default",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "*",
    }


def client_for(endpoint: str, identity: tuple[str, str] = WRITER) -> Any:
    config = botocore.config.Config(
        signature_version="s3v4",
        s3={"addressing_style": "path"},
        retries={"total_max_attempts": 1},
        proxies={},
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    session = boto3.Session(*identity, region_name=REGION)
    return session.client("s3", endpoint_url=endpoint, config=config)


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


def _accepts_writes(master: str) -> bool:
    with contextlib.closing(http.client.HTTPConnection(master)) as connection:
        connection.request("GET", f"/dir/assign?collection={BUCKET}")
        return connection.getresponse().status == 200


def _create_bucket(
    endpoint: str, master: str, is_running: Callable[[], bool] = lambda: True
) -> None:
    """Waits until the server stores objects without delay. Only SeaweedFS has a `master`.

    SeaweedFS 4.18 takes one write, and then none until it has run for 15 seconds.
    """
    client = client_for(endpoint)
    deadline = time.monotonic() + 90
    while True:
        with contextlib.suppress(
            botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError
        ):
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=BUCKET)
            if not master or (_accepts_writes(master) and _accepts_writes(master)):
                return
        assert is_running(), "the S3 server has ended"
        assert time.monotonic() < deadline, "the S3 server has not started in time"
        time.sleep(0.1)


class S3Server(abc.ABC):
    """A server with one bucket. It runs from its construction until `stop` or the end of `with`.

    `prefix` comes before its command, as `ip netns exec NAME` does. `environment` and `client` may
    do anything.
    """

    program: str

    def __init__(
        self, directory: pathlib.Path, host: str = "127.0.0.1", prefix: Sequence[object] = ()
    ) -> None:
        places = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
        if not (program := shutil.which(self.program, path=places)):
            raise unittest.SkipTest(f"needs {type(self).__name__}: run scripts/setup --dev")
        self.bucket, self.host = BUCKET, host
        self._directory = pathlib.Path(directory).resolve()
        self._directory.mkdir(parents=True, exist_ok=True)
        self._ports = _free_ports(8)
        self.port = self._ports[0]
        self.endpoint = f"http://{host}:{self.port}"
        self.environment = environment_for(self.endpoint)
        self.client = client_for(self.endpoint)
        within, log = [str(word) for word in prefix], self._directory / "server.log"
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [*within, *self._command(program)],
                cwd=directory,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self.pid = self._process.pid
        addresses = self.endpoint, self._master()
        try:
            if within:  # the server may be out of this process's reach
                subprocess.run([*within, sys.executable, __file__, *addresses], check=True)
            else:
                _create_bucket(*addresses, lambda: self._process.poll() is None)
        except BaseException:
            self.stop()
            print(log.read_text()[-4000:], file=sys.stderr)
            raise

    @abc.abstractmethod
    def _command(self, program: str) -> list[str]: ...

    def _master(self) -> str:
        return ""

    @property
    def reader_environment(self) -> dict[str, str]:
        """That of a user who may only read and list."""
        raise unittest.SkipTest(f"{type(self).__name__} has only one user here")

    def url(self, prefix: str) -> str:
        return f"s3://{self.bucket}/{prefix}"

    def keys(self, prefix: str = "") -> list[str]:
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return sorted(entry["Key"] for page in pages for entry in page.get("Contents", []))

    def read(self, key: str) -> bytes:
        return bytes(self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read())

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def __enter__(self) -> "S3Server":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


class SeaweedFS(S3Server):
    """It takes 16 seconds to start, so tests should share one and use different keys."""

    program = "weed"

    def _command(self, program: str) -> list[str]:
        identities = [
            {"name": name, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": may}
            for name, (key, secret), may in [
                ("writer", WRITER, ["Admin", "Read", "Write", "List", "Tagging"]),
                ("reader", READER, ["Read", "List"]),
            ]
        ]
        config = self._directory / "identities.json"
        config.write_text(json.dumps({"identities": identities}))
        roles = "s3", "master", "volume", "filer"
        names = [f"{role}.{port}" for role in roles for port in ("port", "port.grpc")]
        options = {
            **dict(zip(names, self._ports, strict=True)),
            "dir": self._directory,
            "ip": self.host,
            "ip.bind": self.host,
            "master.peers": "none",
            "master.telemetry": "false",
            "master.volumePreallocate": "false",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 64,
            "volume.minFreeSpace": 0,
            "s3": "true",
            "s3.config": config,
            "s3.iam": "false",
            "s3.port.iceberg": 0,
        }
        flags = [f"-{name}={value}" for name, value in options.items()]
        return [program, "-logtostderr", "server", *flags]

    def _master(self) -> str:
        return f"{self.host}:{self._ports[2]}"

    @property
    def reader_environment(self) -> dict[str, str]:
        return environment_for(self.endpoint, READER)

    def stop(self) -> None:
        super().stop()
        for port in self._ports:  # SeaweedFS names some Unix sockets after its ports
            for path in pathlib.Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink(missing_ok=True)


class MinIO(S3Server):
    program = "minio"

    def _command(self, program: str) -> list[str]:
        variables = [f"MINIO_ROOT_USER={WRITER[0]}", f"MINIO_ROOT_PASSWORD={WRITER[1]}"]
        variables += ["MINIO_BROWSER=off", "MINIO_UPDATE=off", f"HOME={self._directory}"]
        address = f"--address={self.host}:{self.port}"
        return ["env", *variables, program, "server", "--quiet", address, "data"]


if __name__ == "__main__":
    _create_bucket(sys.argv[1], sys.argv[2])
