/* What a trainer does between two plans. A transfer takes a while and needs its source in reach;
 * its pieces are not simulated. */
#include <string.h>

#include "common/base/text.h"
#include "tests/sim/disk.h"
#include "tests/sim/oracle.h"
#include "tests/sim/trainer.h"

static void answer(sim_worker *worker) {
    const sim_model *model = &worker->job->model;
    gw_sha256_text digest;
    gw_findings findings = {worker->step,
                            .validates = sim_job_validates(worker->job, worker->step)};
    if (worker->step == model->steps) {
        digest = sim_replica_digest(model, worker->replica);
        findings.digest = digest.text;
    } else {
        findings.fingerprint = sim_replica_fingerprint(model, worker->replica, true);
    }
    Gw__Position position;
    if (gw_tenure_answer(&worker->tenure, &findings, &position)) {
        sim_oracle_answered(worker, &position);
        sim_node_send(&worker->node, GW_FROM_NODE(POSITION, position, &position));
    }
    sim_trainer_await_duty(worker);
}

static void load(sim_worker *worker, const float *replica, uint64_t step) {
    memcpy(worker->replica, replica, sim_replica_bytes(&worker->job->model));
    worker->step = step;
    worker->is_corrupt = worker->is_forfeit = false;
    sim_thread_after(worker, sim_between(0, 10), answer);
}

static void try_again(sim_worker *worker, sim_activity *attempt) {
    sim_trainer *trainer = sim_trainer_of(worker);
    if (sim.now_ms < trainer->give_up_ms)
        sim_thread_after(worker, sim_between(1, SIM_POLL_MS), attempt);
    else
        sim_trainer_resign(trainer, &(gw_error){GW_UNREACHABLE, "its source cannot be reached"});
}

static void restore(sim_worker *worker) {
    sim_trainer *trainer = sim_trainer_of(worker);
    const Gw__Order *order = trainer->duty.order;
    uint64_t step = order->n_checkpoints ? order->checkpoints[0]->step : 0;
    const float *stored = worker->job->shelf->checkpoints[step];
    if (sim_exchange_is_obstructed(worker))
        sim_trainer_await_duty(worker);
    else if (step == 0)
        load(worker, sim_model_replica(&worker->job->model, 0), 0);
    else if (!sim_reaches(&worker->node.process, sim_coordinator_process()))
        try_again(worker, restore);
    else if (stored)
        load(worker, stored, step);
    else
        sim_trainer_resign(trainer, &(gw_error){GW_INVALID, "its checkpoint is not there"});
}

static void share(sim_trainer *trainer, const float *replica) {
    memcpy(trainer->shared, replica, sim_replica_bytes(&trainer->worker.job->model));
    gw_format(trainer->shared_name, sizeof trainer->shared_name, "%s",
              trainer->duty.order->artifact);
}

static const sim_trainer *find_source(const sim_process *seeker, const char *name) {
    SIM_EACH_PROCESS (process)
        if (process->role == SIM_TRAINER &&
            strcmp(((sim_trainer *)process)->shared_name, name) == 0 &&
            sim_reaches(seeker, process))
            return (sim_trainer *)process;
    return NULL;
}

static void fetch(sim_worker *worker) {
    sim_trainer *trainer = sim_trainer_of(worker);
    const Gw__Order *order = trainer->duty.order;
    const sim_trainer *source = find_source(&worker->node.process, order->artifact);
    if (sim_exchange_is_obstructed(worker)) {
        sim_trainer_await_duty(worker);
    } else if (source) {
        share(trainer, source->shared);
        load(worker, trainer->shared, order->step);
    } else {
        try_again(worker, fetch);
    }
}

static void validate(sim_worker *worker) {
    sim_trainer *trainer = sim_trainer_of(worker);
    sim_sightings[SIM_SAW_VALIDATION_ORDERED]++;
    sim_trainer_report_validation(trainer, trainer->duty.order->slots,
                                  trainer->duty.order->n_slots);
    answer(worker);
}

static void await_upload(sim_worker *worker) {
    if (sim_trainer_of(worker)->saver.is_busy)
        sim_thread_block(worker, await_upload);
    else
        answer(worker);
}

static void save(sim_worker *worker) {
    sim_trainer *trainer = sim_trainer_of(worker);
    worker->progress++;
    if (sim_exchange_is_obstructed(worker)) {
        sim_trainer_await_duty(worker);
    } else if (trainer->saver.is_busy) {
        sim_thread_after(worker, SIM_POLL_MS, save);
    } else {
        sim_saver_copy(trainer);
        sim_saver_send(trainer, true);
        await_upload(worker);
    }
}

static void begin_reload(sim_trainer *trainer, sim_activity *how) {
    trainer->shared_name[0] = '\0';
    trainer->saver.has_copy = false;
    trainer->worker.applied_step = 0;
    trainer->give_up_ms = sim.now_ms + sim_trainer_patience_ms(trainer);
    sim_thread_after(&trainer->worker, sim_between(0, 2 * scenario.storage_ms), how);
}

void sim_trainer_obey(sim_worker *worker) {
    sim_trainer *trainer = sim_trainer_of(worker);
    switch (trainer->duty.order->kind) {
    case GW__ORDER_KIND__ORDER_KIND_INSPECT:
        sim_trainer_report_step(trainer);
        sim_thread_after(worker, sim_between(0, 5), answer);
        break;
    case GW__ORDER_KIND__ORDER_KIND_RESTORE:
        begin_reload(trainer, restore);
        break;
    case GW__ORDER_KIND__ORDER_KIND_OFFER:
        share(trainer, worker->replica);
        sim_thread_after(worker, sim_between(0, 5), answer);
        break;
    case GW__ORDER_KIND__ORDER_KIND_FETCH:
        begin_reload(trainer, fetch);
        break;
    case GW__ORDER_KIND__ORDER_KIND_VALIDATE:
        sim_thread_after(worker, sim_between(0, worker->job->slot_ms), validate);
        break;
    default:
        save(worker);
    }
}
