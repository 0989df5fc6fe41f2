/* Threads, and what the machine allows this process. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

#include "common/base/error.h"

typedef struct gw_thread {
    pthread_t handle;
    bool started;
} gw_thread;

/* The thread takes no signals, and has IEEE arithmetic even if the host program flushes denormals.
 */
gw_status gw_thread_start(gw_thread *thread, const char *name, void *(*run)(void *), void *context,
                          gw_error *error);

/* Does nothing for a thread that never started. */
void gw_thread_join(gw_thread *thread);

/* A mutex with the one condition that its waiters share. */
typedef struct gw_monitor {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} gw_monitor;

void gw_monitor_init(gw_monitor *monitor);
void gw_monitor_destroy(gw_monitor *monitor);

static inline void gw_monitor_enter(gw_monitor *monitor) {
    pthread_mutex_lock(&monitor->mutex);
}

static inline void gw_monitor_leave(gw_monitor *monitor) {
    pthread_mutex_unlock(&monitor->mutex);
}

static inline void gw_monitor_notify(gw_monitor *monitor) {
    pthread_cond_broadcast(&monitor->changed);
}

/* Returns false once `deadline_ms` (of gw_now_ms, or GW_NEVER) has passed. */
bool gw_monitor_wait(gw_monitor *monitor, int64_t deadline_ms);

/* Cores and memory within this process's affinity and its container's limits. */
uint32_t gw_usable_cores(void);
uint64_t gw_usable_memory_bytes(void);
