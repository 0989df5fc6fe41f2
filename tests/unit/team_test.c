#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

#include "tests/support/check.h"
#include "worker/backend/cpu/team.h"

enum {
    THREADS = 4,
    MOST_TASKS = 11
};

static gw_team *team;

int tear_down(void **state) {
    gw_team_destroy(team);
    return 0;
}

static unsigned runs_of[MOST_TASKS];

static void count_run(const void *context, size_t index, uint32_t thread) {
    runs_of[index] += *(const unsigned *)context;
}

TEST(each_task_of_each_run_runs_once_and_before_the_run_ends) {
    assert_ok(gw_team_create(THREADS, &team, &error));
    for (unsigned run = 1; run < 50000; run++) {
        size_t count = run % (MOST_TASKS + 1);
        memset(runs_of, 0, sizeof runs_of);
        gw_team_run(team, count, count_run, &run);
        for (size_t i = 0; i < MOST_TASKS; i++)
            assert_int_equal(runs_of[i], i < count ? run : 0);
    }
}

static atomic_uint arrivals;
static pthread_t handles[THREADS];

/* Ends only once every thread has a task. */
static void meet(const void *context, size_t index, uint32_t thread) {
    handles[thread] = pthread_self();
    for (arrivals++; arrivals < THREADS;)
        sched_yield();
}

static void gather(void) {
    arrivals = 0;
    gw_team_run(team, THREADS, meet, NULL);
}

static int64_t cpu_us_of(pthread_t thread) {
    clockid_t clock;
    struct timespec spent;
    pthread_getcpuclockid(thread, &clock);
    clock_gettime(clock, &spent);
    return spent.tv_sec * 1000000 + spent.tv_nsec / 1000;
}

TEST(idle_threads_soon_sleep_and_all_wake_for_the_next_run) {
    assert_ok(gw_team_create(THREADS, &team, &error));
    gather();
    int64_t before_us = cpu_us_of(handles[1]);
    usleep(200000);
    assert_true(cpu_us_of(handles[1]) - before_us < 2000);
    gather();
}
