/* Where the steps' time goes, and so why a job is no faster than it is. */
#pragma once

#include "server/coordinator/core/parts/link_review.h"
#include "server/coordinator/core/parts/progress.h"

typedef struct gw_advice {
    uint64_t steps, slowest_id;
    double step_s, network_s, data_s; /* running means */
    double slowest_s;
    char slowest[GW_LABEL_BYTES], hint[320];

    char slow_links[GW_SLOW_LIMIT][320], *slow_link_list[GW_SLOW_LIMIT];
    size_t slow_link_count;
    char link_hint[256];
    uint32_t servers_in_use;
    bool is_probing;
} gw_advice;

void gw_advice_reset(gw_advice *advice);

/* At each commit of an elastic job. */
void gw_advice_measure(gw_advice *advice, const gw_plan *plan, const gw_progress *progress,
                       bool is_first_of_plan, int64_t step_ms);

/* For each plan, and after each review of the links. */
void gw_advice_name_slow_links(gw_advice *advice, const gw_link_review *review, gw_moment at);

gw_error gw_advice_describe_link(const gw_slow_node *slow);

/* Fills in the status, which then points into `advice`. */
void gw_advice_report(gw_advice *advice, const gw_flow_fit *flow, Gw__JobStatus *status);
