#include "common/artifact/lifecycle.h"

#include "common/base/clock.h"

gw_lifecycle gw_lifecycle_make(gw_artifact_context *context, const gw_artifact_spec *spec,
                               gw_task advance) {
    return (gw_lifecycle){context, *spec, advance, .ticked_ms = gw_now_ms()};
}

void gw_lifecycle_wake(gw_lifecycle *life) {
    gw_loop_post(life->context->loop, &life->advance);
}

void gw_lifecycle_tick(gw_lifecycle *life) {
    int64_t clock_ms = gw_now_ms();
    life->now_ms += GW_MIN(clock_ms - life->ticked_ms, 10L * GW_ARTIFACT_TICK_MS);
    life->ticked_ms = clock_ms;
    gw_lifecycle_wake(life);
}

void gw_lifecycle_note_progress(gw_lifecycle *life) {
    life->progress_ms = life->now_ms;
    gw_artifact_context_note_progress(life->context);
}

void gw_lifecycle_enter(gw_lifecycle *life, gw_artifact_phase phase) {
    life->phase = phase;
    if (phase == GW_ARTIFACT_WHOLE)
        life->whole_ms = life->now_ms;
}

void gw_lifecycle_fail(gw_lifecycle *life, const gw_error *why) {
    if (gw_lifecycle_has_stopped(life))
        return;
    life->fault = *why;
    life->phase = GW_ARTIFACT_FAILED;
    gw_lifecycle_wake(life);
}

void gw_lifecycle_close(gw_lifecycle *life) {
    life->is_closing = true;
    gw_lifecycle_wake(life);
}

static void finish_on_loop(void *context) {
    gw_disk_task *task = context;
    task->life->disk_tasks--;
    if (task->outcome.status != GW_OK && task->outcome.status != GW_TIMEOUT &&
        !gw_lifecycle_has_stopped(task->life))
        task->life->is_disk_fault = true;
    gw_lifecycle_wake(task->life);
    task->finish(task->owner, &task->outcome);
}

static void work_on_lane(void *context) {
    gw_disk_task *task = context;
    gw_status status = task->work(task->owner, &task->outcome);
    task->outcome.status = status;
    task->task.run = finish_on_loop;
    gw_loop_post(task->life->context->loop, &task->task);
}

void gw_disk_task_start(gw_disk_task *task, gw_lifecycle *life, gw_lane *lane) {
    task->life = life;
    task->task = (gw_task){work_on_lane, task};
    life->disk_tasks++;
    gw_lane_post(lane ? lane : gw_artifact_context_next_lane(life->context), &task->task);
}
