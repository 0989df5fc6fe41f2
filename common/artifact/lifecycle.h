/* An artifact's phase, its clock, and its tasks on the disk threads. Every other part builds on
 * this one. A part that handles an event changes its own state and wakes the artifact, which then
 * lets each part react. Owned by the loop's thread. */
#pragma once

#include "common/artifact/artifact.h"
#include "common/artifact/context.h"

enum {
    GW_ARTIFACT_TICK_MS = 100,
    GW_REDIAL_MS = 200
};

typedef struct gw_lifecycle {
    gw_artifact_context *context;
    gw_artifact_spec spec;
    gw_task advance;
    gw_artifact_phase phase;
    gw_error fault;
    bool is_disk_fault; /* it failed in a task on this node's disk */
    bool is_closing;
    unsigned disk_tasks; /* that have not finished */

    /* The clock starts at 0, moves only at a tick, and leaves out a stall of the process. */
    int64_t now_ms, ticked_ms;
    int64_t progress_ms, whole_ms; /* when it last made progress, and when it became whole */
} gw_lifecycle;

gw_lifecycle gw_lifecycle_make(gw_artifact_context *context, const gw_artifact_spec *spec,
                               gw_task advance);

static inline bool gw_lifecycle_has_stopped(const gw_lifecycle *life) {
    return life->is_closing || life->phase == GW_ARTIFACT_FAILED;
}

/* Runs `advance` soon, and once for any number of calls. */
void gw_lifecycle_wake(gw_lifecycle *life);
void gw_lifecycle_tick(gw_lifecycle *life);
void gw_lifecycle_note_progress(gw_lifecycle *life);
void gw_lifecycle_enter(gw_lifecycle *life, gw_artifact_phase phase);

/* The first fault is kept. The artifact's streams stay open until `advance` runs. */
void gw_lifecycle_fail(gw_lifecycle *life, const gw_error *why);
void gw_lifecycle_close(gw_lifecycle *life);

/* Both functions always run: `work` on a disk thread, and then `finish` on the loop. */
typedef struct gw_disk_task {
    gw_status (*work)(void *owner, gw_error *error);
    void (*finish)(void *owner, const gw_error *outcome);
    void *owner;
    gw_lifecycle *life;
    gw_error outcome;
    gw_task task;
} gw_disk_task;

/* With a NULL `lane`, the task runs on any lane but the one for reads. */
void gw_disk_task_start(gw_disk_task *task, gw_lifecycle *life, gw_lane *lane);
