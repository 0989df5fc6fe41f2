/* What a server has done since it started, over all jobs. Owned by the loop's thread. */
#pragma once

#include "common/metrics/page.h"

typedef struct gw_server_metrics {
    uint64_t plans_accepted, plans_refused;
    uint64_t received_bytes, sent_bytes;
    gw_histogram sums, chunks;
} gw_server_metrics;

/* How it stands now. */
typedef struct gw_server_load {
    uint64_t jobs, memory_bytes, reserved_bytes;
} gw_server_load;

void gw_server_metrics_describe(const gw_server_metrics *metrics, gw_server_load load,
                                gw_page *page);
