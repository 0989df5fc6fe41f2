/* A step, and the validation after it. */
#include <string.h>

#include "common/base/trace.h"
#include "worker/trainer/schedule.h"
#include "worker/trainer/trainer_state.h"

/* GW_TRY, which also adds the time that the call takes to one of the step's, and to the trace. */
#define TIMED(part, name, call)                                                                    \
    do {                                                                                           \
        int64_t called_us = gw_now_us();                                                           \
        GW_TRY(call);                                                                              \
        GW_TRACE(name, called_us);                                                                 \
        trainer->times.part += gw_now_us() - called_us;                                            \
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
    gw_exchange_note_progress(((gw_trainer *)trainer)->exchange, &error);
}

static void note_progress(void *context, uint32_t tensor) {
    gw_trainer_moved(context);
}

static uint64_t tokens_of(const gw_trainer *trainer, uint64_t step, uint32_t turn,
                          bool validation) {
    const gw_itinerary *itinerary = &trainer->itinerary;
    return gw_itinerary_share(itinerary, step, itinerary->slots[turn], validation).count *
           trainer->inputs.context;
}

/* Runs a slot's micro-batches. Its gradient is that of its mean loss, and leaves during the last.
 * Without `gradients`, this runs the slot's share of the validation data instead. */
static gw_status run_slot(gw_trainer *trainer, uint64_t step, uint32_t turn, float *gradients,
                          gw_error *error) {
    uint64_t tokens = tokens_of(trainer, step, turn, !gradients);
    int64_t began_us = gw_trace_now_us();
    trainer->pushed = gradients;
    for (uint64_t done = 0; done < tokens;) {
        const gw_batch *batch;
        GW_TRY(gw_exchange_note_progress(trainer->exchange, error));
        TIMED(data_us, "wait for data", gw_feed_take(&trainer->feed, &batch, error));
        GW_ASSERT(batch->step == step && batch->slot == trainer->itinerary.slots[turn] &&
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
                        .block_done = gw_trainer_moved,
                        .context = trainer};
        done += gw_token_rows(pass.tokens);
        pass.gradient_ready = done == tokens ? push : note_progress;
        gw_decoder_run(trainer->decoder, &pass);
    }
    GW_TRACE(gradients ? "slot" : "validate", began_us, step, "slot",
             trainer->itinerary.slots[turn]);
    return GW_OK;
}

static void clear_losses(gw_trainer *trainer) {
    trainer->device->table->clear(trainer->device, trainer->loss_sums,
                                  2 * sizeof(double) * trainer->itinerary.slot_count);
}

static gw_status read_losses(gw_trainer *trainer, gw_error *error) {
    trainer->device->table->download(trainer->device, trainer->readings, trainer->loss_sums,
                                     2 * sizeof(double) * trainer->itinerary.slot_count);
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
            TIMED(exchange_us, "wait for sending",
                  gw_handle_wait(exchange, flushes[side], -1, error));
        GW_TRY(gw_exchange_begin(exchange, step->slots[turn],
                                 tokens_of(trainer, step->number, turn, false), error));
        GW_TRY(run_slot(trainer, step->number, turn, trainer->replica.gradients[side], error));
        GW_TRY(gw_exchange_flush(exchange, &flushes[side], error));
    }
    GW_TRY(read_losses(trainer, error));
    for (uint32_t turn = 0; turn < step->slot_count; turn++) {
        double tokens = (double)GW_MAX(tokens_of(trainer, step->number, turn, false), 1);
        const double *sums = &trainer->readings[2 * (size_t)turn];
        GW_TRY(gw_exchange_set_losses(exchange, step->slots[turn], sums[0] / tokens,
                                      sums[1] / tokens, error));
    }
    return GW_OK;
}

/* The fingerprint is taken after the last pass, so that it vouches for the weights of all of them,
 * and while the gradients are still leaving. A worker that is alone has nobody to differ from. */
static gw_status give_evidence(gw_trainer *trainer, const gw_step *step, gw_error *error) {
    const gw_step_times *times = &trainer->times;
    int64_t compute_us = gw_now_us() - times->began_us - times->exchange_us;
    uint64_t fingerprint = 0;
    if (step->slot_count < step->job_slots)
        GW_TRY(gw_replica_fingerprint(&trainer->replica, false, &fingerprint, error));
    return gw_exchange_set_evidence(trainer->exchange, fingerprint, (uint64_t)compute_us, error);
}

/* The worker with slot 0 speaks for the job, and writes its checkpoints. */
static bool leads(const gw_trainer *trainer) {
    return trainer->itinerary.slots[0] == 0;
}

/* Only the leader waits for the device, to report the step. */
static gw_status apply(gw_trainer *trainer, uint64_t step, gw_error *error) {
    gw_device *device = trainer->device;
    const gw_settings *settings = trainer->settings;
    gw_replica_measure_gradient(&trainer->replica);
    device->table->download(device, gw_trainer_square_sum(trainer), trainer->replica.square_sum,
                            sizeof(double));
    gw_replica_update(&trainer->replica,
                      &(gw_update){.step = step,
                                   .learning_rate = gw_learning_rate(settings, step),
                                   .beta1 = settings->optimizer.beta1,
                                   .beta2 = settings->optimizer.beta2,
                                   .epsilon = settings->optimizer.eps,
                                   .weight_decay = settings->optimizer.weight_decay,
                                   .clip = settings->optimizer.clip});
    return leads(trainer) ? gw_device_finish(device, error) : GW_OK;
}

