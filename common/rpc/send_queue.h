/* A stream's messages, from when they are sent until gRPC has written them. Owned by the loop's
 * thread. */
#pragma once

#include "common/rpc/internal.h"

typedef struct gw_outgoing {
    grpc_byte_buffer *buffer;
    size_t copied_bytes, lent_bytes;
} gw_outgoing;

/* The owner sets `limited`, which is told of the copied bytes that come and go. */
typedef struct gw_send_queue {
    gw_limited_call *limited;
    gw_outgoing *items; /* [sent, queued) wait, and the first may be with gRPC */
    size_t sent, queued, capacity, copied_bytes;
} gw_send_queue;

/* Takes ownership of `buffer`, even on failure. Its last `lent_bytes` are a loan. */
gw_status gw_send_queue_push(gw_send_queue *queue, grpc_byte_buffer *buffer, size_t lent_bytes,
                             gw_error *error);

/* NULL if the queue is empty. Valid until the next push. */
gw_outgoing *gw_send_queue_first(gw_send_queue *queue);

/* Frees the first message, whose write has completed. */
void gw_send_queue_pop(gw_send_queue *queue);

/* Frees every message but the first `kept`. */
void gw_send_queue_truncate(gw_send_queue *queue, size_t kept);

/* Tells `limited` nothing. */
void gw_send_queue_free(gw_send_queue *queue);
