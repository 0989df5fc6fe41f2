/* What a worker does about steps that only leaving workers hold. It writes them to its own disk
 * while they are uploaded, knows at its exit whether they were saved, and brings them back to their
 * job.
 *
 * The coordinator orders the write. A worker that is signalled and has no coordinator orders it
 * itself. Functions are for the thread that does the worker's duties, unless they say otherwise. */
#pragma once

#include "worker/runtime/local_store.h"
#include "worker/runtime/membership.h"
#include "worker/runtime/state_transfer.h"

typedef struct gw_local_saver gw_local_saver;

typedef struct gw_local_saver_options {
    gw_cache cache;
    uint64_t grace_ms; /* that the worker expects between SIGTERM and its end */
    bool is_off;       /* it neither writes nor reads local checkpoints */
} gw_local_saver_options;

/* A program's options: the default cache, and GRADWIRE_GRACE. */
gw_status gw_local_saver_options_of_program(gw_local_saver_options *options, gw_error *error);

/* Gives an open node its saver, before the loop starts. */
gw_status gw_local_saver_open(gw_worker_node *node, const gw_local_saver_options *options,
                              gw_error *error);

/* After the node and its runtime have left, and before the node is closed. It may have no saver. */
void gw_local_saver_close(gw_worker_node *node);

/* Completes a Join. If the disk has a state of the job that is worth loading, it also fills in
 * `*position`, points the Join to that, and returns the state's files; otherwise NULL. */
gw_local_files *gw_local_saver_prepare_join(gw_local_saver *saver,
                                            const gw_state_transfer *transfer, Gw__Join *join,
                                            Gw__Position *position);

/* On the loop's thread, once the membership has connected. */
void gw_local_saver_joined(gw_local_saver *saver, gw_membership *membership);

/* Before the membership ends: waits for the write, and releases its snapshot. */
void gw_local_saver_leave(gw_local_saver *saver);

/* Begins to write the replica in the background, unless that has been done. Without a `snapshot`,
 * `why_not` says why there is none. */
void gw_local_saver_start(gw_local_saver *saver, const gw_state_transfer *transfer, uint64_t step,
                          gw_snapshot *snapshot, const gw_error *why_not);

/* The rest is for any thread but the loop's. */

/* The process has been told to stop, and may be killed soon. */
void gw_local_saver_note_signal(gw_local_saver *saver);

/* Whether steps depend on this worker, which is leaving. It should then wait for nothing else. */
bool gw_local_saver_is_urgent(gw_local_saver *saver);

/* Waits until the write has ended and the coordinator has been told, or for a minute at most. */
void gw_local_saver_wait(gw_local_saver *saver);

/* For a worker that is about to exit. Fails if it leaves with unsaved steps, and says where they
 * are.
 */
gw_status gw_local_saver_check_saved(gw_local_saver *saver, gw_error *error);
