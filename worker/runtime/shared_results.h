/* The small results that a job's workers share after a step, such as the parts of an evaluation.
 *
 * The coordinator passes each on to all workers in one order, and every worker keeps the first for
 * each key. A result that this worker has sent is tentative until the coordinator's has come. A
 * state machine without sockets, clocks or locks. */
#pragma once

#include "common/wire/protocol.h"

typedef struct gw_shared_result {
    Gw__SharedResult *message;
    bool is_settled;
    bool is_own; /* this worker has sent one for the key, and sends it again in a new session */
} gw_shared_result;

/* Starts as zeros. */
typedef struct gw_shared_results {
    gw_shared_result *items;
    size_t count, capacity, bytes;
    uint64_t gap_step; /* results up to this step may have been missed, so none is waited for */
} gw_shared_results;

void gw_shared_results_clear(gw_shared_results *results);

/* The one with the step, chain and key of `wanted`, or NULL. Valid until the next change. */
const gw_shared_result *gw_shared_results_find(const gw_shared_results *results,
                                               const Gw__SharedResult *wanted);

/* Keeps a copy of the message, unless its key has a settled result or there is no room. Forgets
 * the results of steps before `present_step`. */
void gw_shared_results_add(gw_shared_results *results, gw_shared_result result,
                           uint64_t present_step);
