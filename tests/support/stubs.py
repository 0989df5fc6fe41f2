"""Python's stock gRPC stubs, generated from the .proto files and nothing else."""

import importlib
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

PROTO = Path(__file__).parents[2] / "proto"


def generate(directory):
    """Every message, enum value and stub under its own name, as in `stubs.CoordinatorStub`.

    `directory` is where another process finds the modules.
    """
    files = sorted(PROTO.glob("gradwire/v1/*.proto"))
    outputs = [f"--python_out={directory}", f"--grpc_python_out={directory}"]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTO}"]
    subprocess.run([*protoc, *outputs, *files], check=True, timeout=120)
    sys.path.insert(0, str(directory))
    importlib.reload(importlib.import_module("gradwire"))  # it looks for `v1` as it is imported
    names = {}
    for file in files:
        for suffix in ("pb2", "pb2_grpc"):
            names |= vars(importlib.import_module(f"gradwire.v1.{file.stem}_{suffix}"))
    public = {name: value for name, value in names.items() if name[0].isupper()}
    return SimpleNamespace(**public, directory=directory)


def list_methods(directory):
    """The path of every method in every .proto file."""
    from google.protobuf.descriptor_pb2 import FileDescriptorSet

    described = directory / "descriptors"
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTO}", f"-o{described}"]
    subprocess.run([*protoc, *PROTO.rglob("*.proto")], check=True, timeout=120)
    return [
        f"/{file.package}.{service.name}/{method.name}"
        for file in FileDescriptorSet.FromString(described.read_bytes()).file
        for service in file.service
        for method in service.method
    ]
