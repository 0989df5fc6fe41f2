"""libgradwire's public headers, for ctypes. The GIL is released during every call."""

import ctypes
import functools
from ctypes import (
    POINTER,
    c_bool,
    c_char,
    c_char_p,
    c_double,
    c_int,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any

from gradwire import _paths, _system

DIMENSION_LIMIT = 8
ShouldStop = ctypes.CFUNCTYPE(c_bool, c_void_p)
Release = ctypes.CFUNCTYPE(None, c_size_t)
ELEMENT_TYPES = {"float32": 0, "bfloat16": 2, "float16": 3}
FLOAT32_EXACT, FLOAT32_MAGNITUDE = 1, 4  # each a gw_element_type, like those
STEP = 0  # a gw_errand_kind
SHARED_BYTES = 16384


class Fault(ctypes.Structure):
    _fields_ = (("status", c_int), ("message", c_char * 508))


class Tensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("type", c_int),
        ("dimensions", c_uint32),
        ("shape", c_uint64 * DIMENSION_LIMIT),
    )


class ExchangeOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("coordinator", c_char_p),
        ("job", c_char_p),
        ("rank", c_uint32),
        ("world", c_uint32),
        ("codec", c_char_p),
        ("seed", c_uint64),
        ("bucket_bytes", c_uint64),
        ("in_flight", c_uint32),
        ("timeout_ms", c_uint64),
        ("connect_timeout_ms", c_uint64),
        ("insecure", c_bool),
        ("tls", c_char_p),
        ("device", c_char_p),
        ("should_stop", ShouldStop),
        ("context", c_void_p),
        ("ratio", c_double),
    )


class Step(ctypes.Structure):
    _fields_ = (
        ("number", c_uint64),
        ("job_slots", c_uint32),
        ("slot_count", c_uint32),
        ("slots", POINTER(c_uint32)),
        ("first_number", c_uint64),
    )


class Handle(ctypes.Structure):
    _fields_ = (("opaque", c_uint64 * 2),)


class PushEntry(ctypes.Structure):
    _fields_ = (("tensor", c_size_t), ("gradient", c_void_p), ("average", c_void_p))


class Outcome(ctypes.Structure):
    _fields_ = (
        ("loss", c_double),
        ("finite", c_bool),
        ("non_finite_slot", c_uint32),
        ("non_finite_tensor", c_size_t),
    )


class Statistics(ctypes.Structure):
    _fields_ = (
        ("steps", c_uint64),
        ("bytes_raw", c_uint64),
        ("bytes_sent", c_uint64),
        ("bytes_received", c_uint64),
        ("communication_seconds", c_double),
        ("exposed_seconds", c_double),
        ("hidden_share", c_double),
        ("bytes_per_second", c_double),
    )


class Setting(ctypes.Structure):
    _fields_ = (("key", c_char_p), ("value", c_char_p))


class Trait(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("value", c_char_p),
        ("scope", c_char_p),
        ("kind", c_int),
        ("sketch", POINTER(c_double)),
        ("sketch_count", c_size_t),
        ("tolerance", c_double),
    )


class ElasticOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("settings", POINTER(Setting)),
        ("setting_count", c_size_t),
        ("listen", c_char_p),
        ("advertise", c_char_p),
        ("kind", c_char_p),
        ("coordinator", c_char_p),
        ("tls", c_char_p),
        ("device", c_char_p),
        ("connect_timeout_ms", c_uint64),
        ("insecure", c_bool),
        ("should_stop", ShouldStop),
        ("context", c_void_p),
        ("traits", POINTER(Trait)),
        ("trait_count", c_size_t),
        ("on_change", c_char_p),
        ("replays", c_bool),
    )


class Errand(ctypes.Structure):
    _fields_ = (
        ("kind", c_int),
        ("exchange", c_void_p),
        ("step", POINTER(Step)),
        ("digest", c_char_p),
        ("may_show", c_bool),
        ("is_last", c_bool),
        ("leads", c_bool),
    )


class File(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("bytes", c_void_p), ("size", c_size_t))


# These return a status, and take a gw_error after the arguments that stand here.
_FALLIBLE: dict[str, list[Any]] = {
    "gw_exchange_open": [POINTER(ExchangeOptions), POINTER(Tensor), c_size_t, POINTER(c_void_p)],
    "gw_exchange_bind": [c_void_p, c_size_t, c_void_p],
    "gw_exchange_next": [c_void_p, POINTER(POINTER(Step))],
    "gw_exchange_begin": [c_void_p, c_uint32, c_uint64],
    "gw_exchange_push": [c_void_p, c_size_t, c_void_p, POINTER(Handle)],
    "gw_exchange_push_many": [c_void_p, POINTER(PushEntry), c_size_t],
    "gw_exchange_flush": [c_void_p, POINTER(Handle)],
    "gw_exchange_reuse": [c_void_p, c_uint32, POINTER(Handle), POINTER(c_bool)],
    "gw_exchange_set_loss": [c_void_p, c_uint32, c_double],
    "gw_exchange_commit": [c_void_p, POINTER(POINTER(Outcome))],
    "gw_handle_wait": [c_void_p, Handle, c_int64],
    "gw_elastic_open": [POINTER(ElasticOptions), POINTER(Tensor), c_size_t, POINTER(c_void_p)],
    "gw_elastic_next": [c_void_p, POINTER(POINTER(Errand))],
    "gw_elastic_show": [c_void_p, POINTER(File), c_size_t],
    "gw_elastic_lend": [c_void_p, POINTER(File), c_size_t, Release, c_size_t],
    "gw_elastic_log": [c_void_p, c_char_p, c_double],
    "gw_elastic_share": [c_void_p, c_uint64, c_char_p, c_size_t],
    "gw_elastic_shared": [c_void_p, c_uint64, c_void_p, POINTER(c_size_t)],
    "gw_elastic_claim": [c_void_p, c_uint64, POINTER(c_bool)],
}

# The result, and then the arguments.
_INFALLIBLE: dict[str, list[Any]] = {
    "gw_exchange_close": [None, c_void_p],
    "gw_exchange_abort": [None, c_void_p, c_char_p],
    "gw_exchange_set_stream": [None, c_void_p, c_void_p],
    "gw_exchange_suspend": [None, c_void_p, c_uint32],
    "gw_exchange_statistics": [POINTER(Statistics), c_void_p],
    "gw_elastic_close": [None, c_void_p, c_char_p],
    "gw_elastic_fail": [None, c_void_p, c_char_p],
    "gw_elastic_file": [c_void_p, c_void_p, c_char_p, POINTER(c_size_t)],
    "gw_elastic_set_fingerprint": [None, c_void_p, c_uint64],
    "gw_elastic_set_metric": [None, c_void_p, c_int, c_double],
    "gw_elastic_stop": [None, c_void_p],
    "gw_elastic_note_progress": [c_bool, c_void_p],
    "gw_elastic_drain": [None, c_void_p],
}


@functools.cache
def load() -> ctypes.CDLL:
    library = _system.load(_paths.library())
    for name, arguments in _FALLIBLE.items():
        getattr(library, name).argtypes = [*arguments, POINTER(Fault)]
    for name, (result, *arguments) in _INFALLIBLE.items():
        getattr(library, name).restype = result
        getattr(library, name).argtypes = arguments
    return library
