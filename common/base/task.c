#include "common/base/task.h"

#include "common/base/clock.h"
#include "common/base/memory.h"

void gw_task_queue_push(gw_task_queue *queue, gw_task *task) {
    if (task->queued)
        return;
    task->queued = true;
    task->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = task;
    queue->last = task;
}

gw_task *gw_task_queue_pop(gw_task_queue *queue) {
    gw_task *task = queue->first;
    if (task) {
        queue->first = task->next;
        task->queued = false;
    }
    return task;
}

struct gw_lane {
    gw_thread thread;
    gw_monitor monitor;
    gw_task_queue tasks;
    bool stopping;
};

static void *run_lane(void *context) {
    gw_lane *lane = context;
    for (;;) {
        gw_monitor_enter(&lane->monitor);
        while (!lane->tasks.first && !lane->stopping)
            gw_monitor_wait(&lane->monitor, GW_NEVER);
        gw_task *task = gw_task_queue_pop(&lane->tasks);
        gw_monitor_leave(&lane->monitor);
        if (!task)
            return NULL;
        task->run(task->context);
    }
}

gw_status gw_lane_create(const char *name, gw_lane **lane, gw_error *error) {
    GW_TRY(GW_NEW(*lane, 1, error));
    gw_monitor_init(&(*lane)->monitor);
    gw_status status = gw_thread_start(&(*lane)->thread, name, run_lane, *lane, error);
    if (status != GW_OK) {
        gw_lane_destroy(*lane);
        *lane = NULL;
    }
    return status;
}

void gw_lane_post(gw_lane *lane, gw_task *task) {
    gw_monitor_enter(&lane->monitor);
    gw_task_queue_push(&lane->tasks, task);
    gw_monitor_leave(&lane->monitor);
    gw_monitor_notify(&lane->monitor);
}

bool gw_lane_has_backlog(gw_lane *lane) {
    gw_monitor_enter(&lane->monitor);
    bool backlog = lane->tasks.first != NULL;
    gw_monitor_leave(&lane->monitor);
    return backlog;
}

void gw_lane_destroy(gw_lane *lane) {
    if (!lane)
        return;
    gw_monitor_enter(&lane->monitor);
    lane->stopping = true;
    gw_monitor_notify(&lane->monitor);
    gw_monitor_leave(&lane->monitor);
    gw_thread_join(&lane->thread);
    gw_monitor_destroy(&lane->monitor);
    free(lane);
}
