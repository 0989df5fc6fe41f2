/* Counts of what has gone wrong, which decide when a job stops trying. */
#pragma once

#include "server/coordinator/core/parts/failed_nodes.h"
#include "server/coordinator/core/parts/plan.h"

typedef struct gw_faults {
    const gw_spec *spec;
    const gw_replicas *replica;
    bool has_stepped;                               /* which proves that the job can run */
    gw_failed_nodes failed_workers, failed_servers; /* since the last commit */

    /* These are of one step. They outlast a return to a checkpoint, in case it fails again. */
    uint64_t step;
    uint32_t broken_links, disputes;
    int64_t first_broken_ms;
    struct gw_lost_worker *lost;
    size_t lost_count, lost_capacity;

    int64_t link_timeout_ms; /* for a silent link, while a lease seems too little; or 0 */
    bool was_link_slow;      /* since the last commit */
    uint32_t ties;           /* between replicas, since the last checkpoint */
    uint32_t final_losses;   /* of every replica, after the last step */
} gw_faults;

void gw_faults_free(gw_faults *faults);
void gw_faults_committed(gw_faults *faults);
void gw_faults_checkpoint_stored(gw_faults *faults);

/* Each counts one fault, and returns true if workers.attempts is used up. */
bool gw_faults_count_lost_worker(gw_faults *faults, const gw_plan *plan, const gw_node *worker,
                                 const gw_error *cause, gw_moment at, gw_error *verdict);
bool gw_faults_count_dispute(gw_faults *faults);
bool gw_faults_count_broken_link(gw_faults *faults, gw_moment at); /* and the timeout too */
bool gw_faults_count_tie(gw_faults *faults);
bool gw_faults_count_final_loss(gw_faults *faults);

/* A worker that comes back with its replica was not killed by the step, and no longer counts. */
void gw_faults_worker_returned(gw_faults *faults, const gw_node *worker);

/* Whether to go on waiting for a link that has been silent for this long. */
bool gw_faults_tolerate_silence(gw_faults *faults, int64_t silent_ms);
