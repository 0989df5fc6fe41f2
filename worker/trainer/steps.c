/* The training loop. */
#include <math.h>

#include "worker/trainer/schedule.h"
#include "worker/trainer/trainer_state.h"

/* The feed has the fences below this one. */
#define READINGS_FENCE 2

/* A push fails only if the job has, and then so does the flush that follows. */
static void push(void *context, uint32_t tensor) {
    gw_trainer *trainer = context;
    gw_error error;
    gw_exchange_push(trainer->exchange, tensor,
                     trainer->pushed + trainer->inputs.parameters.tensors[tensor].offset, NULL,
                     &error);
}

static void note_progress(void *context, uint32_t tensor) {
    gw_error error;
    gw_exchange_note_progress(((gw_trainer *)context)->exchange, &error);
}

static uint64_t tokens_of(const gw_trainer *trainer, uint32_t turn, bool validation) {
    const gw_itinerary *itinerary = &trainer->itinerary;
    return gw_itinerary_share(itinerary, itinerary->slots[turn], validation).count *
           trainer->inputs.context;
}

/* Runs a slot's micro-batches. Its gradient is that of its mean loss, and leaves during the last.
 * Without `gradients`, this runs the slot's share of the validation data instead. */
static gw_status run_slot(gw_trainer *trainer, uint64_t step, uint32_t turn, float *gradients,
                          gw_error *error) {
    uint64_t tokens = tokens_of(trainer, turn, !gradients);
    trainer->pushed = gradients;
    for (uint64_t done = 0; done < tokens;) {
        const gw_batch *batch;
        GW_TRY(gw_exchange_note_progress(trainer->exchange, error));
        GW_TRY(gw_feed_take(&trainer->feed, &batch, error));
        GW_ASSERT(batch->step == step && batch->slot == trainer->itinerary.slots[turn] &&
                  batch->is_validation == !gradients);
        gw_pass pass = {.tokens = {batch->tokens, batch->sequences, trainer->inputs.context},
                        .weights = trainer->replica.weights,
                        .product_weights = gw_replica_product_weights(&trainer->replica),
                        .loss_sum = &trainer->loss_sums[turn],
                        .gradients = gradients,
                        .gradient_scale = (float)(1 / (double)tokens),
                        .accumulate = done > 0,
                        .context = trainer};
        done += gw_token_rows(pass.tokens);
        pass.gradient_ready = done == tokens ? push : note_progress;
        gw_decoder_run(trainer->decoder, &pass);
    }
    return GW_OK;
}

static void clear_losses(gw_trainer *trainer) {
    trainer->device->table->clear(trainer->device, trainer->loss_sums,
                                  trainer->itinerary.slot_count * sizeof(double));
}

static gw_status read_losses(gw_trainer *trainer, gw_error *error) {
    trainer->device->table->download(trainer->device, trainer->readings, trainer->loss_sums,
                                     trainer->itinerary.slot_count * sizeof(double));
    return gw_device_finish(trainer->device, error);
}

/* Slots alternate between two blocks of gradients, so that one is computed while the other leaves.
 * The last slot has the first block, which is where the averages arrive. */
static gw_status contribute(gw_trainer *trainer, const gw_step *step, gw_error *error) {
    gw_exchange *exchange = trainer->exchange;
    gw_handle flushes[2];
    clear_losses(trainer);
    for (uint32_t turn = 0; turn < step->slot_count; turn++) {
        uint32_t side = (step->slot_count - 1 - turn) % 2;
        if (turn >= 2)
            GW_TRY(gw_handle_wait(exchange, flushes[side], -1, error));
        GW_TRY(
            gw_exchange_begin(exchange, step->slots[turn], tokens_of(trainer, turn, false), error));
        GW_TRY(run_slot(trainer, step->number, turn, trainer->replica.gradients[side], error));
        GW_TRY(gw_exchange_flush(exchange, &flushes[side], error));
    }
    GW_TRY(read_losses(trainer, error));
    for (uint32_t turn = 0; turn < step->slot_count; turn++)
        GW_TRY(gw_exchange_set_loss(
            exchange, step->slots[turn],
            trainer->readings[turn] / (double)tokens_of(trainer, turn, false), error));
    return GW_OK;
}

/* The update is queued before the norm is awaited, so the device never idles for a report. */
static gw_status apply(gw_trainer *trainer, uint64_t step, double loss, gw_error *error) {
    gw_device *device = trainer->device;
    const gw_settings *settings = trainer->settings;
    double *square_sum = &trainer->readings[trainer->itinerary.slot_count];
    gw_replica_measure_gradient(&trainer->replica);
    device->table->download(device, square_sum, trainer->replica.square_sum, sizeof(double));
    device->table->set_fence(device, READINGS_FENCE);
    gw_replica_update(&trainer->replica,
                      &(gw_update){.step = step,
                                   .learning_rate = gw_learning_rate(settings, step),
                                   .beta1 = settings->optimizer.beta1,
                                   .beta2 = settings->optimizer.beta2,
                                   .epsilon = settings->optimizer.eps,
                                   .weight_decay = settings->optimizer.weight_decay,
                                   .clip = settings->optimizer.clip});
    if (!gw_trainer_step_ended(trainer, step))
        return GW_OK;
    GW_TRY(device->table->await_fence(device, READINGS_FENCE, error));
    gw_trainer_report_step(trainer, step, loss, sqrt(*square_sum));
    return GW_OK;
}

static gw_status validate(gw_trainer *trainer, uint64_t step, gw_error *error) {
    clear_losses(trainer);
    for (uint32_t turn = 0; turn < trainer->itinerary.slot_count; turn++)
        GW_TRY(run_slot(trainer, step, turn, NULL, error));
    GW_TRY(read_losses(trainer, error));
    gw_trainer_report_validation(trainer, step);
    return GW_OK;
}

/* The slots are known only with the first step. */
static gw_status start_feed(gw_trainer *trainer, const gw_step *first, gw_error *error) {
    gw_itinerary *itinerary = &trainer->itinerary;
    if (first->job_slots != itinerary->job_slots || first->number > itinerary->last_step)
        return gw_fail(error, GW_FAILED, "the plan does not fit the job's settings");
    itinerary->slots = first->slots;
    itinerary->slot_count = first->slot_count;
    itinerary->step = first->number;
    gw_trainer_step_ended(trainer, first->number - 1);
    return gw_feed_init(&trainer->feed, trainer->device, itinerary,
                        (uint32_t)trainer->settings->data.prefetch,
                        (int64_t)trainer->settings->exchange.timeout_ms, error);
}

gw_status gw_trainer_run_steps(gw_trainer *trainer, gw_error *error) {
    for (uint64_t number = 0; number < trainer->settings->train.steps;) {
        const gw_step *step;
        const gw_outcome *outcome;
        GW_TRY(gw_exchange_next(trainer->exchange, &step, error));
        number = step->number;
        if (!trainer->feed.loader)
            GW_TRY(start_feed(trainer, step, error));
        GW_TRY(contribute(trainer, step, error));
        GW_TRY(gw_exchange_commit(trainer->exchange, &outcome, error));
        GW_TRY(apply(trainer, number, outcome->loss, error));
        if (gw_itinerary_validates(&trainer->itinerary, number))
            GW_TRY(validate(trainer, number, error));
    }
    return GW_OK;
}
