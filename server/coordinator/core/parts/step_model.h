/* Predicts how long a step's computing and sending take, for any choice of nodes. Pure functions.
 */
#pragma once

#include <stdint.h>

typedef struct gw_worker_times {
    double compute_s, send_s; /* for one slot */
    double receive_s;         /* for the step's results */
    uint32_t slots;
    struct gw_link *link; /* the caller's */
} gw_worker_times;

typedef struct gw_step_model {
    gw_worker_times *workers;
    uint32_t worker_count, slots;

    /* The longest that any server takes, for its shard of all slots and for one worker's results.
     */
    double server_receive_s, server_send_s;
} gw_step_model;

/* Gives every worker a slot, and each further one to the worker that would finish it first. */
void gw_step_model_deal(gw_step_model *model);

double gw_step_model_seconds(const gw_step_model *model);
