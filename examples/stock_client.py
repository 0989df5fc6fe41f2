r"""Gradwire from Python's stock grpcio, with nothing of its own but the .proto files.

    pip install grpcio grpcio-tools numpy xxhash
    mkdir stubs && export PYTHONPATH=stubs GRADWIRE_COORDINATOR=127.0.0.1:7070
    python -m grpc_tools.protoc -I proto --python_out=stubs --grpc_python_out=stubs \
        proto/gradwire/v1/*.proto

    python examples/stock_client.py train name=demo data.path=/data/text.txt model.layers=2 ...
    python examples/stock_client.py average JOB RANK WORLD IN.npy OUT.npy

`train` submits a job and follows it. It uploads nothing, so the workers need a --data-root that
holds its paths. `average` is one rank of a job that averages an array. docs/protocol.md tells the
order of the messages.
"""

import os
import queue
import secrets
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import grpc
import numpy as np
import xxhash
from gradwire.v1 import aggregator_pb2, aggregator_pb2_grpc, common_pb2, coordinator_pb2_grpc
from gradwire.v1 import coordinator_pb2 as messages
from numpy.typing import NDArray

Array = NDArray[np.float32]


def connect(address: str) -> Any:
    """In plain text."""
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", 32 << 20)]
    return grpc.insecure_channel(address, options)


def train(coordinator: str, settings: dict[str, str]) -> Iterator[Any]:
    """Submits a job, and yields its status at every change until it has ended."""
    with connect(coordinator) as channel:
        stub = coordinator_pb2_grpc.CoordinatorStub(channel)
        lines = [messages.Setting(key=key, value=value) for key, value in settings.items()]
        job = stub.SubmitJob(messages.SubmitJobRequest(settings=lines), timeout=30)
        yield from stub.WatchJob(messages.JobRequest(name=job.name, job_id=job.job_id))


class Stream:
    """A call that goes both ways. Sending never waits."""

    def __init__(self, method: Any) -> None:
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.send = self._outbox.put
        self.replies = method(iter(self._outbox.get, None))


class Rank:
    """A worker whose rank is its slot. It keeps to one plan, so it does not outlive a server."""

    def __init__(
        self, coordinator: str, job: str, rank: int, world: int, shapes: dict[str, Sequence[int]]
    ) -> None:
        self._id, self._rank, self._step = secrets.randbits(63) + 1, rank, 0
        self._is_waiting, self._is_closed = False, threading.Event()
        self._channels = [connect(coordinator)]
        self._session = Stream(coordinator_pb2_grpc.CoordinatorStub(self._channels[0]).Attend)
        self._say(
            registration=messages.Register(
                protocol_version=1,
                process_id=self._id,
                role=messages.ROLE_LIBRARY,
                codecs=[common_pb2.CODEC_NONE],
            )
        )
        every_s = self._await("welcome").heartbeat_ms / 1000
        threading.Thread(target=self._keep_lease, args=[every_s], daemon=True).start()
        manifest = [messages.Tensor(name=name, shape=shape) for name, shape in shapes.items()]
        place = messages.FixedRank(job_name=job, rank=rank, world=world)
        self._say(join=messages.Join(manifest=manifest, fixed=place))
        self._plan = self._await("plan")
        self._channels += [connect(server.address) for server in self._plan.servers]
        stubs = map(aggregator_pb2_grpc.AggregatorStub, self._channels[1:])
        self._servers = [Stream(stub.Exchange) for stub in stubs]

    def _say(self, **kind: Any) -> None:
        self._session.send(messages.NodeMessage(**kind))

    def _await(self, kind: str) -> Any:
        for message in self._session.replies:
            if message.HasField(kind):
                return getattr(message, kind)
            if message.HasField("release"):
                raise RuntimeError(message.release.fault.message or "the job has ended")
        raise RuntimeError("the coordinator ended the session")

    def _keep_lease(self, every_s: float) -> None:
        while not self._is_closed.wait(every_s):
            self._say(heartbeat=messages.Heartbeat(progress=self._step, waiting=self._is_waiting))

    def average(self, tensors: Sequence[Array], weight: int = 1) -> list[Array]:
        """One step: the weighted mean of each tensor over all ranks."""
        plan, self._step, self._is_waiting = self._plan, self._step + 1, True
        step = {"job_id": plan.job_id, "generation": plan.generation, "step": self._step}

        # On the wire the last tensor comes first, and the plan cuts that sequence into chunks.
        values = np.concatenate([tensor.ravel() for tensor in reversed(tensors)], dtype="<f4")
        chunks = np.split(values, np.cumsum(plan.chunk_values)[:-1])
        for index, server in enumerate(plan.chunk_servers):
            self._servers[server].send(
                aggregator_pb2.Contribution(
                    **step,
                    chunk=index,
                    process_id=self._id,
                    slot=self._rank,
                    weight=weight,
                    payload=chunks[index].tobytes(),
                )
            )

        digest = 0
        for server in plan.chunk_servers:
            result = next(self._servers[server].replies)
            chunks[result.chunk][:] = np.frombuffer(result.payload, "<f4")
            digest += xxhash.xxh3_64_intdigest(result.payload, seed=result.chunk)
        self._say(report=messages.Report(**step, digest=digest % 2**64))
        self._await("commit")  # every rank has the same bytes
        self._is_waiting = False

        means = np.split(values, np.cumsum([tensor.size for tensor in reversed(tensors)])[:-1])
        return [mean.reshape(like.shape) for mean, like in zip(means[::-1], tensors, strict=True)]

    def close(self) -> None:
        """The first rank to leave ends the job."""
        self._is_closed.set()
        self._say(leave=messages.Leave())
        for stream in [self._session, *self._servers]:
            stream.send(None)
        for _ in self._session.replies:
            pass
        for channel in self._channels:
            channel.close()


def main() -> int:
    coordinator = os.environ.get("GRADWIRE_COORDINATOR", "127.0.0.1:7070")
    match sys.argv[1:]:
        case ["train", *settings]:
            for job in train(coordinator, dict(setting.split("=", 1) for setting in settings)):
                state = messages.JobState.Name(job.state)
                print(state, f"step {job.step}", f"loss {job.metrics.loss:.4f}", job.digest)
            print(job.fault.message, end="", file=sys.stderr)
            return int(job.state != messages.JOB_STATE_SUCCEEDED)
        case ["average", name, rank, world, source, destination]:
            array = np.load(source).astype(np.float32)
            worker = Rank(coordinator, name, int(rank), int(world), {"array": array.shape})
            np.save(destination, worker.average([array])[0])
            worker.close()
            return 0
    print(__doc__, file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main())
