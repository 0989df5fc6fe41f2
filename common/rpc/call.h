/* A call with one request, for a program that has nothing else to do meanwhile. */
#pragma once

#include "common/rpc/stream.h"

typedef struct gw_call {
    const gw_address *address;
    const char *method;
    const ProtobufCMessage *request;
    const ProtobufCMessageDescriptor *response_type;
    int64_t first_response_ms; /* how long to wait for it; later ones may take any time */
    void (*responded)(void *context, const void *response); /* valid until it returns */
    void *context;
    gw_status (*check)(gw_error *error); /* unless NULL, asked often; a fault ends the call */
} gw_call;

/* Returns when the server has ended the call. */
gw_status gw_call_run(const gw_call *call, gw_error *error);
