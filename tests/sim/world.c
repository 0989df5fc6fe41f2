#include "tests/sim/world.h"

#include <errno.h>
#include <signal.h>

#include <stdio.h>
#include <unistd.h>
#if SIM_HAS_ASAN
#include <sanitizer/common_interface_defs.h>
#endif

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/base/text.h"

typedef struct event {
    int64_t due_ms;
    uint64_t number;
    sim_process *process;
    sim_timer *timer;
    void (*run)(void *);
    void *context;
} event;

sim_world sim;

static event *events; /* a heap, the earliest first */
static size_t event_count, event_capacity, process_capacity;
static uint64_t last_event;

static char replay_hint[256];
static size_t replay_hint_bytes;

static void name_seed(void) {
    if (write(STDOUT_FILENO, replay_hint, replay_hint_bytes) < 0)
        _exit(1);
}

static void die_of(int number) {
    name_seed();
    _exit(128 + number);
}

/* The product's assertions abort, and a sanitizer has its own way to end a program. */
static void name_seed_at_death(void) {
    signal(SIGABRT, die_of);
#if SIM_HAS_ASAN
    __sanitizer_set_death_callback(name_seed);
#else
    signal(SIGSEGV, die_of);
#endif
}

void sim_world_begin(uint64_t seed, const char *replay) {
    sim = (sim_world){seed, .is_traced = sim.is_traced};
    replay_hint_bytes =
        (size_t)snprintf(replay_hint, sizeof replay_hint,
                         "seed %" PRIu64 " failed; to see how: %s --trace %s%" PRIu64 "\n", seed,
                         program_invocation_short_name, replay, seed);
    name_seed_at_death();
    sim_memory_begin();
    events = sim_allocate(0); /* so that it is no process's block when it grows */
}

void sim_world_end(void) {
    sim_memory_end();
    event_count = event_capacity = process_capacity = last_event = 0;
}

void *sim_process_new(sim_role role, size_t bytes) {
    static const char *const stems[] = {"coordinator", "server", "worker", "rank"};
    sim_process *process = sim_new(1, bytes);
    SIM_MUST(gw_reserve(&sim.processes, &process_capacity, sim.process_count + 1, sizeof(void *),
                        &error));
    sim.processes[sim.process_count++] = process;
    *process = (sim_process){role, sim.process_count};
    gw_format(process->name, sizeof process->name, "%s-%" PRIu64, stems[role], process->id);
    SIM_TRACE(process, "starts");
    return process;
}

int64_t sim_between(int64_t least, int64_t most) {
    uint64_t bits = gw_random(gw_random(sim.seed, 0), sim.draws++) >> 32;
    return least + (int64_t)(bits * (uint64_t)(most - least + 1) >> 32);
}

bool sim_one_in(int64_t count) {
    return sim_between(1, count) == 1;
}

static bool precedes(const event *a, const event *b) {
    return a->due_ms < b->due_ms || (a->due_ms == b->due_ms && a->number < b->number);
}

void sim_after(int64_t delay_ms, sim_process *process, sim_timer *timer, void (*run)(void *),
               void *context) {
    event added = {sim.now_ms + delay_ms, ++last_event, process, timer, run, context};
    if (timer)
        timer->number = added.number;
    if (event_count == event_capacity)
        SIM_MUST(gw_reserve(&events, &event_capacity, event_count + 64, sizeof added, &error));
    size_t place = event_count++;
    for (; place > 0 && precedes(&added, &events[(place - 1) / 2]); place = (place - 1) / 2)
        events[place] = events[(place - 1) / 2];
    events[place] = added;
}

static event take_earliest(void) {
    event earliest = events[0], moved = events[--event_count];
    size_t place = 0;
    for (size_t child; (child = 2 * place + 1) < event_count; place = child) {
        child += child + 1 < event_count && precedes(&events[child + 1], &events[child]);
        if (precedes(&moved, &events[child]))
            break;
        events[place] = events[child];
    }
    events[place] = moved;
    return earliest;
}

void sim_run_next_event(void) {
    SIM_REQUIRE(event_count > 0, "nothing is left to happen");
    event next = take_earliest();
    sim_process *process = next.process;
    sim.now_ms = next.due_ms;
    if ((process && process->is_dead) || (next.timer && next.timer->number != next.number))
        return;
    if (process && process->frozen_until_ms > sim.now_ms) {
        sim_after(process->frozen_until_ms - sim.now_ms + sim_between(0, 2), process, next.timer,
                  next.run, next.context);
        return;
    }
    sim.history = gw_random(sim.history + (uint64_t)sim.now_ms, process ? process->id : 0);
    sim.running = process;
    next.run(next.context);
    sim.running = NULL;
}

void sim_print(const sim_process *who, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    printf("%9.3f %-15s ", (double)sim.now_ms / 1e3, who ? who->name : "");
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
    fflush(stdout);
}

void sim_fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    printf("violation at %.3f s: ", (double)sim.now_ms / 1e3);
    vprintf(format, arguments);
    va_end(arguments);
    printf("\n%s", replay_hint);
    fflush(stdout);
    _exit(1);
}
