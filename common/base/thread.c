#include "common/base/thread.h"

#include <fenv.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "common/base/cgroup.h"
#include "common/base/clock.h"
#include "common/base/numbers.h"

gw_status gw_thread_start(gw_thread *thread, const char *name, void *(*run)(void *), void *context,
                          gw_error *error) {
    /* A thread inherits both the signal mask and the floating-point modes. */
    sigset_t all, callers_signals;
    fenv_t callers_modes;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers_signals);
    fegetenv(&callers_modes);
    fesetenv(FE_DFL_ENV);
    thread->started = true; /* first, since the new thread may read it at once */
    int code = pthread_create(&thread->handle, NULL, run, context);
    fesetenv(&callers_modes);
    pthread_sigmask(SIG_SETMASK, &callers_signals, NULL);
    if (code != 0) {
        thread->started = false;
        return gw_fail(error, GW_EXHAUSTED, "could not start the thread %s: %s", name,
                       strerror(code));
    }
    pthread_setname_np(thread->handle, name);
    return GW_OK;
}

void gw_thread_join(gw_thread *thread) {
    if (thread->started)
        pthread_join(thread->handle, NULL);
    thread->started = false;
}

void gw_monitor_init(gw_monitor *monitor) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&monitor->changed, &attributes);
    pthread_condattr_destroy(&attributes);
    pthread_mutex_init(&monitor->mutex, NULL);
}

void gw_monitor_destroy(gw_monitor *monitor) {
    pthread_cond_destroy(&monitor->changed);
    pthread_mutex_destroy(&monitor->mutex);
}

bool gw_monitor_wait(gw_monitor *monitor, int64_t deadline_ms) {
    if (deadline_ms == GW_NEVER)
        return pthread_cond_wait(&monitor->changed, &monitor->mutex) == 0;
    struct timespec deadline = {deadline_ms / 1000, deadline_ms % 1000 * 1000000};
    return pthread_cond_timedwait(&monitor->changed, &monitor->mutex, &deadline) == 0;
}

uint32_t gw_usable_cores(void) {
    cpu_set_t allowed;
    uint64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                         ? (uint64_t)CPU_COUNT(&allowed)
                         : (uint64_t)sysconf(_SC_NPROCESSORS_ONLN);
    uint64_t limit = gw_cgroup_read_limits("/proc/self").cores;
    return (uint32_t)GW_MAX(GW_MIN(cores, limit), 1);
}

uint64_t gw_usable_memory_bytes(void) {
    uint64_t bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t limit = gw_cgroup_read_limits("/proc/self").memory_bytes;
    return GW_MIN(bytes, limit);
}
