/* The receiving end of a plan's Exchange streams, on a server or on a summing worker. It has the
 * contributions added, gives receipts, holds back workers that are ahead, and sends them the
 * results. Owned by the loop's thread. */
#pragma once

#include "common/rpc/stream.h"
#include "common/sum/adder.h"

#define GW_KEEPALIVES_IN_A_LEASE 10

typedef struct gw_collector gw_collector;

typedef struct gw_collector_events {
    /* After every addition. If it was the last, this takes ownership of `addition->sum`. */
    void (*added)(void *context, const gw_addition *addition);
    gw_status (*growing)(void *context, uint64_t bytes, gw_error *error); /* as the adder's */
    void *context;
} gw_collector_events;

gw_status gw_collector_create(const Gw__Plan *plan, gw_shard_scope scope,
                              gw_summing_threads threads, gw_collector_events events,
                              gw_collector **collector, gw_error *error);

/* Ends the streams. Takes NULL. */
void gw_collector_close(gw_collector *collector);

/* For a summing worker's own slots, which need no stream. */
gw_adder *gw_collector_adder(const gw_collector *collector);

/* Takes ownership of a worker's stream, and of the first message that came on it. That may be NULL
 * if it was a greeting. */
void gw_collector_admit(gw_collector *collector, const Gw__Contribution *header, gw_stream *stream,
                        gw_message *first);

/* Whether a worker of its plan has not opened its stream yet. */
bool gw_collector_expects_workers(const gw_collector *collector);

/* Sends to every worker that has a stream, and returns their number. */
uint32_t gw_collector_send_result(gw_collector *collector, const Gw__Result *result,
                                  gw_loan *payload);

/* Returns each reading of a server's link once, and otherwise NULL. It points into the collector.
 */
Gw__LinkReading *gw_collector_take_link_reading(gw_collector *collector);

/* Shows the workers that their links are alive. */
void gw_collector_send_keepalives(gw_collector *collector);
