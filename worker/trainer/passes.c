/* What steps and rounds share: one slot's passes through the model, and the gradient's norm. */
#include <math.h>

#include "worker/trainer/schedule.h"
#include "worker/trainer/trainer_state.h"

void gw_trainer_moved(void *trainer) {
    gw_error error;
    gw_runtime_note_progress(&((gw_trainer *)trainer)->runtime, &error);
}

static void note_progress(void *context, uint32_t tensor) {
    gw_trainer_moved(context);
}

uint64_t gw_trainer_slot_tokens(const gw_trainer *trainer, uint64_t step, uint32_t slot,
                                bool validation) {
    return gw_sampler_share(&trainer->sampler, step, slot, validation).count *
           trainer->inputs.context;
}

gw_status gw_trainer_run_passes(gw_trainer *trainer, const gw_passes *work, gw_error *error) {
    const gw_sampler *sampler = &trainer->sampler;
    uint64_t step = work->step,
             tokens = gw_trainer_slot_tokens(trainer, step, work->slot, !work->gradients);
    uint64_t first_sample = work->gradients
                                ? gw_sampler_samples(sampler, step - 1) +
                                      gw_sampler_share(sampler, step, work->slot, false).first
                                : 0;
    int64_t began_us = gw_trace_now_us();
    for (uint64_t done = 0; done < tokens;) {
        const gw_batch *batch;
        GW_TRY(gw_runtime_note_progress(&trainer->runtime, error));
        int64_t asked_us = gw_now_us();
        GW_TRACED("wait for data", gw_feed_take(&trainer->feed, &batch, error));
        trainer->data_us += gw_now_us() - asked_us;
        GW_ASSERT(batch->step == step && batch->slot == work->slot &&
                  batch->is_validation == !work->gradients);
        gw_pass pass = {.tokens = {batch->tokens, batch->sequences, trainer->inputs.context},
                        .weights = work->replica->weights,
                        .product_weights = gw_replica_product_weights(work->replica),
                        .loss_sum = &work->loss_sums[0],
                        .aux_sum = work->gradients ? &work->loss_sums[1] : NULL,
                        .aux_weight = (float)trainer->settings->train.aux_weight,
                        .gradients = work->gradients,
                        .gradient_scale = (float)(1 / (double)tokens),
                        .accumulate = done > 0,
                        .seed = sampler->seed,
                        .first_sample = first_sample + done / trainer->inputs.context,
                        .block_done = gw_trainer_moved,
                        .context = trainer};
        done += gw_token_rows(pass.tokens);
        pass.gradient_ready =
            done == tokens && work->gradient_ready ? work->gradient_ready : note_progress;
        gw_decoder_run(trainer->decoder, &pass);
    }
    GW_TRACE(work->gradients ? "slot" : "validate", began_us, step, "slot", work->slot);
    return GW_OK;
}

gw_status gw_trainer_start_feed(gw_trainer *trainer, const gw_sampler *position, gw_error *error) {
    const gw_settings *settings = trainer->settings;
    return gw_feed_init(&trainer->feed, trainer->device, position,
                        (uint32_t)settings->data.prefetch, (int64_t)settings->exchange.timeout_ms,
                        trainer->resources->data_progress, error);
}

gw_update gw_trainer_update_of(const gw_trainer *trainer, uint64_t step) {
    const gw_settings *settings = trainer->settings;
    return (gw_update){.step = step,
                       .learning_rate = gw_learning_rate(settings, step),
                       .beta1 = settings->optimizer.beta1,
                       .beta2 = settings->optimizer.beta2,
                       .epsilon = settings->optimizer.eps,
                       .weight_decay = settings->optimizer.weight_decay,
                       .clip = settings->optimizer.clip};
}

/* A worker that is alone has nobody to differ from. */
gw_status gw_trainer_give_fingerprint(gw_trainer *trainer, const gw_step *step, gw_error *error) {
    uint64_t fingerprint = 0;
    if (step->slot_count < step->job_slots)
        GW_TRY(gw_replica_fingerprint(&trainer->replica, gw_settings_have_rounds(trainer->settings),
                                      &fingerprint, error));
    gw_runtime_set_fingerprint(&trainer->runtime, fingerprint);
    return GW_OK;
}

static double *square_sum(const gw_trainer *trainer) {
    return &trainer->readings[2 * (size_t)trainer->sampler.job_slots];
}

void gw_trainer_measure_gradient(gw_trainer *trainer, gw_replica *replica) {
    gw_device *device = trainer->device;
    gw_replica_measure_gradient(replica);
    device->table->download(device, square_sum(trainer), replica->square_sum, sizeof(double));
    device->table->set_fence(device, GW_FENCE_COUNT - 1);
}

void gw_trainer_read_gradient_norm(gw_trainer *trainer) {
    trainer->runtime.metrics.last.gradient_norm = sqrt(*square_sum(trainer));
}

gw_status gw_trainer_await_gradient_norm(gw_trainer *trainer, const gw_step *step,
                                         gw_error *error) {
    if (step->slot_count == 0 || step->slots[0] != 0)
        return GW_OK;
    GW_TRY(trainer->device->table->await_fence(trainer->device, GW_FENCE_COUNT - 1, error));
    gw_trainer_read_gradient_norm(trainer);
    return GW_OK;
}
