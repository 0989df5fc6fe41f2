/* The trainer's passes over its slots: a step, or a validation. */
#include <math.h>
#include <string.h>

#include "common/base/trace.h"
#include "worker/trainer/schedule.h"
#include "worker/trainer/trainer_state.h"

/* GW_TRY, which also adds the call to the trace. */
#define TRACED(name, call)                                                                         \
    do {                                                                                           \
        int64_t called_us = gw_trace_now_us();                                                     \
        GW_TRY(call);                                                                              \
        GW_TRACE(name, called_us);                                                                 \
    } while (0)

/* A push fails only if the step has, and then so does the flush that follows. */
static void push(void *context, uint32_t tensor) {
    gw_trainer *trainer = context;
    gw_error error;
    gw_exchange_push(trainer->exchange, tensor,
                     trainer->pushed + trainer->inputs.parameters.tensors[tensor].offset, NULL,
                     &error);
}

void gw_trainer_moved(void *trainer) {
    gw_error error;
    gw_runtime_note_progress(&((gw_trainer *)trainer)->runtime, &error);
}

static void note_progress(void *context, uint32_t tensor) {
    gw_trainer_moved(context);
}

static uint64_t tokens_of(const gw_trainer *trainer, uint64_t step, uint32_t turn,
                          bool validation) {
    const gw_sampler *sampler = &trainer->sampler;
    return gw_sampler_share(sampler, step, sampler->slots[turn], validation).count *
           trainer->inputs.context;
}

/* Runs a slot's micro-batches. Its gradient is that of its mean loss, and leaves during the last.
 * Without `gradients`, this runs the slot's share of the validation data instead. */
