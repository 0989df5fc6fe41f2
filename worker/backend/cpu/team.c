#include "worker/backend/cpu/team.h"

#include <stdatomic.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/thread.h"

/* About what sleeping and waking cost. Spinning for longer would use up a thread's share of a core
 * that another process wants too. */
#define SPIN_US 50

/* A count that only rises, and that threads wait for. */
typedef struct counter {
    _Atomic uint64_t value;
    atomic_uint sleepers;
    gw_monitor monitor;
} counter;

typedef struct member {
    gw_team *team;
    uint32_t number;
    gw_thread thread;
} member;

/* Tasks are numbered through all runs, so a thread that comes late cannot take one of a past run.
 */
struct gw_team {
    counter offered, finished;
    _Atomic uint64_t taken;
    atomic_bool is_stopping;

    /* Of the present run, which cannot end for a thread that holds one of its tasks. */
    gw_team_task *task;
    const void *context;
    uint64_t first;

    member *members; /* [threads], of which the first stands for the owner */
    uint32_t threads;
};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

static void await(counter *c, uint64_t goal) {
    for (int64_t until_us = gw_now_us() + SPIN_US; c->value < goal && gw_now_us() < until_us;)
        relax();
    if (c->value >= goal)
        return;
    gw_monitor_enter(&c->monitor);
    c->sleepers++;
    while (c->value < goal)
        gw_monitor_wait(&c->monitor, GW_NEVER);
    c->sleepers--;
    gw_monitor_leave(&c->monitor);
}

/* Passing through the monitor makes sure that a sleeper has begun to wait. */
static void wake(counter *c) {
    if (c->sleepers == 0)
        return;
    gw_monitor_enter(&c->monitor);
    gw_monitor_leave(&c->monitor);
    gw_monitor_notify(&c->monitor);
}

/* Returns the number of tasks that had been taken when none was left. */
static uint64_t take_tasks(gw_team *team, uint32_t thread) {
    uint64_t next = team->taken;
    while (next < team->offered.value && !team->is_stopping) {
        if (!atomic_compare_exchange_weak(&team->taken, &next, next + 1))
            continue;
        team->task(team->context, next - team->first, thread);
        if (++team->finished.value == team->offered.value)
            wake(&team->finished);
        next = team->taken;
    }
    return next;
}

static void *serve(void *context) {
    const member *self = context;
    gw_team *team = self->team;
    while (!team->is_stopping) {
        uint64_t taken = take_tasks(team, self->number);
        await(&team->offered, taken + 1);
    }
    return NULL;
}

void gw_team_run(gw_team *team, size_t count, gw_team_task *task, const void *context) {
    if (team->threads == 1 || count == 1) {
        for (size_t index = 0; index < count; index++)
            task(context, index, 0);
        return;
    }
    team->task = task;
    team->context = context;
    team->first = team->offered.value;
    team->offered.value += count;
    wake(&team->offered);
    take_tasks(team, 0);
    await(&team->finished, team->first + count);
}

gw_status gw_team_create(uint32_t threads, gw_team **out, gw_error *error) {
    GW_TRY(GW_NEW(*out, 1, error));
    gw_team *team = *out;
    gw_monitor_init(&team->offered.monitor);
    gw_monitor_init(&team->finished.monitor);
    GW_TRY(GW_NEW(team->members, threads, error));
    team->threads = threads;
    for (uint32_t i = 1; i < threads; i++) {
        team->members[i] = (member){team, .number = i};
        GW_TRY(gw_thread_start(&team->members[i].thread, "gw-compute", serve, &team->members[i],
                               error));
    }
    return GW_OK;
}

void gw_team_destroy(gw_team *team) {
    if (!team)
        return;
    team->is_stopping = true;
    team->offered.value++; /* no task, but the end of every wait */
    wake(&team->offered);
    for (uint32_t i = 1; i < team->threads; i++)
        gw_thread_join(&team->members[i].thread);
    gw_monitor_destroy(&team->offered.monitor);
    gw_monitor_destroy(&team->finished.monitor);
    free(team->members);
    free(team);
}
