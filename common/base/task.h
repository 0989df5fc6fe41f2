/* Work that is handed from one thread to another without allocating. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "common/base/thread.h"

/* Lives in its owner, which keeps it alive while it is queued. */
typedef struct gw_task {
    void (*run)(void *context);
    void *context;
    struct gw_task *next;
    bool queued;
} gw_task;

/* First in, first out. Takes no locks. */
typedef struct gw_task_queue {
    gw_task *first, *last;
} gw_task_queue;

void gw_task_queue_push(gw_task_queue *queue, gw_task *task); /* ignores one that is queued */
gw_task *gw_task_queue_pop(gw_task_queue *queue);             /* NULL if empty */

/* A thread that runs tasks in the order in which they were posted. */
typedef struct gw_lane gw_lane;

gw_status gw_lane_create(const char *name, gw_lane **lane, gw_error *error);
void gw_lane_post(gw_lane *lane, gw_task *task);
bool gw_lane_has_backlog(gw_lane *lane);
void gw_lane_destroy(gw_lane *lane); /* runs what is queued first */
