/* Carries out what jobs ask for in their outputs. The slow parts run on a thread of its own, in the
 * order in which they were asked for. Owned by the loop's thread. */
#pragma once

#include "common/rpc/loop.h"
#include "server/coordinator/core/effects.h"
#include "server/coordinator/core/history.h"
#include "server/coordinator/storage/depot.h"

/* Called on the loop, and never from within gw_clerk_do: for a task that failed or was slow. */
typedef void (*gw_clerk_report)(void *context, uint64_t job_id, gw_output_task task,
                                const gw_history *surveyed, const gw_error *outcome);

typedef struct gw_clerk gw_clerk;

gw_status gw_clerk_create(gw_loop *loop, gw_depot *depot, const char *jobs_directory,
                          gw_clerk_report report, void *context, gw_clerk **clerk, gw_error *error);

/* Stop it, destroy the loop, and then destroy it. Both take NULL. */
void gw_clerk_stop(gw_clerk *clerk);
void gw_clerk_destroy(gw_clerk *clerk);

/* `job` is the packed status of a GW_EFFECT_OUTPUT. Fails only for lack of memory. */
gw_status gw_clerk_do(gw_clerk *clerk, const gw_effect *effect, gw_piece job, gw_error *error);

/* Takes a job's output away at once, and removes its files in the background. */
gw_status gw_clerk_discard(gw_clerk *clerk, const char *output, gw_error *error);
