/* Threads as coroutines on the virtual clock, with the product's monitors on top of them. One runs
 * until it waits, or is preempted as it releases a lock. */
#pragma once

#include "tests/sim/world.h"

typedef struct sim_thread sim_thread;

/* Starts the process's main thread within a few milliseconds. */
void sim_thread_start_main(sim_process *process, void *(*run)(void *process));

/* These are for the running thread. The first may return early, so call it in a loop. */
void sim_thread_wait(const void *condition, int64_t until_ms);
void sim_sleep(int64_t duration_ms);

/* Says whether the running thread is the one that computes, which a hang of its process stops. */
void sim_thread_allow_hangs(bool may_hang);

/* Wakes the threads of `process` that wait for `condition`. */
void sim_thread_notify(sim_process *process, const void *condition);

/* Whether the process has a thread besides its main one. */
bool sim_thread_has_others(const sim_process *process);

/* Takes back the stacks of all threads, wherever they stand. */
void sim_threads_end(void);
