/* Stands in for the loop, the lanes and the streams, so that a driver runs on one thread and each
 * message arrives when a script says. The linker sends the drivers' calls here. */
#pragma once

#include "common/rpc/stream.h"
#include "tests/fuzz/script.h"

enum {
    END_LIMIT = 32
};

/* A call has two, of which the dialler's has the even index. */
struct gw_stream {
    const char *method;
    const gw_stream_handler *handler;
    void *context;
    bool is_owned, is_cut;
    gw_error why; /* its owner let go */
    struct letter *inbox;
};

typedef struct fake_network {
    gw_stream ends[END_LIMIT];
    size_t count;
    gw_task_queue tasks;
    gw_timer *timers;
    size_t loans;
} fake_network;

extern fake_network network;

static inline gw_stream *other_end(const gw_stream *end) {
    return &network.ends[(end - network.ends) ^ 1];
}

/* Gives the dialler's end of a new call, or NULL if there have been too many. */
gw_stream *network_dial(const char *method);

/* Takes the next message that has been sent to `end`, for the move. Empty if there is none. */
gw_piece network_take(gw_stream *end, bool with_payload);

/* Both do nothing unless somebody reads at `end`. */
void network_deliver(gw_stream *end, gw_piece message);
void network_end_if_due(gw_stream *end);

void network_run_tasks(void);
void network_fire_timers(void);

/* Drops what is on its way, and asserts that every loan is back. */
void network_clear(void);
