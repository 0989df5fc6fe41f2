/* Keeps the coordinator told of the local checkpoints on this worker's disk, and removes those that
 * it no longer wants. All work on the disk runs on a thread of its own, but for gw_..._open_best.
 */
#pragma once

#include "common/session/session.h"
#include "worker/runtime/local_store.h"

typedef struct gw_local_inventory gw_local_inventory;

/* Before the loop starts. The cache must outlive it. */
gw_status gw_local_inventory_create(gw_loop *loop, gw_session *session, const gw_cache *cache,
                                    gw_local_inventory **inventory, gw_error *error);

/* After the session has ended, and before the loop stops. Finishes what was posted. Takes NULL. */
void gw_local_inventory_destroy(gw_local_inventory *inventory);

/* Runs a task on the inventory's thread, and looks at the disk again after it. For any thread. */
void gw_local_inventory_post(gw_local_inventory *inventory, gw_task *task);

/* Has a job's checkpoints removed, up to that step. For any thread. */
void gw_local_inventory_discard(gw_local_inventory *inventory, uint64_t job_id, uint64_t step);

/* On the loop's thread: tells the coordinator of one, or with a `fault`, why there is none. */
void gw_local_inventory_report(gw_local_inventory *inventory, const gw_local_checkpoint *local,
                               const gw_error *fault);

/* Opens the job's latest intact checkpoint after `step`, or returns NULL. Removes damaged ones.
 * It reads on the caller's thread, which must not be the loop's. */
gw_local_files *gw_local_inventory_open_best(gw_local_inventory *inventory, uint64_t job_id,
                                             uint64_t step, gw_local_checkpoint *found);
