/* How much of a core the calling thread has had, and has had to wait for. */
#pragma once

#include <stdint.h>

/* Since the thread began. `queued_us` stays 0 on a kernel that does not count it. */
typedef struct gw_thread_load {
    uint64_t running_us, queued_us;
    uint64_t sleeps, preemptions; /* it left its core for lack of work, and in the midst of work */
} gw_thread_load;

gw_thread_load gw_thread_load_now(void);
