/* Finds a job's slow links, and decides what its next plan does about them.
 *
 * Readings of the job's own traffic can only raise a suspicion. The slowest link sets the pace, and
 * behind a traffic shaper every link that is only a little faster then seems to be very fast. So
 * the next plan begins with a probe of all links, and a link is slow if it then carries less than
 * half as much as the best. */
#pragma once

#include "server/coordinator/core/parts/link_gains.h"
#include "server/coordinator/core/parts/slow_nodes.h"

typedef enum gw_review_stage {
    GW_REVIEW_WATCHING,
    GW_REVIEW_WANTS_PROBE,
    GW_REVIEW_PROBING, /* under this plan */
    GW_REVIEW_DECIDED  /* and waits for the next plan */
} gw_review_stage;

typedef struct gw_link_review {
    gw_plan *plan;
    gw_link_rates rates;
    gw_link_gains gains;
    gw_slow_nodes slow;
    gw_review_stage stage;

    int64_t window_began_ms;
    uint32_t window_steps;
    uint64_t nodes_digest; /* of the plan's nodes, which have been the same since `same_since_ms` */
    int64_t same_since_ms;

    double suspect_rate, cleared_rate; /* the lowest of the suspects, and of those last cleared */
    uint64_t probe_bytes;              /* for each stream */
    int64_t next_probe_ms;
    double probe_cost_s;  /* by how much it lengthened the plan's first step; negative until then */
    uint32_t idle_probes; /* in a row, that changed nothing */

    uint32_t sized_workers; /* that the job had when the shards were last sized */
    double gain;            /* from doing without the workers that are unwanted */
} gw_link_review;

void gw_link_review_free(gw_link_review *review);

/* Before a plan's slots are dealt: marks the members that have slow links. */
void gw_link_review_mark_workers(gw_link_review *review, gw_moment at);

/* Once its slots and servers have been chosen: weighs the servers, and sizes any probe. */
gw_status gw_link_review_begin_plan(gw_link_review *review, gw_moment at, gw_error *error);

/* Once the workers have it. */
void gw_link_review_start(gw_link_review *review, uint64_t slot_bytes, gw_moment at);

typedef enum gw_review_outcome {
    GW_REVIEW_NOT_DUE,
    GW_REVIEW_KEEPS_PLAN,
    GW_REVIEW_ASKS_PROBE,
    GW_REVIEW_CHANGES_PLAN /* each link that has become slow, or fast again, `is_news` */
} gw_review_outcome;

/* At each commit. */
gw_review_outcome gw_link_review_step(gw_link_review *review, gw_moment at);
