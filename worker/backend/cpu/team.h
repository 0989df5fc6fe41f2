/* Threads that share out numbered tasks with the one thread that owns them.
 *
 * A run ends when its tasks are done, and not when every thread has shown up as in OpenMP. So a
 * thread that has lost its core to another process holds up nothing but a task that it has begun.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/base/error.h"

typedef struct gw_team gw_team;

/* `thread` is 0 for the owner, and below `threads` for the others. */
typedef void gw_team_task(const void *context, size_t index, uint32_t thread);

/* `threads` counts the owner. Destroy the team even after a failure. */
gw_status gw_team_create(uint32_t threads, gw_team **team, gw_error *error);
void gw_team_destroy(gw_team *team);

/* Runs the task once for each index from 0 to count - 1, and returns when all have ended. */
void gw_team_run(gw_team *team, size_t count, gw_team_task *task, const void *context);
