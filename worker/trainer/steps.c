/* A step that is exchanged, or a validation, over all of the worker's slots. */
#include <string.h>

#include "worker/trainer/trainer_state.h"

/* A push fails only if the step has, and then so does the flush that follows. */
static void push(void *context, uint32_t tensor) {
    gw_trainer *trainer = context;
    gw_error error;
    gw_exchange_push(trainer->exchange, tensor,
                     trainer->pushed + trainer->inputs.parameters.tensors[tensor].offset, NULL,
                     &error);
}

static uint64_t tokens_of(const gw_trainer *trainer, uint64_t step, uint32_t turn,
                          bool validation) {
    return gw_trainer_slot_tokens(trainer, step, trainer->sampler.slots[turn], validation);
}

/* The gradient leaves during the last micro-batch. Without `gradients`, the slot is validated. */
static gw_status run_slot(gw_trainer *trainer, uint64_t step, uint32_t turn, float *gradients,
                          gw_error *error) {
    trainer->pushed = gradients;
    return gw_trainer_run_passes(trainer,
                                 &(gw_passes){&trainer->replica, step, trainer->sampler.slots[turn],
                                              gradients, &trainer->loss_sums[2 * (size_t)turn],
                                              push},
                                 error);
}

static void clear_losses(gw_trainer *trainer) {
    trainer->device->table->clear(trainer->device, trainer->loss_sums,
                                  2 * sizeof(double) * trainer->sampler.slot_count);
}

static gw_status read_losses(gw_trainer *trainer, gw_error *error) {
    trainer->device->table->download(trainer->device, trainer->readings, trainer->loss_sums,
                                     2 * sizeof(double) * trainer->sampler.slot_count);
    return gw_device_finish(trainer->device, error);
}

/* The feed reads ahead, so it has that slot's batches although they are not needed. */
static gw_status skip_slot(gw_trainer *trainer, uint64_t step, uint32_t turn, gw_error *error) {
    for (uint64_t left = tokens_of(trainer, step, turn, false); left > 0;) {
        const gw_batch *batch;
        GW_TRY(gw_feed_take(&trainer->feed, &batch, error));
        left -= (uint64_t)batch->sequences * trainer->inputs.context;
    }
    return GW_OK;
}

/* Slots alternate between two blocks of gradients, so that one is computed while the other leaves.
 * The last slot has the first block, which is where the averages arrive. */
static gw_status send_slots(gw_trainer *trainer, const gw_step *step, gw_error *error) {
    gw_exchange *exchange = trainer->exchange;
    gw_handle flushes[2];
    for (uint32_t turn = 0; turn < step->slot_count; turn++) {
        uint32_t side = (step->slot_count - 1 - turn) % 2, slot = step->slots[turn];
        bool is_reused;
        if (turn >= 2)
            GW_TRACED("wait for sending", gw_handle_wait(exchange, flushes[side], -1, error));
        GW_TRY(gw_exchange_reuse(exchange, slot, &flushes[side], &is_reused, error));
        if (is_reused) {
            GW_TRY(skip_slot(trainer, step->number, turn, error));
            continue;
        }
        GW_TRY(gw_exchange_begin(exchange, slot, tokens_of(trainer, step->number, turn, false),
                                 error));
        GW_TRY(run_slot(trainer, step->number, turn, trainer->replica.gradients[side], error));
        GW_TRY(gw_exchange_flush(exchange, &flushes[side], error));
        trainer->slot_losses[slot].is_new = true;
    }
    return GW_OK;
}

/* The losses are read even if the step is called off, since its finished slots may be reused. */
static gw_status contribute(gw_trainer *trainer, const gw_step *step, gw_error *error) {
    clear_losses(trainer);
    gw_status status = send_slots(trainer, step, error);
    GW_TRY(read_losses(trainer, error));
    for (uint32_t turn = 0; turn < step->slot_count; turn++) {
        gw_slot_loss *known = &trainer->slot_losses[step->slots[turn]];
        double tokens = (double)GW_MAX(tokens_of(trainer, step->number, turn, false), 1);
        const double *sums = &trainer->readings[2 * (size_t)turn];
        if (known->is_new)
            *known = (gw_slot_loss){sums[0] / tokens, sums[1] / tokens};
        if (status == GW_OK)
            status = gw_exchange_set_losses(trainer->exchange, step->slots[turn], known->loss,
                                            known->aux_loss, error);
    }
    return status;
}

static gw_status apply(gw_trainer *trainer, const gw_step *step, gw_error *error) {
    gw_update update = gw_trainer_update_of(trainer, step->number);
    gw_trainer_measure_gradient(trainer, &trainer->replica);
    gw_replica_update(&trainer->replica, &update);
    return gw_trainer_await_gradient_norm(trainer, step, error);
}

/* The feed reads ahead, so it starts anew unless this pass is the one that it expects. */
static gw_status prepare_feed(gw_trainer *trainer, const gw_step *step, bool is_validation,
                              gw_error *error) {
    gw_sampler *sampler = &trainer->sampler;
    size_t slot_bytes = step->slot_count * sizeof *step->slots;
    if (!trainer->feed.loader || sampler->step != step->number ||
        sampler->validating != is_validation || sampler->slot_count != step->slot_count ||
        memcmp(trainer->slots, step->slots, slot_bytes) != 0) {
        gw_feed_free(&trainer->feed);
        sampler->slots = memcpy(trainer->slots, step->slots, slot_bytes);
        sampler->slot_count = step->slot_count;
        sampler->step = step->number;
        sampler->validating = is_validation;
        GW_TRY(gw_trainer_start_feed(trainer, sampler, error));
    }
    sampler->validating = !is_validation && gw_sampler_validates(sampler, step->number);
    sampler->step += !sampler->validating;
    return GW_OK;
}

gw_status gw_trainer_validate(gw_trainer *trainer, const gw_step *step, gw_error *error) {
    GW_TRY(prepare_feed(trainer, step, true, error));
    clear_losses(trainer);
    for (uint32_t turn = 0; turn < step->slot_count; turn++)
        GW_TRY(run_slot(trainer, step->number, turn, NULL, error));
    GW_TRY(read_losses(trainer, error));
    for (uint32_t turn = 0; turn < step->slot_count; turn++) {
        uint64_t tokens = tokens_of(trainer, step->number, turn, true);
        double loss = tokens ? trainer->readings[2 * (size_t)turn] / (double)tokens : 0;
        gw_runtime_report_validation(&trainer->runtime, step->slots[turn], loss, tokens);
    }
    return GW_OK;
}

gw_status gw_trainer_step(gw_trainer *trainer, const gw_step *step, gw_error *error) {
    if (step->slot_count == 0) {
        GW_TRACED("replay", gw_exchange_commit(trainer->exchange, NULL, error));
        return apply(trainer, step, error);
    }
    GW_TRY(prepare_feed(trainer, step, false, error));
    GW_TRY(contribute(trainer, step, error));
    GW_TRY(gw_trainer_give_fingerprint(trainer, step, error));
    GW_TRACED("wait for commit", gw_exchange_commit(trainer->exchange, NULL, error));
    GW_TRACED("apply", apply(trainer, step, error));
    return GW_OK;
}
