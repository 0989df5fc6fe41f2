/* Checks in virtual time that a job on uneven links comes near the speed of the best choice of
 * nodes, and that even links change nothing. The reference is the same job in worlds that have only
 * some of the nodes. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "common/base/text.h"
#include "tests/sim/oracle.h"
#include "tests/sim/run.h"

enum {
    TENSORS = 6,
    TENSOR_VALUES = 512,
    GRADIENT_BYTES = 4 * TENSORS * TENSOR_VALUES,
    STEPS = 1200,
    REFERENCE_STEPS = 120,
    CHANGE_STEP = 30,    /* after which a link becomes slow, unless it is from the start */
    MENDING_MS = 400000, /* by when a server that was left out has been probed again */
    SETTLING_MS = 25000, /* and 12 steps: from the change until the job must have adapted */
    SETTLING_STEPS = 12
};

#define LEAST_SHARE 0.85 /* of the best speed, over all later steps and so with all trials */

typedef enum trouble {
    NONE,
    SLOW_WORKER,
    SLOW_SERVER,
    SLOW_WORKER_AND_SERVER,
    TWO_SLOW_WORKERS,
    SLOW_COMPUTING,
    BUSY_MACHINE,
    MENDED_SERVER,
    TROUBLE_COUNT
} trouble;

static const char *const trouble_names[] = {
    "even links",       "a slow worker",  "a slow server",  "a slow worker and server",
    "two slow workers", "slow computing", "a busy machine", "a server that is mended"};

typedef struct world {
    uint64_t seed;
    trouble trouble;
    sim_job_kind kind;
    uint32_t slots, workers, servers, least_workers;
    uint32_t slow_workers, slow_servers; /* the first so many */
    int64_t slot_ms, latency_ms, spike_ms;
    sim_link usual, slow;
    uint64_t change_step;
} world;

typedef struct outcome {
    double step_ms; /* once the job has had time to adapt */
    uint64_t named, dropped;
} outcome;

static uint32_t draw_count(int64_t least, int64_t most) {
    return (uint32_t)sim_between(least, most);
}

static void draw_links(world *drawn) {
    static const double slowdowns[] = {6, 15, 40};
    double rate = 1e3 * GRADIENT_BYTES / (double)sim_between(15, 60);
    double burst_bytes = sim_one_in(2) ? GRADIENT_BYTES / 4.0 : 0;
    double slow = rate / slowdowns[sim_between(0, GW_COUNT(slowdowns) - 1)];
    int64_t directions = sim_between(0, 5);
    drawn->usual = (sim_link){rate, rate, burst_bytes};
    drawn->slow = (sim_link){directions == 0 ? rate : slow, directions == 1 ? rate : slow,
                             burst_bytes, drawn->trouble == BUSY_MACHINE};
}

static world draw_world(uint64_t seed) {
    sim_world_begin(seed, "");
    trouble kind = (trouble)(seed % TROUBLE_COUNT);
    world drawn = {seed, kind, sim_one_in(2) ? SIM_PROGRAM : SIM_SUBMITTED};
    drawn.slow_servers = kind == SLOW_SERVER || kind == SLOW_WORKER_AND_SERVER ||
                         kind == MENDED_SERVER || (kind == BUSY_MACHINE && sim_one_in(2));
    drawn.slow_workers =
        kind == TWO_SLOW_WORKERS ? 2
        : kind == BUSY_MACHINE
            ? !drawn.slow_servers
            : kind == SLOW_WORKER || kind == SLOW_WORKER_AND_SERVER || kind == SLOW_COMPUTING;
    drawn.workers = drawn.slow_workers + draw_count(drawn.slow_workers ? 1 : 2, 3);
    drawn.servers = drawn.slow_servers + draw_count(1, 3);
    drawn.slots = draw_count(GW_MAX(drawn.slow_workers + 1, drawn.workers - 1), 6);
    drawn.least_workers = 1;
    if (drawn.slow_workers == 0 && sim_one_in(3)) {
        drawn.kind = SIM_FIXED;
        drawn.slots = drawn.workers;
    }
    drawn.slot_ms = sim_one_in(2) ? 15 : 60;
    drawn.latency_ms = sim_between(0, 2);
    drawn.spike_ms = kind == NONE ? 150 * sim_between(0, 1) : 0;
    drawn.change_step = sim_one_in(2) ? CHANGE_STEP : 0;
    draw_links(&drawn);
    sim_world_end();
    return drawn;
}

static sim_job *begin_job(const world *chosen, uint64_t steps) {
    sim_world_begin(chosen->seed, "");
    scenario =
        (sim_scenario){.network = {chosen->latency_ms, chosen->spike_ms, true, chosen->usual},
                       .servers = chosen->servers,
                       .job_count = 1,
                       .is_gentle = true,
                       .storage_ms = 20,
                       .hold_bytes = chosen->seed % 3 ? GW_MIB : GRADIENT_BYTES / 4};
    sim_job *job = &scenario.jobs[0];
    *job = (sim_job){.model = {GW_CODEC_NONE, 1, steps, chosen->slots, TENSORS},
                     .name = "a",
                     .kind = chosen->kind,
                     .id = chosen->kind == SIM_SUBMITTED,
                     .workers = chosen->workers,
                     .bucket_bytes = 2 * GW_KIB,
                     .timeout_ms = chosen->kind == SIM_FIXED ? SIM_RANK_TIMEOUT_MS : 0,
                     .in_flight = 2,
                     .least_workers = chosen->least_workers,
                     .attempts = 3,
                     .checkpoint_keep = 1,
                     .slot_ms = chosen->slot_ms};
    job->model.sizes = sim_new(TENSORS, sizeof(uint64_t));
    for (uint32_t i = 0; i < TENSORS; i++)
        job->model.sizes[i] = TENSOR_VALUES;
    sim_run_begin();
    return job;
}

