"""What a test has another user do: `python other_user.py UID ACTION ARGUMENT...`.

It becomes that user only after its imports, since the interpreter may lie where few can read.
"""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import grpc._channel  # grpc would import these only when they are used
import grpc._server
import grpc._utilities


def call(address, *methods):
    """Prints how a stock client's call to each method ends."""
    ends = {}
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        for method in methods:
            answers = channel.stream_stream(method)(iter([b""]), timeout=30)
            try:
                next(answers, None)
                ends[method] = ["OK", ""]
            except grpc.RpcError as error:
                ends[method] = [error.code().name, error.details()]
    print(json.dumps(ends))


class Recorder(grpc.GenericRpcHandler):
    def __init__(self, listens):
        self.listens = listens

    def service(self, details):
        return grpc.stream_stream_rpc_method_handler(self.serve)

    def serve(self, requests, context):
        for _ in requests if self.listens else []:
            print("a message", flush=True)
        return iter([])


def serve(address, manner):
    """Answers every call with success: after it "listens" and prints each message, or "at-once"."""
    server = grpc.server(ThreadPoolExecutor(4), [Recorder(manner == "listens")])
    port = server.add_insecure_port(address)
    server.start()
    print(json.dumps({"port": port}), flush=True)
    signal.pause()


if __name__ == "__main__":
    user, action, *arguments = sys.argv[1:]
    os.setgroups([])
    os.setgid(int(user))
    os.setuid(int(user))
    {"call": call, "serve": serve}[action](*arguments)
