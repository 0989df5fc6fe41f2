/* Predicts how long a step's computing and sending take, for any choice of nodes. Pure functions.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct gw_worker_times {
    double compute_s; /* for one slot */
    double send_s;    /* for one gradient, which is a slot or a partial sum */
    double receive_s; /* for the step's results */
    uint32_t slots;
    uint32_t gradients;   /* 0 if a neighbour sends for it */
    struct gw_link *link; /* the caller's */
} gw_worker_times;

typedef struct gw_step_model {
    gw_worker_times *workers;
    uint32_t worker_count, slots;
    bool sums; /* workers add their slots up before they send them */

    /* The longest that any server takes for its shard of one gradient, and of one worker's results.
     */
    double server_receive_s, server_send_s;
} gw_step_model;

/* Gives every worker a slot, and each further one to the worker that would finish it first. */
void gw_step_model_deal(gw_step_model *model);

double gw_step_model_seconds(const gw_step_model *model);
