/* What a worker has done since it started, over all jobs. The trainer's thread keeps the figures,
 * and the loop's describes them. */
#pragma once

#include <gradwire/gradwire.h>

#include "common/base/text.h"
#include "common/metrics/page.h"

typedef enum gw_step_phase {
    GW_STEP_DATA,
    GW_STEP_COMPUTE,
    GW_STEP_EXCHANGE,
    GW_STEP_OPTIMIZER,
    GW_STEP_CHECKPOINT,
    GW_STEP_PHASE_COUNT
} gw_step_phase;

typedef struct gw_worker_metrics {
    gw_histogram steps, buckets;
    gw_figure phases_s[GW_STEP_PHASE_COUNT], applied_steps, tokens;
    gw_figure raw_bytes, sent_bytes, received_bytes, communication_s, exposed_s;
    gw_figure pool_reserved_bytes, pool_in_use_bytes, pool_peak_bytes, pool_fragmentation;

    /* Of the present job, once it has applied a step here. */
    char job_name[GW_NAME_BYTES]; /* changed on the loop's thread */
    gw_figure step, loss, hidden_share;
    gw_statistics counted; /* the trainer's: its exchange's, when they were last added */
} gw_worker_metrics;

void gw_worker_metrics_describe(const gw_worker_metrics *metrics, gw_page *page);
