#include "tests/sim/replica.h"

#include <string.h>

#include "common/base/clock.h"
#include "tests/sim/causes.h"
#include "tests/sim/oracle.h"
#include "tests/sim/thread.h"
#include "worker/exchange/exchange.h"

enum {
    PARTS = 3,             /* of a slot's backward pass */
    LONGEST_PART_MS = 3000 /* a slot may outlast the lease, but shows progress within it */
};

typedef struct file_header {
    uint64_t bytes, step;
} file_header;

void sim_replica_begin(sim_worker *worker, const sim_job *job) {
    const sim_model *model = &job->model;
    worker->computes_for = job;
    worker->replica = memcpy(sim_allocate(sim_replica_bytes(model)), sim_model_replica(model, 0),
                             sim_replica_bytes(model));
    for (size_t i = 0; i < GW_COUNT(worker->gradients); i++)
        worker->gradients[i] = sim_new(model->values, sizeof(float));
    worker->step = worker->local.round = 0;
    worker->is_corrupt = false;
}

static int64_t time_part(const sim_worker *worker) {
    const sim_job *job = worker->computes_for;
    int64_t usual_ms = job->slot_ms * GW_MAX(worker->slowness, 1) /
                       GW_CLAMP(job->model.tensor_count, 1U, (uint32_t)PARTS);
    usual_ms = GW_MIN(usual_ms, LONGEST_PART_MS);
    return sim_between(usual_ms - usual_ms / 8, usual_ms + 1);
}

static void die_of_slot(sim_worker *worker) {
    sim_oracle_slot_killed(worker);
    sim_cause_note(sim.running, SIM_WORKER_AWAY, 0);
    sim_kill(&worker->node.process, 0);
    sim_thread_wait(NULL, GW_NEVER);
}

/* Ranks that all push in one order may wait for an average before they push the next tensor. */
static bool waits_for_average(const sim_worker *worker, const gw_exchange *exchange,
                              uint32_t tensor) {
    const gw_participant *participant = &exchange->plan.participant;
    gw_range buckets = participant->layout.tensor_buckets[tensor];
    return worker->node.process.role == SIM_RANK && sim.seed % 3 == 0 &&
           scenario.network.link.send_rate == 0 && buckets.count > 0 &&
           participant->outbox.tensors_missing[buckets.first + buckets.count - 1] == 0;
}

/* All but the last, which sends. Each looks whether the round has been called off. */
static gw_status take_local_steps(sim_worker *worker, gw_exchange *exchange, const gw_step *round,
                                  uint32_t slot, gw_error *error) {
    SIM_REQUIRE(round->first_number == worker->step + 1,
                "a round does not begin after the replica's step");
    if (worker->local.round != round->number || worker->local.slot != slot)
        worker->local.steps_done = 0;
    sim_counts[SIM_SAW_SLOT_RESUMED] += worker->local.steps_done > 0;
    worker->local.round = round->number;
    worker->local.slot = slot;
    for (; round->first_number + worker->local.steps_done < round->number;
         worker->local.steps_done++) {
        if (gw_exchange_bind(exchange, 0, worker->gradients[0], error) != GW_OK) {
            gw_exchange_suspend(exchange, slot);
            return gw_error_status(error);
        }
        sim_sleep(time_part(worker));
    }
    return GW_OK;
}

static gw_status compute_slot(sim_worker *worker, gw_exchange *exchange, uint64_t step,
                              uint32_t slot, float *gradient, gw_error *error) {
    const sim_job *job = worker->computes_for;
    const sim_model *model = &job->model;
    GW_TRY(gw_exchange_begin(exchange, slot, sim_slot_weight(model, step, slot), error));
    sim_oracle_slot_begun(worker, step, slot);
    GW_TRY(gw_exchange_set_loss(exchange, slot, sim_slot_loss(worker->replica, slot), error));
    if (step == job->deadly_step && slot == job->deadly_slot)
        die_of_slot(worker);

    int64_t extra_ms = slot * job->stagger_us / 1000;
    for (uint32_t done = 0; done < model->tensor_count; done++, extra_ms = 0) {
        uint32_t tensor = model->tensor_count - 1 - done;
        if (done % GW_DIVIDE_UP(model->tensor_count, PARTS) == 0)
            sim_sleep(time_part(worker) + extra_ms);
        sim_slot_gradient(model, worker->replica, step, slot, tensor, gradient);
        gw_handle push;
        GW_TRY(gw_exchange_push(exchange, tensor, gradient + model->offsets[tensor], &push, error));
        if (tensor == model->tensor_count / 2 && waits_for_average(worker, exchange, tensor))
            GW_TRY(gw_handle_wait(exchange, push, -1, error));
    }
    return GW_OK;
}