/* The last copy is sent only now, so a checkpoint's weights are known to give a finite gradient,
 * and all of its step's metrics are in. */
static gw_status conclude(gw_trainer *trainer, double loss, gw_error *error) {
    gw_commit_extras extras = gw_exchange_extras(trainer->exchange);
    gw_saver_send(trainer->saver);
    if (leads(trainer) && extras.is_checkpoint)
        TIMED(checkpoint_us, "checkpoint", gw_saver_copy(trainer->saver, trainer->step, error));
    trainer->step_ends_us[trainer->step % GW_PACE_STEPS] = trainer->times.ended_us = gw_now_us();
    trainer->last = (gw_applied_step){trainer->step, loss, extras.aux_loss, trainer->times};
    uint64_t tokens = 0;
    for (uint32_t turn = 0; turn < trainer->itinerary.slot_count; turn++)
        tokens += tokens_of(trainer, trainer->step, turn, false);
    gw_trainer_count_step(trainer, tokens);
    GW_TRACE("step", trainer->times.began_us, trainer->step);
    if (leads(trainer))
        gw_trainer_report_step(trainer);
    return GW_OK;
}

static gw_status validate(gw_trainer *trainer, gw_error *error) {
    clear_losses(trainer);
    for (uint32_t turn = 0; turn < trainer->itinerary.slot_count; turn++)
        GW_TRY(run_slot(trainer, trainer->step, turn, NULL, error));
    GW_TRY(read_losses(trainer, error));
    gw_trainer_report_validation(trainer, trainer->step);
    return GW_OK;
}

/* From the next step on, or from the validation of the last. */
static gw_status start_feed(gw_trainer *trainer, const uint32_t *slots, size_t count,
                            bool is_validating, gw_error *error) {
    gw_itinerary *itinerary = &trainer->itinerary;
    bool fits = count > 0 && count <= itinerary->job_slots;
    for (size_t i = 0; fits && i < count; i++)
        fits = slots[i] < itinerary->job_slots;
    if (!fits)
        return gw_fail(error, GW_FAILED, "its slots do not fit the job's settings");
    itinerary->slots = memcpy(trainer->slots, slots, count * sizeof *slots);
    itinerary->slot_count = (uint32_t)count;
    itinerary->step = trainer->step + !is_validating;
    itinerary->validating = is_validating;
    return gw_feed_init(
        &trainer->feed, trainer->device, itinerary, (uint32_t)trainer->settings->data.prefetch,
        (int64_t)trainer->settings->exchange.timeout_ms, trainer->workplace->data_progress, error);
}

gw_status gw_trainer_validate(gw_trainer *trainer, const uint32_t *slots, size_t count,
                              gw_error *error) {
    GW_TRY(start_feed(trainer, slots, count, true, error));
    gw_status status = validate(trainer, error);
    gw_feed_free(&trainer->feed);
    return status;
}

static bool feeds(const gw_trainer *trainer, const gw_step *step) {
    return trainer->feed.loader && trainer->itinerary.slot_count == step->slot_count &&
           memcmp(trainer->slots, step->slots, step->slot_count * sizeof *step->slots) == 0;
}

static gw_status begin_plan(gw_trainer *trainer, const gw_step *first, gw_error *error) {
    if (first->job_slots != trainer->itinerary.job_slots || first->number != trainer->step + 1 ||
        first->number > trainer->settings->train.steps)
        return gw_fail(error, GW_FAILED, "the plan does not fit the job's settings");
    gw_trainer_stop_sharing(trainer);
    gw_feed_free(&trainer->feed);
    if (first->slots[0] == 0)
        GW_TRY(gw_saver_create(trainer, &trainer->saver, error));
    if (trainer->step == trainer->loaded_step)
        trainer->step_ends_us[trainer->step % GW_PACE_STEPS] = gw_now_us();
    return start_feed(trainer, first->slots, first->slot_count, false, error);
}

gw_status gw_trainer_step(gw_trainer *trainer, const gw_step *step, gw_error *error) {
    const gw_outcome *outcome;
    if (!feeds(trainer, step))
        GW_TRY(begin_plan(trainer, step, error));
    trainer->times = (gw_step_times){.began_us = gw_now_us()};
    GW_TRY(contribute(trainer, step, error));
    GW_TRY(give_evidence(trainer, step, error));
    TIMED(exchange_us, "wait for commit", gw_exchange_commit(trainer->exchange, &outcome, error));
    TIMED(optimizer_us, "apply", apply(trainer, ++trainer->step, error));
    GW_TRY(conclude(trainer, outcome->loss, error));
    return gw_itinerary_validates(&trainer->itinerary, trainer->step) ? validate(trainer, error)
                                                                      : GW_OK;
}
