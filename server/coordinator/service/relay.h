/* Passes an artifact from a source to a receiver that cannot dial it. Both call the coordinator,
 * which joins the two calls and keeps nothing. Owned by the loop's thread. */
#pragma once

#include "common/rpc/stream.h"

/* Starts as zeros, apart from `loop`. It must outlive the loop. */
typedef struct gw_relay {
    gw_loop *loop;
    struct gw_relayed_call *calls;
    size_t count;
} gw_relay;

/* Each takes ownership of a call whose first message has been read: an Upload, and a Pull. */
void gw_relay_add_source(gw_relay *relay, const char *name, gw_stream *stream);
void gw_relay_add_receiver(gw_relay *relay, const char *name, gw_stream *stream);

void gw_relay_stop(gw_relay *relay);
