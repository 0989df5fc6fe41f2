/* A round of local steps. Each slot trains a copy of the replica, and contributes its change of the
 * weights and its second moments. They leave from the copy's own memory, where the means arrive. */
#include <inttypes.h>

#include "common/base/log.h"
#include "worker/trainer/trainer_state.h"

/* A push fails only if the round has, and then so does the flush that follows. */
static void push_span(void *context, gw_parameter_span span) {
    gw_trainer *trainer = context;
    gw_error error;
    gw_replica_measure_change(&trainer->local.replica, &trainer->replica, span);
    for (uint32_t tensor = span.end_tensor; tensor-- > span.first_tensor;) {
        gw_exchange_push(trainer->exchange, tensor, trainer->manifest.averages[tensor], NULL,
                         &error);
        uint32_t moments = trainer->manifest.moments_of[tensor];
        if (moments)
            gw_exchange_push(trainer->exchange, moments, trainer->manifest.averages[moments], NULL,
                             &error);
    }
}

static uint64_t tokens_of(const gw_trainer *trainer, const gw_step *round, uint32_t slot) {
    uint64_t tokens = 0;
    for (uint64_t step = round->first_number; step <= round->number; step++)
        tokens += gw_trainer_slot_tokens(trainer, step, slot, false);
    return tokens;
}

/* Computes a step's gradient. Nothing that a later step reads has changed yet. */
static gw_status run_passes(gw_trainer *trainer, const gw_step *round, gw_error *error) {
    gw_device *device = trainer->device;
    gw_local_slot *local = &trainer->local;
    gw_local_readings *readings = &local->readings[local->position.next_step - round->first_number];
    device->table->clear(device, trainer->loss_sums, 2 * sizeof(double));
    GW_TRY(gw_trainer_run_passes(trainer,
                                 &(gw_passes){&local->replica, local->position.next_step,
                                              local->position.slot, local->replica.gradients[0],
                                              trainer->loss_sums},
                                 error));
    gw_replica_measure_gradient(&local->replica);
    device->table->download(device, readings, trainer->loss_sums, 2 * sizeof(double));
    return GW_OK;
}

/* A slot may have no tokens in the job's last step, if that is short. */
static gw_status take_steps(gw_trainer *trainer, const gw_step *round, gw_error *error) {
    gw_slot_position *at = &trainer->local.position;
    for (;; at->next_step++) {
        gw_update update = gw_trainer_update_of(trainer, at->next_step);
        bool has_tokens = gw_trainer_slot_tokens(trainer, at->next_step, at->slot, false) > 0;
        bool is_last = at->next_step == round->number;
        update.is_local = true;
        update.updated = is_last ? push_span : NULL;
        update.context = trainer;
        if (has_tokens)
            GW_TRY(run_passes(trainer, round, error));
        if (is_last)
            GW_TRY(gw_exchange_begin(trainer->exchange, at->slot,
                                     tokens_of(trainer, round, at->slot), error));
        if (has_tokens)
            gw_replica_update(&trainer->local.replica, &update);
        else if (is_last)
            gw_parameters_visit_spans(&trainer->inputs.parameters, push_span, trainer);
        if (is_last)
            return GW_OK;
    }
}

static gw_status read_slot(gw_trainer *trainer, const gw_step *round, uint32_t slot,
                           gw_error *error) {
    GW_TRY(gw_device_finish(trainer->device, error));
    double tokens = (double)GW_MAX(tokens_of(trainer, round, slot), 1);
    gw_slot_loss *known = &trainer->slot_losses[slot];
    *known = (gw_slot_loss){0};
    for (uint64_t step = round->first_number; step <= round->number; step++) {
        const gw_local_readings *readings = &trainer->local.readings[step - round->first_number];
        if (gw_trainer_slot_tokens(trainer, step, slot, false) == 0)
            continue;
        known->loss += readings->loss_sum / tokens;
        known->aux_loss += readings->aux_sum / tokens;
    }
    return GW_OK;
}

/* The feed reads one slot's steps, and no validation between them. */
static gw_status start_feed(gw_trainer *trainer, const gw_step *round, gw_error *error) {
    static const gw_corpus no_windows;
    const gw_slot_position *at = &trainer->local.position;
    gw_sampler position = trainer->sampler;
    gw_feed_free(&trainer->feed);
    trainer->slots[0] = at->slot;
    position.slots = trainer->slots;
    position.slot_count = 1;
    position.step = at->next_step;
    position.last_step = round->number;
    position.validation = &no_windows;
    position.validating = false;
    return gw_trainer_start_feed(trainer, &position, error);
}

static gw_status run_slot(gw_trainer *trainer, const gw_step *round, uint32_t slot,
                          gw_handle *flush, gw_error *error) {
    gw_slot_position *at = &trainer->local.position;
    GW_TRY(gw_local_slot_take_up(&trainer->local, &trainer->replica, round, slot,
                                 (gw_copy_progress){gw_trainer_moved, trainer}, error));
    if (at->next_step > round->first_number)
        gw_log(GW_LOG_INFO, "job=%s slot %u goes on with step %" PRIu64 ", where it had stopped",
               trainer->settings->name, slot, at->next_step);
    GW_TRY(start_feed(trainer, round, error));
    gw_status status = take_steps(trainer, round, error);
    gw_feed_free(&trainer->feed);
    if (status != GW_OK) {
        gw_exchange_suspend(trainer->exchange, slot);
        return status;
    }
    at->round = 0; /* the means may now overwrite it */
    status = gw_exchange_flush(trainer->exchange, flush, error);
    GW_TRY(read_slot(trainer, round, slot, error));
    return status;
}

/* A slot must have left before the next one takes its memory. */
static gw_status contribute(gw_trainer *trainer, const gw_step *round, gw_error *error) {
    gw_exchange *exchange = trainer->exchange;
    gw_handle flush;
    bool is_leaving = false;
    for (uint32_t turn = 0; turn < round->slot_count; turn++) {
        uint32_t slot = round->slots[turn];
        bool is_reused;
        GW_TRY(gw_exchange_reuse(exchange, slot, NULL, &is_reused, error));
        if (is_reused && turn + 1 == round->slot_count)
            trainer->local.position.round = 0; /* the means may now overwrite it */
        if (!is_reused && is_leaving)
            GW_TRACED("wait for sending", gw_handle_wait(exchange, flush, -1, error));
        if (!is_reused)
            GW_TRY(run_slot(trainer, round, slot, &flush, error));
        is_leaving |= !is_reused;
        const gw_slot_loss *known = &trainer->slot_losses[slot];
        GW_TRY(gw_exchange_set_losses(exchange, slot, known->loss, known->aux_loss, error));
    }
    return GW_OK;
}

gw_status gw_trainer_round(gw_trainer *trainer, const gw_step *round, gw_error *error) {
    const gw_settings *settings = trainer->settings;
    if (round->slot_count > 0) {
        GW_TRY(contribute(trainer, round, error));
        GW_TRY(gw_trainer_give_fingerprint(trainer, round, error));
    }
    GW_TRACED(round->slot_count ? "wait for commit" : "replay",
              gw_exchange_commit(trainer->exchange, NULL, error));
    gw_local_slot_forget(&trainer->local);
    gw_trainer_measure_gradient(trainer, &trainer->local.replica);
    gw_replica_end_round(&trainer->replica, &trainer->local.replica, settings->outer.lr,
                         settings->outer.momentum);
    return gw_trainer_await_gradient_norm(trainer, round, error);
}
