/* A worker's own thread, and the arithmetic that it does. */
#include "tests/sim/oracle.h"
#include "tests/sim/worker.h"

enum {
    PARTS = 3,
    LONGEST_PART_MS = 3000 /* a slot may outlast the lease, but shows progress within it */
};

static void resume(void *context) {
    sim_worker *worker = context;
    if (worker->hung_until_ms > sim.now_ms)
        sim_thread_after(worker, worker->hung_until_ms - sim.now_ms, worker->next);
    else
        worker->next(worker);
}

void sim_thread_after(sim_worker *worker, int64_t delay_ms, sim_activity *next) {
    worker->next = next;
    worker->is_blocked = false;
    sim_after(delay_ms, &worker->node.process, &worker->timer, resume, worker);
}

void sim_thread_block(sim_worker *worker, sim_activity *next) {
    worker->next = next;
    worker->is_blocked = true;
}

void sim_thread_wake(sim_worker *worker) {
    if (worker->is_blocked)
        sim_thread_after(worker, sim_between(0, 1), worker->next);
}

static int64_t time_part(const sim_worker *worker) {
    const sim_job *job = worker->job;
    int64_t usual_ms = job->slot_ms * GW_MAX(worker->slowness, 1) /
                       GW_MIN(job->model.tensor_count, (uint32_t)PARTS);
    usual_ms = GW_MIN(usual_ms, LONGEST_PART_MS);
    return sim_between(usual_ms - usual_ms / 8, usual_ms + 1);
}

int64_t sim_slot_begin(sim_worker *worker) {
    gw_participant *participant = &worker->tenure.participant;
    const sim_model *model = &worker->job->model;
    uint64_t step = participant->step.number;
    uint32_t slot = participant->step.slots[worker->turn];
    sim_oracle_slot_begun(worker, step, slot);
    SIM_MUST(gw_participant_begin(participant, slot, sim_slot_weight(model, step, slot), &error));
    SIM_MUST(gw_participant_set_loss(participant, slot, sim_slot_loss(worker->replica, slot), 0,
                                     &error));
    worker->progress++;
    worker->tensors_left = model->tensor_count;
    return time_part(worker) + slot * worker->job->stagger_us / 1000;
}

int64_t sim_slot_push_part(sim_worker *worker, float *gradient) {
    gw_participant *participant = &worker->tenure.participant;
    const sim_model *model = &worker->job->model;
    uint32_t before = participant->outbox.departure_count;
    for (uint32_t i = 0; i < GW_DIVIDE_UP(model->tensor_count, PARTS) && worker->tensors_left;
         i++) {
        uint32_t tensor = --worker->tensors_left;
        sim_slot_gradient(model, worker->replica, participant->step.number,
                          participant->step.slots[worker->turn], tensor, gradient);
        SIM_MUST(gw_participant_push(participant, tensor, gradient + model->offsets[tensor], NULL,
                                     &error));
    }
    worker->progress++;
    if (participant->outbox.departure_count > before)
        sim_exchange_pump(worker);
    return worker->tensors_left ? time_part(worker) : sim_between(0, 1);
}

void sim_worker_apply(sim_worker *worker) {
    sim_replica_update(&worker->job->model, worker->replica, worker->gradients[0]);
    worker->applied_step = ++worker->step;
    sim_oracle_applied(worker);
}