static gw_status run_slot(gw_trainer *trainer, uint64_t step, uint32_t turn, float *gradients,
                          gw_error *error) {
    uint64_t tokens = tokens_of(trainer, step, turn, !gradients);
    const gw_sampler *sampler = &trainer->sampler;
    uint64_t first_sample =
        gradients ? gw_sampler_samples(sampler, step - 1) +
                        gw_sampler_share(sampler, step, sampler->slots[turn], false).first
                  : 0;
    int64_t began_us = gw_trace_now_us();
    trainer->pushed = gradients;
    for (uint64_t done = 0; done < tokens;) {
        const gw_batch *batch;
        GW_TRY(gw_runtime_note_progress(&trainer->runtime, error));
        int64_t asked_us = gw_now_us();
        TRACED("wait for data", gw_feed_take(&trainer->feed, &batch, error));
        trainer->data_us += gw_now_us() - asked_us;
        GW_ASSERT(batch->step == step && batch->slot == trainer->sampler.slots[turn] &&
                  batch->is_validation == !gradients);
        gw_pass pass = {.tokens = {batch->tokens, batch->sequences, trainer->inputs.context},
                        .weights = trainer->replica.weights,
                        .product_weights = gw_replica_product_weights(&trainer->replica),
                        .loss_sum = &trainer->loss_sums[2 * (size_t)turn],
                        .aux_sum = gradients ? &trainer->loss_sums[2 * (size_t)turn + 1] : NULL,
                        .aux_weight = (float)trainer->settings->train.aux_weight,
                        .gradients = gradients,
                        .gradient_scale = (float)(1 / (double)tokens),
                        .accumulate = done > 0,
                        .seed = sampler->seed,
                        .first_sample = first_sample + done / trainer->inputs.context,
                        .block_done = gw_trainer_moved,
                        .context = trainer};
        done += gw_token_rows(pass.tokens);
        pass.gradient_ready = done == tokens ? push : note_progress;
        gw_decoder_run(trainer->decoder, &pass);
    }
    GW_TRACE(gradients ? "slot" : "validate", began_us, step, "slot", trainer->sampler.slots[turn]);
    return GW_OK;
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
            TRACED("wait for sending", gw_handle_wait(exchange, flushes[side], -1, error));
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

/* The fingerprint is taken after the last pass, so that it vouches for the weights of all passes,
 * and while the gradients are still leaving. A worker that is alone has nobody to differ from. */
static gw_status give_fingerprint(gw_trainer *trainer, const gw_step *step, gw_error *error) {
    uint64_t fingerprint = 0;
    if (step->slot_count < step->job_slots)
        GW_TRY(gw_replica_fingerprint(&trainer->replica, false, &fingerprint, error));
    gw_runtime_set_fingerprint(&trainer->runtime, fingerprint);
    return GW_OK;
}

static double *square_sum(const gw_trainer *trainer) {
    return &trainer->readings[2 * (size_t)trainer->sampler.job_slots];
}

void gw_trainer_read_gradient_norm(gw_trainer *trainer) {
    trainer->runtime.metrics.last.gradient_norm = sqrt(*square_sum(trainer));
}

/* Only the worker with slot 0 waits for the norm, since it reports the step. The update runs
 * while the next step is being queued. */
static gw_status apply(gw_trainer *trainer, const gw_step *step, gw_error *error) {
    gw_device *device = trainer->device;
    const gw_settings *settings = trainer->settings;
    gw_replica_measure_gradient(&trainer->replica);
    device->table->download(device, square_sum(trainer), trainer->replica.square_sum,
                            sizeof(double));
    device->table->set_fence(device, GW_FENCE_COUNT - 1);
    gw_replica_update(&trainer->replica,
                      &(gw_update){.step = step->number,
                                   .learning_rate = gw_learning_rate(settings, step->number),
                                   .beta1 = settings->optimizer.beta1,
                                   .beta2 = settings->optimizer.beta2,
                                   .epsilon = settings->optimizer.eps,
                                   .weight_decay = settings->optimizer.weight_decay,
                                   .clip = settings->optimizer.clip});
    if (step->slot_count == 0 || step->slots[0] != 0)
        return GW_OK;
    GW_TRY(device->table->await_fence(device, GW_FENCE_COUNT - 1, error));
    gw_trainer_read_gradient_norm(trainer);
    return GW_OK;
}

static void fill_metrics(gw_trainer *trainer, uint64_t step) {
    const gw_sampler *sampler = &trainer->sampler;
    const gw_device *device = trainer->device;
    uint64_t samples = gw_sampler_samples(sampler, step);
    trainer->runtime.metrics.tokens =
        (double)((samples - gw_sampler_samples(sampler, step - 1)) * trainer->inputs.context);
    trainer->tokens = 0;
    for (uint32_t turn = 0; turn < sampler->slot_count; turn++)
        trainer->tokens += tokens_of(trainer, step, turn, false);

    Gw__Metrics *metrics = &trainer->runtime.metrics.last;
    gw_pool_statistics memory = gw_pool_measure(device->memory);
    metrics->epoch = (double)samples / (double)sampler->training->window_count;
    metrics->learning_rate = gw_learning_rate(trainer->settings, step);
    metrics->data_seconds = (double)trainer->data_us / 1e6;
    metrics->memory_reserved = memory.reserved_bytes;
    metrics->memory_in_use = memory.in_use_bytes;
    metrics->memory_peak = memory.peak_bytes;
    metrics->memory_fragmentation = memory.fragmentation;
    metrics->memory_driver_allocations = memory.driver_allocations;
    if (device->pinned_memory != device->memory)
        metrics->memory_driver_allocations +=
            gw_pool_measure(device->pinned_memory).driver_allocations;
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
        GW_TRY(gw_feed_init(&trainer->feed, trainer->device, sampler,
                            (uint32_t)trainer->settings->data.prefetch,
                            (int64_t)trainer->settings->exchange.timeout_ms,
                            trainer->resources->data_progress, error));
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
        TRACED("replay", gw_exchange_commit(trainer->exchange, NULL, error));
        return apply(trainer, step, error);
    }
    if (step->slots[0] == 0)
        GW_TRY(gw_saver_reserve(&trainer->saver, &trainer->inputs, &trainer->replica, error));
    GW_TRY(prepare_feed(trainer, step, false, error));
    trainer->data_us = 0;
    GW_TRY(contribute(trainer, step, error));
    GW_TRY(give_fingerprint(trainer, step, error));
    TRACED("wait for commit", gw_exchange_commit(trainer->exchange, NULL, error));
    TRACED("apply", apply(trainer, step, error));
    fill_metrics(trainer, step->number);
    return GW_OK;
}
