/* The built-in trainer, as worker/trainer behaves: trainer.c has its engagements, steps.c its
 * steps, orders.c what comes between plans, and saver.c its checkpoints. */
#pragma once

#include "tests/sim/coordinator.h"
#include "tests/sim/worker.h"

enum {
    SIM_POLL_MS = 120 /* a transfer tries again this often, where a real one would be told */
};

typedef struct sim_saver {
    float *copy;
    uint64_t step;
    bool has_copy, is_busy, is_ordered;
    sim_upload upload;
    int64_t give_up_ms;
    sim_timer timer;
} sim_saver;

typedef struct sim_trainer {
    sim_worker worker;

    /* Engagements are numbered. The thread may still be at an earlier one, or at none (0). */
    sim_job *engaged, *assigned, *loading;
    uint64_t number, running_number, hung_number, registered_job_id;
    gw_error resignation;
    sim_timer watchdog;

    gw_duty duty;
    gw_handle flushes[2];
    uint64_t compute_ms;
    double loss; /* of the step that was last applied */
    int64_t give_up_ms;
    sim_saver saver;

    char shared_name[GW_ARTIFACT_NAME_BYTES]; /* or "" */
    float *shared;
} sim_trainer;

static inline sim_trainer *sim_trainer_of(sim_worker *worker) {
    return (sim_trainer *)worker;
}

bool sim_trainer_is_engaged(const sim_trainer *trainer);
void sim_trainer_send(sim_trainer *trainer, const Gw__NodeMessage *message);
int64_t sim_trainer_patience_ms(const sim_trainer *trainer);

/* After any duty, whether it was done or called off. */
void sim_trainer_await_duty(sim_worker *worker);
void sim_trainer_resign(sim_trainer *trainer, const gw_error *why);

void sim_trainer_step(sim_worker *worker);
void sim_trainer_report_step(sim_trainer *trainer);
void sim_trainer_report_validation(sim_trainer *trainer, const uint32_t *slots, size_t count);

void sim_trainer_obey(sim_worker *worker);

/* The saver must be at rest. It wakes the thread once it is again. */
void sim_saver_copy(sim_trainer *trainer);
void sim_saver_send(sim_trainer *trainer, bool is_ordered);
