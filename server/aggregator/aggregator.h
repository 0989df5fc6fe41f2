/* An aggregation server: it sums the chunks that plans give it, for any number of jobs. */
#pragma once

#include "common/metrics/source.h"
#include "common/session/endpoint.h"

typedef struct gw_aggregator_options {
    gw_node_options node;
    gw_endpoint endpoint;
    uint64_t memory_bytes;
    double weight;
    uint32_t threads; /* the network's included */
} gw_aggregator_options;

/* With two threads, one serves the network and the other sums. With more, the kernel divides that
 * many cores between the two, since their shares depend on the codec and on TLS. */
static inline uint32_t gw_aggregator_network_threads(uint32_t threads) {
    return threads > 2 ? threads : 1;
}

typedef struct gw_aggregator gw_aggregator;

/* Listens, and goes on in the background. Writes the addresses that it chose to `*options`. */
gw_status gw_aggregator_start(gw_aggregator_options *options, gw_node_events events,
                              gw_aggregator **aggregator, gw_error *error);

gw_metrics_source gw_aggregator_metrics_source(gw_aggregator *aggregator);

/* Asks to be taken out of its plans at their next commits. Its events say when it has been. */
void gw_aggregator_hand_over(gw_aggregator *aggregator);
void gw_aggregator_stop(gw_aggregator *aggregator);