static void set_links(const world *chosen, sim_link link) {
    uint32_t workers = 0, servers = 0;
    SIM_EACH_PROCESS (process) {
        bool is_slow = process->role == SIM_SERVER
                           ? servers++ < chosen->slow_servers
                           : sim_as_worker(process) && workers++ < chosen->slow_workers;
        if (is_slow && chosen->trouble == SLOW_COMPUTING)
            sim_as_worker(process)->slowness = 20;
        else if (is_slow)
            sim_link_slow_to(process, link);
    }
}

static void run_until(const sim_job *job, uint64_t step, int64_t until_ms) {
    while (sim_oracle_committed_step(job) < step || sim.now_ms < until_ms) {
        SIM_REQUIRE(sim.now_ms < 10000L * STEPS, "the job is stuck");
        sim_run_next_event();
    }
}

static outcome run(const world *chosen, uint64_t steps) {
    uint64_t *named = &sim_counts[GW__EVENT_KIND__EVENT_KIND_LINK_SLOW];
    uint64_t *dropped = &sim_counts[GW__EVENT_KIND__EVENT_KIND_WORKER_SLOW];
    *named = *dropped = 0;
    sim_job *job = begin_job(chosen, steps);
    run_until(job, chosen->change_step, 0);
    set_links(chosen, chosen->slow);
    bool is_uneven = chosen->slow_workers + chosen->slow_servers > 0;
    run_until(job, chosen->change_step + SETTLING_STEPS, is_uneven ? sim.now_ms + SETTLING_MS : 0);
    if (chosen->trouble == MENDED_SERVER) {
        set_links(chosen, chosen->usual);
        run_until(job, steps - steps / 8, 0);
    }
    uint64_t first = sim_oracle_committed_step(job);
    int64_t began_ms = sim.now_ms;
    SIM_REQUIRE(first < steps, "the job is over before it has been timed");
    run_until(job, steps, 0);
    outcome seen = {(double)(sim.now_ms - began_ms) / (double)(steps - first)};
    for (int64_t until_ms = sim.now_ms + 60000; !sim_oracle_is_over(job); sim_run_next_event())
        SIM_REQUIRE(sim.now_ms < until_ms, "the job does not end");
    sim_run_to_end();
    seen.named = *named;
    seen.dropped = *dropped;
    return seen;
}

/* Without the slow nodes; or with a fast one in place of the one that is mended. */
static double best_step_ms(world chosen) {
    chosen.workers -= chosen.slow_workers;
    chosen.servers -= chosen.trouble == MENDED_SERVER ? 0 : chosen.slow_servers;
    chosen.slow_workers = chosen.slow_servers = 0;
    chosen.trouble = NONE;
    return run(&chosen, REFERENCE_STEPS).step_ms;
}

static void check(uint64_t seed) {
    world chosen = draw_world(seed);
    const char *name = trouble_names[chosen.trouble];
    bool is_traced = sim.is_traced;
    sim.is_traced = false;
    double best_ms = best_step_ms(chosen);
    sim.is_traced = is_traced;
    uint64_t steps = chosen.trouble == MENDED_SERVER ? (uint64_t)(MENDING_MS / best_ms)
                                                     : STEPS + (uint64_t)(SETTLING_MS / best_ms);
    outcome seen = run(&chosen, steps);
    printf("%4" PRIu64 " %-24s %u slots, %u workers, %u servers: %6.1f ms a step, against %6.1f\n",
           seed, name, chosen.slots, chosen.workers, chosen.servers, seen.step_ms, best_ms);
    if (chosen.trouble == NONE || chosen.trouble == BUSY_MACHINE)
        SIM_REQUIRE(seen.named + seen.dropped == 0, "with %s, a node is taken for slow", name);
    else
        SIM_REQUIRE(LEAST_SHARE * seen.step_ms <= best_ms,
                    "with %s, the job keeps %.0f%% of the best speed", name,
                    100 * best_ms / seen.step_ms);
}

int main(int count, char **arguments) {
    uint64_t first, last;
    sim.is_traced = count == 3 && strcmp(arguments[1], "--trace") == 0;
    if (count != 3 || !gw_parse_integer(arguments[1 + sim.is_traced], &first) ||
        !gw_parse_integer(arguments[2], &last) || last < first) {
        fprintf(stderr, "usage: %s FIRST_SEED LAST_SEED, or %s --trace SEED\n", arguments[0],
                arguments[0]);
        return 2;
    }
    for (uint64_t seed = first; seed - first <= last - first; seed++)
        check(seed);
    return 0;
}
