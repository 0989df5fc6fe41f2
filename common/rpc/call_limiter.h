/* Ends accepted calls that hold a loop's resources by sending nothing or by reading nothing. It is
 * told what the calls do, and ticked every second while there are any. Time counts in ticks, so a
 * stall of this process is not blamed on a peer. Starts as zeros; takes no locks. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "common/base/error.h"
#include "common/base/numbers.h"

enum {
    GW_LIMITER_TICK_MS = 1000,
    GW_SILENT_TICKS = 10, /* before a call's first message */
    GW_SILENT_CALL_LIMIT = 4096,
    GW_CLOSING_TICKS = 30 /* in which a call that has been answered reads nothing */
};

/* The copied messages that may be queued for the calls that have stopped reading, and for all. */
#define GW_STALLED_LIMIT_BYTES (128 * GW_MIB)
#define GW_UNREAD_LIMIT_BYTES (1024 * GW_MIB)

/* Lives in its stream. The limiter has removed it by the time that it calls `evict`. */
typedef struct gw_limited_call {
    void (*evict)(void *context, const gw_error *why);
    void *context;
    struct gw_call_limiter *limiter; /* NULL for a call that is not limited */
    struct gw_limited_call *older, *newer;
    bool is_silent, is_closing;
    unsigned silent_ticks, stalled_ticks;
    size_t unread_bytes;
} gw_limited_call;

typedef struct gw_call_limiter {
    gw_limited_call *oldest, *newest;
    size_t silent_count, unread_bytes;
} gw_call_limiter;

void gw_call_limiter_add(gw_call_limiter *limiter, gw_limited_call *call);
void gw_call_limiter_tick(gw_call_limiter *limiter);

void gw_limited_call_remove(gw_limited_call *call);
void gw_limited_call_received(gw_limited_call *call);
void gw_limited_call_closed(gw_limited_call *call);

/* Queueing a message may evict any call. A message is dequeued when it is sent or dropped. */
void gw_limited_call_queued(gw_limited_call *call, size_t bytes);
void gw_limited_call_dequeued(gw_limited_call *call, size_t bytes, bool was_read);
