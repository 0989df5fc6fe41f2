/* One large job that survives a few faults, and how the coordinator's work grows with the nodes.
 * This program's copy of the coordinator counts the basic blocks that it executes. */
#include <stdio.h>
#include <string.h>

#include "common/base/text.h"
#include "tests/sim/coordinator.h"
#include "tests/sim/faults.h"
#include "tests/sim/oracle.h"
#include "tests/sim/run.h"

enum {
    WORKERS_PER_SERVER = 4,
    WARM_STEPS = 2,
    COUNTED_STEPS = 6
};

/* For searching the roster and sorting the workers by speed, which grow with a logarithm. */
#define TOLERANCE 1.1

static uint64_t blocks;

void __sanitizer_cov_trace_pc(void);
void __sanitizer_cov_trace_pc(void) {
    blocks++;
}

/* Each tensor has one value. */
static sim_job *begin_job(uint32_t workers, uint32_t slots, uint32_t tensors, uint64_t steps,
                          int64_t slot_ms) {
    scenario = (sim_scenario){.network = {.latency_ms = 2, .has_buffers = true},

                              .servers = workers / WORKERS_PER_SERVER,
                              .job_count = 1,
                              .hold_bytes = GW_MIB};
    sim_job *job = &scenario.jobs[0];
    *job = (sim_job){.model = {GW_CODEC_INT8, 1, steps, slots, tensors},
                     .name = "large",
                     .kind = SIM_SUBMITTED,
                     .id = 1,
                     .workers = workers,
                     .bucket_bytes = GW_MIB,
                     .in_flight = 2,
                     .least_workers = workers,
                     .attempts = 3,
                     .checkpoint_every = 2,
                     .checkpoint_keep = 2,
                     .eval_every = 2,

                     .slot_ms = slot_ms};
    job->model.sizes = sim_new(tensors, sizeof(uint64_t));
    for (uint32_t i = 0; i < tensors; i++)
        job->model.sizes[i] = 1;
    sim_run_begin();
    return job;
}

static void require_all_nodes(const sim_job *job) {
    const Gw__JobRecord *record = job->files->record;
    SIM_REQUIRE(
        record->status->workers == job->workers && record->status->servers == scenario.servers,
        "the job has %u workers and %u servers", record->status->workers, record->status->servers);
}

static void crash_one(sim_role role) {
    SIM_EACH_PROCESS (process) {
        if (process->role == role && !process->is_dead) {
            sim_crash(process, false);
            return;
        }
    }
}

/* Every server has a chunk to sum. Slots that come roughly in order keep the simulation quick. */
static void survive(uint32_t workers) {
    sim_world_begin(workers, "survive ");
    sim_job *job = begin_job(workers, workers, workers / WORKERS_PER_SERVER, 3, 10);
    job->stagger_us = 250;
    sim_run_until_step(job, 1);
    require_all_nodes(job);
    crash_one(SIM_WORKER);
    crash_one(SIM_SERVER);
    sim_run_until_step(job, 2);
    crash_one(SIM_COORDINATOR);
    sim_run_to_end();
    SIM_REQUIRE(sim_counts[GW__EVENT_KIND__EVENT_KIND_WORKER_JOINED] > 0 &&
                    sim_counts[GW__EVENT_KIND__EVENT_KIND_COORDINATOR_RESTARTED] > 0,
                "the job did not meet with its faults");
    printf("%u workers and %u servers lost one of each role, and gave the undisturbed result\n",
           workers, scenario.servers);
}

typedef struct work {
    double counts[4]; /* for each step and node */
} work;

/* With two slots for each worker and steps of half a second, it also weighs other deals. */
static work count_work(uint32_t workers) {
    sim_world_begin(workers, "count ");
    sim_job *job = begin_job(workers, 2 * workers, 3, WARM_STEPS + COUNTED_STEPS + 1, 250);
    sim_run_until_step(job, WARM_STEPS);
    require_all_nodes(job);
    sim_coordinator_workload = (sim_workload){0};
    blocks = 0;
    sim_run_until_step(job, WARM_STEPS + COUNTED_STEPS);
    sim_workload done = sim_coordinator_workload;
    double shares = (double)COUNTED_STEPS * (workers + scenario.servers);
    work each = {{(double)done.messages / shares, (double)done.effects / shares,
                  (double)done.bytes / shares, (double)blocks / shares}};
    sim_run_to_end();
    printf("%7u %7u %8.1f %8.1f %8.1f %8.1f\n", workers, scenario.servers, each.counts[0],
           each.counts[1], each.counts[2], each.counts[3]);
    return each;
}

static void compare_work(uint32_t most_workers) {
    printf("For each step and node:\nworkers servers messages  effects    bytes   blocks\n");
    work last = count_work(16);
    for (uint32_t workers = 64; workers <= most_workers; workers *= 4) {
        work next = count_work(workers);
        for (size_t i = 0; i < GW_COUNT(next.counts); i++)
            SIM_REQUIRE(next.counts[i] > 0 && next.counts[i] <= TOLERANCE * last.counts[i],
                        "the coordinator's work grows faster than the nodes");
        last = next;
    }
}

int main(int count, char **arguments) {
    uint64_t workers;
    sim.is_traced = count == 4 && strcmp(arguments[1], "--trace") == 0;
    const char *task = count == 3 + sim.is_traced ? arguments[count - 2] : "";
    bool counts = strcmp(task, "count") == 0;
    if ((!counts && strcmp(task, "survive") != 0) ||
        !gw_parse_integer(arguments[count - 1], &workers) || workers < 16 || workers > 1024) {
        fprintf(stderr, "usage: %s [--trace] survive|count WORKERS, from 16 to 1024\n",
                arguments[0]);
        return 2;
    }
    if (counts)
        compare_work((uint32_t)workers);
    else
        survive((uint32_t)workers);
    return 0;
}
