/* What one world is to go through: its nodes, its jobs and the kind of its faults. */
#pragma once

#include "tests/sim/model.h"
#include "tests/sim/network.h"

enum {
    SIM_LEASE_MS = 5000,
    SIM_RANK_TIMEOUT_MS = 200000, /* beyond any outage of the servers */
    SIM_JOB_LIMIT = 2
};

typedef struct sim_job {
    sim_model model;
    char name[8];
    uint64_t id; /* 0 for fixed ranks, whose job's id is the coordinator's to choose */
    uint64_t bucket_bytes, timeout_ms;
    uint32_t in_flight, least_workers, attempts;
    uint64_t checkpoint_every, checkpoint_keep, eval_every;
    int64_t slot_ms;      /* to compute one, at the usual speed */
    int64_t stagger_us;   /* that each slot takes longer than the one before */
    uint64_t deadly_step; /* in which `deadly_slot` kills its worker; or 0 */
    uint32_t deadly_slot;

    struct sim_shelf *shelf;   /* its part of the coordinator's disk */
    struct sim_ledger *ledger; /* what the oracle has seen of it */
} sim_job;

typedef enum sim_temper {
    SIM_PLANNED, /* at most joins, drains, pauses, slow workers and requests for checkpoints */
    SIM_ROUGH
} sim_temper;

typedef struct sim_scenario {
    sim_weather weather;
    uint32_t trainers, servers, job_count;
    sim_job jobs[SIM_JOB_LIMIT];
    sim_temper temper;
    uint32_t fault_count;
    bool spares_ranks;   /* no fault keeps a rank from the coordinator for long */
    int64_t storage_ms;  /* about the most that a transfer or an errand on the disk takes */
    uint64_t hold_bytes; /* of a server's early contributions */
} sim_scenario;

extern sim_scenario scenario;

#define SIM_EACH_JOB(job)                                                                          \
    for (sim_job *job = scenario.jobs; job < scenario.jobs + scenario.job_count; job++)

/* Sets `scenario` by the world's chance. */
void sim_scenario_draw(void);

sim_job *sim_job_named(const char *name);
sim_job *sim_job_with_id(uint64_t id); /* NULL for one of fixed ranks */

static inline bool sim_job_validates(const sim_job *job, uint64_t step) {
    return job->eval_every && step > 0 && (step % job->eval_every == 0 || step == job->model.steps);
}