/* Slots alternate between two blocks of gradients. The last has the first block, so as in a DDP
 * hook, each average overwrites a gradient. */
gw_status sim_replica_compute(sim_worker *worker, gw_exchange *exchange, const gw_step *step,
                              gw_error *error) {
    const sim_model *model = &worker->computes_for->model;
    if (step->slot_count == 0)
        worker->held_step = step->number;
    for (uint32_t tensor = 0; tensor < model->tensor_count; tensor++)
        GW_TRY(gw_exchange_bind(exchange, tensor, worker->gradients[0] + model->offsets[tensor],
                                error));
    gw_handle flushes[2];
    worker->is_stepping = step->slot_count > 0;
    for (uint32_t turn = 0; turn < step->slot_count; turn++) {
        uint32_t block = (step->slot_count - 1 - turn) % 2;
        if (turn >= 2)
            GW_TRY(gw_handle_wait(exchange, flushes[block], -1, error));
        uint32_t slot = step->slots[turn];
        bool is_reused;
        GW_TRY(gw_exchange_reuse(exchange, slot, &flushes[block], &is_reused, error));
        if (is_reused) {
            sim_counts[SIM_SAW_SLOT_REUSED]++;
            GW_TRY(
                gw_exchange_set_loss(exchange, slot, sim_slot_loss(worker->replica, slot), error));
            continue;
        }
        GW_TRY(take_local_steps(worker, exchange, step, slot, error));
        GW_TRY(compute_slot(worker, exchange, step->number, slot, worker->gradients[block], error));
        GW_TRY(gw_exchange_flush(exchange, &flushes[block], error));
    }
    return GW_OK;
}

gw_status sim_replica_commit(sim_worker *worker, gw_exchange *exchange, const gw_step *step,
                             gw_error *error) {
    GW_TRY(gw_exchange_commit(exchange, NULL, error));
    worker->is_stepping = false;
    sim_sleep(sim_between(0, 2));
    sim_replica_update(&worker->computes_for->model, worker->replica, worker->gradients[0]);
    worker->step = sim_step_after(&worker->computes_for->model, worker->step);
    worker->applied_step = step->slot_count > 0 ? worker->step : 0;
    sim_counts[SIM_SAW_REPLAY] += step->slot_count == 0;
    sim_oracle_applied(worker, step->number);
    return GW_OK;
}

double sim_replica_validate(const sim_worker *worker, uint32_t slot, uint64_t *weight) {
    const sim_job *job = worker->computes_for;
    sim_sleep(sim_between(0, job->slot_ms / 2));
    *weight = sim_slot_weight(&job->model, worker->step, slot);
    return sim_slot_loss(worker->replica, slot);
}

gw_file *sim_replica_save(const sim_worker *worker) {
    sim_sleep(sim_between(0, 5));
    size_t values = worker->computes_for->model.values;
    file_header header = {sizeof header.step, worker->step};
    size_t size = sizeof header + values * sizeof(float);
    gw_file *files = sim_allocate(SIM_STATE_FILES * (sizeof *files + size));
    sim_memory_adopt(files);
    for (size_t i = 0; i < SIM_STATE_FILES; i++) {
        uint8_t *bytes = (uint8_t *)(files + SIM_STATE_FILES) + i * size;
        memcpy(bytes, &header, sizeof header);
        memcpy(bytes + sizeof header, worker->replica + i * values, values * sizeof(float));
        files[i] = (gw_file){i == 0 ? SIM_WEIGHTS_FILE : SIM_MOMENTS_FILE, bytes, size};
    }
    return files;
}

void sim_replica_load(sim_worker *worker, gw_piece weights, gw_piece moments) {
    sim_sleep(sim_between(0, 10));
    worker->step =
        sim_replica_read(&worker->computes_for->model, weights, moments, worker->replica);
    worker->is_corrupt = false;
    worker->local.round = 0;
}

uint64_t sim_replica_read(const sim_model *model, gw_piece weights, gw_piece moments,
                          float *replica) {
    file_header header;
    size_t bytes = model->values * sizeof(float);
    SIM_REQUIRE(weights.size == sizeof header + bytes && moments.size == weights.size,
                "a file of the state is missing, or has another size");
    memcpy(&header, weights.bytes, sizeof header);
    memcpy(replica, weights.bytes + sizeof header, bytes);
    memcpy(replica + model->values, moments.bytes + sizeof header, bytes);
    return header.step;
}
