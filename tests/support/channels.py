"""Stock gRPC as a client of any method, with any certificates."""

import grpc
from certificates import NODE


def connect(address, files):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    if not files:
        return grpc.insecure_channel(address, options)
    credentials = grpc.ssl_channel_credentials(
        files["ca.crt"], files.get("tls.key"), files.get("tls.crt")
    )
    return grpc.secure_channel(
        address, credentials, [*options, ("grpc.ssl_target_name_override", NODE)]
    )


def call(channel, method, request=b"\xff", headers=None):
    """The code and words of its first answer. No handler can act on the default request."""
    answers = channel.stream_stream(method)(iter([request]), timeout=30, metadata=headers)
    try:
        next(answers, None)
    except grpc.RpcError as error:
        return error.code(), error.details()
    answers.cancel()
    return grpc.StatusCode.OK, ""
