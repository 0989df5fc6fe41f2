/* An artifact as a thread other than its loop's sees it: something to begin, wait for and end. */
#pragma once

#include "common/artifact/artifact.h"

typedef struct gw_transfer gw_transfer;

/* The spec's callbacks are the transfer's own. The loop must be running. */
gw_status gw_transfer_begin(gw_hub *hub, const gw_artifact_spec *spec, gw_transfer **transfer,
                            gw_error *error);

/* Hears how it stands at every change of phase and ten times a second. A fault ends the wait. */
typedef struct gw_watcher {
    gw_status (*look)(void *context, const gw_artifact_status *status, gw_error *error);
    void *context;
} gw_watcher;

/* Waits until it has reached `goal`. `status`, which may be NULL, gets the last that was seen. */
gw_status gw_transfer_await(gw_transfer *transfer, gw_artifact_phase goal, gw_watcher watcher,
                            gw_artifact_status *status, gw_error *error);

/* As gw_artifact_limit. */
void gw_transfer_limit(gw_transfer *transfer, uint64_t bytes);

/* As gw_artifact_file. */
gw_piece gw_transfer_file(const gw_transfer *transfer, const char *path);

/* Cancels what is unfinished. Afterwards nothing touches what the spec pointed to. Takes NULL. */
void gw_transfer_end(gw_transfer *transfer);

/* Begins, awaits and ends. */
gw_status gw_transfer_run(gw_hub *hub, const gw_artifact_spec *spec, gw_artifact_phase goal,
                          gw_watcher watcher, gw_artifact_status *status, gw_error *error);
