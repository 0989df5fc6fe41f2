/* The simulator's clock, its chance and its processes. One thread runs one world at a time, and all
 * that happens in it follows from its seed. */
#pragma once

#include <inttypes.h>
#include <stdbool.h>
#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/numbers.h"
#include "tests/sim/memory.h"

#if defined(__SANITIZE_ADDRESS__)
#define SIM_HAS_ASAN 1
#elif defined(__has_feature)
#define SIM_HAS_ASAN __has_feature(address_sanitizer)
#else
#define SIM_HAS_ASAN 0
#endif

typedef enum sim_role {
    SIM_COORDINATOR,
    SIM_SERVER,
    SIM_WORKER, /* of an elastic job */
    SIM_RANK
} sim_role;

/* The first member of each role's own structure. It stays readable after its death. */
typedef struct sim_process {
    sim_role role;
    uint64_t id; /* its place in `sim.processes`, from 1 */
    char name[24];
    bool is_dead, has_vanished; /* the latter: with its machine, so that nothing answers */
    int64_t frozen_until_ms, hung_until_ms; /* the latter stops only the thread that computes */
    int64_t disturbed_since_ms, disturbed_until_ms; /* its latest run of faults */
    size_t block_count;                             /* on the heap */
    struct sim_thread *threads;
    struct gw_stream *streams;
    struct gw_listener *listener;
    struct gw_loop *shared_loop;
} sim_process;

typedef struct sim_world {
    uint64_t seed, draws;
    uint64_t history; /* a hash of all that has happened */
    int64_t now_ms;
    sim_process *running; /* whose code this is; NULL for the simulator's own */
    sim_process **processes;
    size_t process_count;
    bool is_traced;
} sim_world;

extern sim_world sim;

#define SIM_EACH_PROCESS(process)                                                                  \
    for (sim_process **at_ = sim.processes, *process;                                              \
         at_ && at_ < sim.processes + sim.process_count && (process = *at_); at_++)

/* After --trace, `replay` and the seed are the arguments that run this world again. */
void sim_world_begin(uint64_t seed, const char *replay);
void sim_world_end(void);

void *sim_process_new(sim_role role, size_t bytes);

int64_t sim_between(int64_t least, int64_t most);
bool sim_one_in(int64_t count);

/* Setting it again forgets the last time. */
typedef struct sim_timer {
    uint64_t number;
} sim_timer;

/* An event waits while its process is frozen, and dies with it. `process` and `timer` may be NULL.
 */
void sim_after(int64_t delay_ms, sim_process *process, sim_timer *timer, void (*run)(void *),
               void *context);
void sim_run_next_event(void);

void sim_print(const sim_process *who, const char *format, ...) GW_PRINTF(2);
#define SIM_TRACE(...) (sim.is_traced ? sim_print(__VA_ARGS__) : (void)0)

/* Prints the seed and how to replay it, and exits. */
void sim_fail(const char *format, ...) GW_PRINTF(1) __attribute__((noreturn));
#define SIM_REQUIRE(condition, ...) ((condition) ? (void)0 : sim_fail(__VA_ARGS__))

/* For a call that has `&error` as its last argument. */
#define SIM_MUST(call)                                                                             \
    do {                                                                                           \
        gw_error error;                                                                            \
        SIM_REQUIRE((call) == GW_OK, "%s: %s", #call, error.message);                              \
    } while (0)
