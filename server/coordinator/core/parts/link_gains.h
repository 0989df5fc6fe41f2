/* What a job would gain from other nodes or other links: the step model, filled with measurements.
 * A gain is how many times as fast its steps would be. */
#pragma once

#include "server/coordinator/core/parts/flow.h"
#include "server/coordinator/core/parts/link_rates.h"
#include "server/coordinator/core/parts/step_model.h"

typedef struct gw_link_gains {
    const gw_plan *plan;
    const gw_link_rates *rates;
    double step_s;            /* of recent steps, or 0 */
    double slot_bytes;        /* of one gradient on the wire */
    gw_worker_times *workers; /* scratch, with a place for each of the plan's and one more */
} gw_link_gains;

/* If the links that are marked as slow were as fast as `best`, which is by [is_server][direction].
 */
double gw_gain_if_mended(const gw_link_gains *gains, double best[2][GW_DIRECTIONS]);

/* A step's time, with the servers' shares as their speeds now make them. */
double gw_seconds_as_weighed(const gw_link_gains *gains);

/* From giving the slots of some slow workers to the others, with those shares too. Those
 * workers are then `workers[*kept]` to the last. */
double gw_gain_without_slow_workers(const gw_link_gains *gains, uint32_t *kept);
