/* A worker: it registers as a trainer, and runs the jobs that it is assigned, one after another. */
#pragma once

#include "common/artifact/artifact.h"
#include "common/metrics/source.h"
#include "worker/backend/device.h"
#include "worker/data/roots.h"

typedef struct gw_worker_options {
    gw_node_options node;
    gw_endpoint endpoint; /* where other workers pull from it */
    gw_cache cache;
    const gw_roots *roots; /* which outlive the worker */
    uint64_t grace_ms;     /* that it has for a handover */
    bool has_no_local_checkpoints;
} gw_worker_options;

typedef struct gw_worker gw_worker;

/* Goes on in the background, having written the addresses that it chose to `*options`. The device
 * is the worker's until it has stopped. */
gw_status gw_worker_start(gw_worker_options *options, gw_device *device, gw_node_events events,
                          gw_worker **worker, gw_error *error);

gw_metrics_source gw_worker_metrics_source(gw_worker *worker);

/* Asks to finish the step and hand over. Its events say when it has. */
void gw_worker_hand_over(gw_worker *worker);

/* After a handover, or instead of its end: fails if steps that no other worker has are unsaved. */
gw_status gw_worker_check_saved(gw_worker *worker, gw_error *error);

/* Leaves the cluster, and waits a while for the pass that is under way. Returns false if that has
 * not ended: the worker and its device are then still in use, and the process should exit. */
bool gw_worker_stop(gw_worker *worker);
