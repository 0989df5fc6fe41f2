/* Starts one write of a call, on the loop's thread or on a helper's.
 *
 * gRPC frames, encrypts and sends a message on the thread that starts the write, so that is the
 * work which a helper takes over. The completion always comes to the call's own loop. */
#pragma once

#include "common/rpc/internal.h"

/* A payload on its way into shared memory. There is none if `to` is NULL. */
typedef struct gw_payload_copy {
    uint8_t *to;
    grpc_slice from; /* a reference, which the writer drops */
} gw_payload_copy;

/* The owner fills in the first four fields, and leaves all alone until `completion` has come. */
typedef struct gw_writer {
    grpc_call *call;
    gw_operation *completion;
    grpc_byte_buffer *buffer;
    gw_payload_copy copy;
    gw_task task;
} gw_writer;

/* `helper` is NULL for the calling thread. */
void gw_writer_start(gw_writer *writer, gw_loop *helper);

/* Call first in the completion. */
void gw_writer_finish(gw_writer *writer);
