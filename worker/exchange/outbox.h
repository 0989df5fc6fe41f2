/* One step's gradients on their way out: which buckets are whole, and which chunk goes next.
 * A state machine without sockets, clocks or locks.
 *
 * A worker's slots take turns, numbered from 0. Buckets leave in the order in which they became
 * whole, a bounded number at once, and each server's link moves through them at its own pace. */
#pragma once

#include "common/manifest/layout.h"

typedef enum gw_push_state {
    GW_PUSH_MISSING,
    GW_PUSH_GIVEN,
    GW_PUSH_CANCELLED
} gw_push_state;

typedef struct gw_gradient {
    const void *memory; /* NULL for zeros */
    gw_value_type type;
} gw_gradient;

typedef struct gw_push {
    gw_gradient gradient;
    gw_push_state state;
} gw_push;

/* A whole bucket of one turn. */
typedef struct gw_queued_bucket {
    uint32_t turn, bucket, chunks_unsent;
} gw_queued_bucket;

typedef struct gw_outbox_cursor {
    uint32_t queue_index, chunk; /* the latter within its bucket */
} gw_outbox_cursor;

typedef struct gw_outbox {
    const gw_layout *layout;
    uint32_t turn_count, in_flight_limit;

    uint32_t turns_begun;
    bool turn_open;
    gw_push *pushes;           /* [turn][tensor] */
    uint32_t *tensors_missing; /* [bucket], in the open turn */
    uint32_t *buckets_unsent;  /* [turn] */

    gw_queued_bucket *queue; /* in order: [0, started) have begun to leave, and the rest wait */
    uint32_t queued_count, started_count, in_flight;
    bool *started;             /* [turn][bucket] */
    gw_outbox_cursor *cursors; /* [server] */
} gw_outbox;

gw_status gw_outbox_init(gw_outbox *outbox, const gw_layout *layout, uint32_t turn_count,
                         uint32_t in_flight_limit, gw_error *error);
void gw_outbox_free(gw_outbox *outbox);

void gw_outbox_reset(gw_outbox *outbox); /* for a new step */

/* For a layout with the same buckets: all that is whole is to be sent again. */
gw_status gw_outbox_rewind(gw_outbox *outbox, gw_error *error);

void gw_outbox_begin_turn(gw_outbox *outbox);

/* Both are for the open turn, and append the buckets that they complete to `queue`. */
void gw_outbox_push(gw_outbox *outbox, uint32_t tensor, gw_gradient gradient);
void gw_outbox_flush(gw_outbox *outbox);

static inline gw_push *gw_outbox_pushed(const gw_outbox *outbox, uint32_t turn, uint32_t tensor) {
    return &outbox->pushes[(size_t)turn * outbox->layout->tensor_count + tensor];
}

/* Whether any of those buckets has begun to leave in that turn. */
bool gw_outbox_has_started(const gw_outbox *outbox, uint32_t turn, gw_range buckets);

typedef struct gw_outgoing_chunk {
    uint32_t queue_index, turn, chunk;
} gw_outgoing_chunk;

/* The next chunk for a server, if one may leave now. Answer each with gw_outbox_sent. */
bool gw_outbox_take(gw_outbox *outbox, uint32_t server, gw_outgoing_chunk *next);
void gw_outbox_sent(gw_outbox *outbox, const gw_outgoing_chunk *sent);

/* Once nothing will be sent any more: each chunk that has not been taken. */
bool gw_outbox_take_any(gw_outbox *outbox, gw_outgoing_chunk *next);

/* How many of the first turns have left whole. */
uint32_t gw_outbox_turns_sent(const gw_outbox *outbox);
