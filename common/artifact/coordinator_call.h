/* A call to the coordinator that is made again when it breaks. Owned by the loop's thread. */
#pragma once

#include "common/artifact/lifecycle.h"

/* Starts as zeros, apart from `life`. */
typedef struct gw_coordinator_call {
    gw_lifecycle *life;
    gw_stream *stream;
    bool has_answered, ever_answered; /* on this stream, and on any */
    int64_t lost_ms, redial_ms;
    gw_error why; /* the last stream ended */
} gw_coordinator_call;

/* Dials if there is no stream and the backoff is over. Returns whether `stream` is new. */
bool gw_coordinator_call_dial(gw_coordinator_call *call, const char *method);

/* The call is not needed yet, so the time until now does not count as an outage. */
void gw_coordinator_call_defer(gw_coordinator_call *call);
void gw_coordinator_call_answered(gw_coordinator_call *call);
void gw_coordinator_call_ended(gw_coordinator_call *call, const gw_error *why);

/* Gives the stream up, after sending what is queued if `flushes`, and starts afresh. */
void gw_coordinator_call_reset(gw_coordinator_call *call, bool flushes);
