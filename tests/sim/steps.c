/* A trainer's step, and the validation after it. */
#include "tests/sim/faults.h"
#include "tests/sim/oracle.h"
#include "tests/sim/trainer.h"

static void begin_turn(sim_worker *worker);

void sim_trainer_report_step(sim_trainer *trainer) {
    const sim_worker *worker = &trainer->worker;
    Gw__Metrics metrics = GW__METRICS__INIT;
    metrics.step = worker->applied_step;
    metrics.loss = trainer->loss;
    metrics.is_validated = sim_job_validates(worker->job, metrics.step);
    Gw__Progress progress = GW__PROGRESS__INIT;
    progress.job_id = worker->job->id;
    progress.metrics = &metrics;
    if (metrics.step)
        sim_trainer_send(trainer, GW_FROM_NODE(PROGRESS, progress, &progress));
}

void sim_trainer_report_validation(sim_trainer *trainer, const uint32_t *slots, size_t count) {
    const sim_worker *worker = &trainer->worker;
    for (size_t i = 0; i < count; i++) {
        Gw__SlotLoss loss = GW__SLOT_LOSS__INIT, *losses[] = {&loss};
        loss.slot = slots[i];
        loss.weight = sim_slot_weight(&worker->job->model, worker->step, loss.slot);
        loss.loss = sim_slot_loss(worker->replica, loss.slot);
        Gw__Evaluation evaluation = GW__EVALUATION__INIT;
        evaluation.job_id = worker->job->id;
        evaluation.step = worker->step;
        evaluation.losses = losses;
        evaluation.n_losses = 1;
        sim_trainer_send(trainer, GW_FROM_NODE(EVALUATION, evaluation, &evaluation));
    }
}

static void validate(sim_worker *worker) {
    sim_trainer *trainer = sim_trainer_of(worker);
    const gw_step *step = trainer->duty.step;
    if (!sim_exchange_is_obstructed(worker))
        sim_trainer_report_validation(trainer, step->slots, step->slot_count);
    sim_trainer_await_duty(worker);
}

/* Waiting for the last upload counts as progress. */
static void conclude(sim_worker *worker) {
    sim_trainer *trainer = sim_trainer_of(worker);
    const gw_participant *participant = &worker->tenure.participant;
    bool leads = trainer->duty.step->slots[0] == 0, copies = leads && participant->is_checkpoint;
    if (copies && trainer->saver.is_busy) {
        worker->progress++;
        sim_thread_after(worker, SIM_POLL_MS,
                         sim_exchange_is_obstructed(worker) ? sim_trainer_await_duty : conclude);
        return;
    }
    if (copies)
        sim_saver_copy(trainer);
    if (leads)
        sim_trainer_report_step(trainer);
    if (sim_job_validates(worker->job, worker->step))
        sim_thread_after(worker, sim_between(0, worker->job->slot_ms), validate);
    else
        sim_trainer_await_duty(worker);
}

/* The last copy is sent only now. */
static void apply(sim_worker *worker) {
    sim_trainer *trainer = sim_trainer_of(worker);
    sim_worker_apply(worker);
    trainer->loss = worker->tenure.participant.outcome.loss;
    if (trainer->saver.has_copy)
        sim_saver_send(trainer, false);
    conclude(worker);
}

static void await_commit(sim_worker *worker) {
    worker->is_waiting = false;
    if (worker->tenure.participant.stage == GW_STAGE_BETWEEN_STEPS) {
        sim_thread_after(worker, sim_between(0, 2), apply);
    } else if (sim_exchange_is_obstructed(worker)) {
        sim_trainer_await_duty(worker);
    } else {
        worker->is_waiting = true;
        sim_thread_block(worker, await_commit);
    }
}

/* Its time goes by its tokens. A worker that is alone has nobody to differ from. */
static void ask_commit(sim_worker *worker) {
    const sim_model *model = &worker->job->model;
    gw_participant *participant = &worker->tenure.participant;
    const gw_step *step = &participant->step;
    uint64_t tokens = 0;
    for (uint32_t turn = 0; turn < step->slot_count; turn++)
        tokens += sim_slot_weight(model, step->number, step->slots[turn]);
    participant->compute_us =
        sim_trainer_of(worker)->compute_ms * 100 * tokens / GW_MAX(step->slot_count, 1);
    participant->fingerprint = step->slot_count < step->job_slots
                                   ? sim_replica_fingerprint(model, worker->replica, false)
                                   : 0;
    SIM_MUST(gw_participant_ask_commit(participant, &error));
    sim_exchange_pump(worker);
    await_commit(worker);
}

/* Slots alternate between two blocks of gradients, and the last has the first. */
static uint32_t side_of_turn(const sim_worker *worker) {
    return (worker->tenure.participant.step.slot_count - 1 - worker->turn) % 2;
}

static bool is_at_deadly_slot(const sim_worker *worker) {
    const gw_step *step = &worker->tenure.participant.step;
    return step->number == worker->job->deadly_step &&
           step->slots[worker->turn] == worker->job->deadly_slot;
}

static void compute(sim_worker *worker) {
    sim_trainer *trainer = sim_trainer_of(worker);
    uint32_t side = side_of_turn(worker);
    if (sim_exchange_is_obstructed(worker)) {
        sim_trainer_await_duty(worker);
    } else if (is_at_deadly_slot(worker)) {
        sim_oracle_slot_killed(worker);
        sim_kill(&worker->node.process, 0);
    } else if (worker->node.will_fail && worker->step > 0) {
        worker->node.will_fail = false;
        sim_trainer_resign(trainer, &(gw_error){GW_FAILED, "its device failed"});
    } else if (worker->tensors_left > 0) {
        int64_t next_ms = sim_slot_push_part(worker, worker->gradients[side]);
        trainer->compute_ms += (uint64_t)next_ms;
        sim_thread_after(worker, next_ms, compute);
    } else {
        SIM_MUST(
            gw_participant_flush(&worker->tenure.participant, &trainer->flushes[side], &error));
        sim_thread_after(worker, 0, begin_turn);
        worker->turn++;
    }
}

static void begin_turn(sim_worker *worker) {
    sim_trainer *trainer = sim_trainer_of(worker);
    const gw_participant *participant = &worker->tenure.participant;
    worker->is_waiting = false;
    if (sim_exchange_is_obstructed(worker)) {
        sim_trainer_await_duty(worker);
    } else if (worker->turn == participant->step.slot_count) {
        ask_commit(worker);
    } else if (worker->turn >= 2 &&
               gw_participant_test(participant, trainer->flushes[side_of_turn(worker)]) <
                   GW_HANDLE_DONE) {
        worker->is_waiting = true;
        sim_thread_block(worker, begin_turn);
    } else {
        int64_t next_ms = sim_slot_begin(worker);
        trainer->compute_ms += (uint64_t)next_ms;
        sim_thread_after(worker, next_ms, compute);
    }
}

void sim_trainer_step(sim_worker *worker) {
    sim_trainer *trainer = sim_trainer_of(worker);
    trainer->shared_name[0] = '\0';
    trainer->compute_ms = worker->turn = 0;
    begin_turn(worker);
}
