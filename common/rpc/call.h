/* A call with one request, for a program that has nothing else to do meanwhile. */
#pragma once

#include "common/rpc/stream.h"

/* Unless `run` is NULL, it is called often during a call. If it fails, the call ends. */
typedef struct gw_call_check {
    gw_status (*run)(void *context, gw_error *error);
    void *context;
} gw_call_check;

typedef struct gw_call {
    const gw_address *address;
    const char *method;
    const ProtobufCMessage *request;
    const ProtobufCMessageDescriptor *response_type;
    int64_t first_response_ms; /* how long to wait for it; later ones may take any time */
    /* The response is valid until this returns. A fault ends the call. */
    gw_status (*responded)(void *context, const void *response, gw_error *error);
    void *context;
    gw_call_check check;
    gw_security security;
} gw_call;

/* Returns when the server has ended the call. */
gw_status gw_call_run(const gw_call *call, gw_error *error);
