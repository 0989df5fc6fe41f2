"""neighbours.py PACKAGES NAME...: loads gradwire, grpc and torch in that order, and uses them all.

PACKAGES is a directory to look in after this Python's own. Prints the files that are mapped.
"""

import os
import sys
from pathlib import Path


def load_gradwire():
    import numpy

    import gradwire

    exchange = gradwire.Exchange(f"job-{os.getpid()}", {"x": 300000}, rank=0, world=1)

    def use(turn):
        values = numpy.full(300000, turn, numpy.float32)
        return exchange.average({"x": values}).finite and (values == turn).all()

    return use


def load_grpc():
    import grpc

    files = [Path(os.environ["GRADWIRE_TLS"], name) for name in ("ca.crt", "tls.key", "tls.crt")]
    channel = grpc.secure_channel(
        os.environ["GRADWIRE_COORDINATOR"],
        grpc.ssl_channel_credentials(*(file.read_bytes() for file in files)),
        [
            ("grpc.enable_http_proxy", 0),
            ("grpc.ssl_target_name_override", "node.gradwire.internal"),
        ],
    )
    check = channel.unary_unary("/grpc.health.v1.Health/Check")
    check(b"", timeout=60)
    return lambda turn: check(b"", timeout=60) == b"\x08\x01"  # status: SERVING


def load_torch():
    import torch

    ones = torch.ones(256, 256)
    return lambda turn: (ones @ (turn * ones)).mean() == 256 * turn


sys.path.append(sys.argv[1])
users = [globals()[f"load_{name}"]() for name in sys.argv[2:]]
assert all(use(turn) for turn in range(20) for use in users)
print(Path("/proc/self/maps").read_text())
