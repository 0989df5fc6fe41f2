/* The metrics of the last step that a worker applied. It is told the time, and takes no locks. */
#pragma once

#include <gradwire/gradwire.h>

#include "common/settings/settings.h"
#include "common/wire/protocol.h"

/* The pace is measured over at most this many steps, or rounds. */
#define GW_PACE_STEPS 32

typedef struct gw_step_metrics {
    /* No step has been applied to this replica here while `last.step` is 0. The runtime's client
     * fills in what only it knows: the learning rate, the gradient's norm, the epoch, the time that
     * it waited for data, its memory, and `tokens`. */
    Gw__Metrics last;
    double
        tokens; /* of all slots in the last step or round; NaN if the client does not count them */

    uint64_t loaded_step; /* the replica's step when it came here */
    uint64_t commits;     /* since then */
    struct gw_step_end {
        uint64_t step;
        int64_t time_us;
        double tokens; /* since the replica came here */
    } ends[GW_PACE_STEPS];
} gw_step_metrics;

/* Where a step's time went. */
typedef struct gw_step_times {
    double compute_seconds, waited_seconds; /* until the commit */
    int64_t began_us, committed_us, applied_us, ended_us;
} gw_step_times;

/* Starts anew for a replica of that step. */
void gw_step_metrics_reset(gw_step_metrics *metrics, uint64_t loaded_step);

/* Fills in the step's number, its times, the pace and the exchange's figures. */
void gw_step_metrics_add(gw_step_metrics *metrics, const gw_settings *settings, uint64_t step,
                         const gw_step_times *times, const gw_statistics *exchange);
