/* What has been measured of the links of one plan's nodes: by their own readings of the job's
 * traffic, and by a probe. It points to the nodes, and so is valid only while the plan is. */
#pragma once

#include "server/coordinator/core/parts/plan.h"

enum {
    GW_RATE_OCTAVES = 40
};

/* The streams of a probe whose rates have the same power of two. */
typedef struct gw_stream_group {
    uint32_t count;
    float lowest_rate;
} gw_stream_group;

typedef struct gw_link {
    gw_node *node;
    bool is_server;
    double share; /* a server's, of the gradient */

    /* Rates are in bytes a second, and the better of two readings. The others are for one step. */
    double rates[GW_DIRECTIONS], bytes[GW_DIRECTIONS], processor_s;
    double last_rates[GW_DIRECTIONS], last_processor_s;
    double host_factors[GW_DIRECTIONS]; /* the bytes of all nodes on its host, to its own */
    uint32_t reading_count;

    double compute_s, compute_sum_s; /* a worker's, for one slot; and over the steps since */

    bool has_answered;
    gw_stream_group streams[GW_RATE_OCTAVES];
    double probed_rate; /* in both directions at once; 0 if all its peers are on its host */
    double probed_sum;  /* of its streams, which is too high if they took turns */

    /* link_review.c */
    bool is_slow, is_news;
} gw_link;

typedef struct gw_link_rates {
    gw_link *links, **sorted; /* the plan's servers in its order, and then its workers; scratch */
    uint32_t count, server_count;
} gw_link_rates;

#define GW_EACH_LINK(rates, link)                                                                  \
    for (gw_link *link = (rates)->links; link && link < (rates)->links + (rates)->count; link++)

/* For a plan whose slots and servers have been chosen. */
gw_status gw_link_rates_begin(gw_link_rates *rates, const gw_plan *plan, gw_error *error);
void gw_link_rates_note_cuts(gw_link_rates *rates, const gw_cuts *cuts);
void gw_link_rates_free(gw_link_rates *rates);

/* Both ignore a node that has no such part in the plan. A server's reading is of one of its
 * `connections`. */
void gw_link_rates_take_reading(gw_link_rates *rates, const gw_node *node,
                                const Gw__LinkReading *reading, uint32_t connections);
void gw_link_rates_take_probe(gw_link_rates *rates, const gw_node *node,
                              const Gw__ProbeResult *result);

/* At each commit; and after so many of them, to take the mean. */
void gw_link_rates_time_compute(gw_link_rates *rates);
void gw_link_rates_average_compute(gw_link_rates *rates, uint32_t steps);

bool gw_link_rates_are_known(const gw_link_rates *rates);
bool gw_link_rates_is_probe_over(const gw_link_rates *rates);

/* Sets each link's `probed_rate`. */
void gw_link_rates_sum_probe(gw_link_rates *rates);

void gw_link_rates_sum_hosts(gw_link_rates *rates);

/* For one step's bytes. */
static inline double gw_link_seconds(const gw_link *link, gw_direction direction) {
    return link->rates[direction] > 0 ? link->bytes[direction] / link->rates[direction] : 0;
}

/* What the link would carry for this node, if no other node were on its host. */
static inline double gw_link_host_rate(const gw_link *link, gw_direction direction) {
    return link->rates[direction] * link->host_factors[direction];
}
