#include "common/base/log.h"
#include "common/base/memory.h"
#include "worker/trainer/trainer_state.h"

#define STEP_LIMIT 10000000000ULL

static gw_status plan_itinerary(gw_trainer *trainer, gw_error *error) {
    gw_settings *settings = trainer->settings;
    uint64_t windows = trainer->inputs.training.window_count,
             samples = settings->train.epochs * windows;
    if (settings->train.epochs > STEP_LIMIT * settings->train.batch / windows)
        return gw_fail(error, GW_INVALID, "train.epochs: that would be over 10^10 steps");
    if (samples)
        settings->train.steps = GW_DIVIDE_UP(samples, settings->train.batch);
    uint64_t share = GW_DIVIDE_UP(settings->train.batch, settings->train.slots);
    uint64_t asked = settings->train.micro_batch ? settings->train.micro_batch : share;
    trainer->itinerary = (gw_itinerary){.training = &trainer->inputs.training,
                                        .validation = &trainer->inputs.validation,
                                        .seed = settings->train.seed,
                                        .batch = settings->train.batch,
                                        .last_step = settings->train.steps,
                                        .eval_every = settings->train.eval_every,
                                        .sample_count = samples,
                                        .micro_batch = (uint32_t)GW_MIN(asked, share),
                                        .job_slots = (uint32_t)settings->train.slots};
    return GW_OK;
}

static gw_status fail_to_fit(gw_trainer *trainer, size_t model_bytes, size_t pass_bytes,
                             uint64_t free_bytes, gw_error *error) {
    uint32_t micro_batch = trainer->itinerary.micro_batch;
    bool one_would_fit = model_bytes + pass_bytes / micro_batch <= free_bytes;
    return gw_fail(error, GW_EXHAUSTED,
                   "the model does not fit on %s: it needs %s (%s for weights, gradients and the "
                   "optimizer, and %s for a pass of %u sequences), and %s is free: lower %s",
                   trainer->device->kind, gw_bytes_text((double)(model_bytes + pass_bytes)).text,
                   gw_bytes_text((double)model_bytes).text, gw_bytes_text((double)pass_bytes).text,
                   micro_batch, gw_bytes_text((double)free_bytes).text,
                   model_bytes >= free_bytes          ? "model.width or model.layers"
                   : micro_batch > 1 && one_would_fit ? "train.micro_batch"
                                                      : "model.context");
}

/* Any worker of a job with several slots may come to hold two. */
static gw_status allocate(gw_trainer *trainer, gw_error *error) {
    gw_device *device = trainer->device;
    const gw_parameters *parameters = &trainer->inputs.parameters;
    size_t slots = trainer->itinerary.job_slots;
    size_t rows = (size_t)trainer->itinerary.micro_batch * trainer->inputs.context;
    if (rows > GW_PASS_TOKEN_LIMIT)
        return gw_fail(error, GW_INVALID,
                       "a pass of %zu tokens is over the limit of 2^24: lower train.micro_batch",
                       rows);
    size_t model_bytes = gw_replica_bytes(device, parameters, slots > 1);
    size_t pass_bytes = gw_decoder_bytes(device, &parameters->shape, trainer->itinerary.micro_batch,
                                         trainer->inputs.context);
    uint64_t free_bytes = device->table->free_bytes(device);
    if (model_bytes + pass_bytes > free_bytes ||
        gw_replica_init(&trainer->replica, device, parameters, slots > 1, error) ||
        gw_decoder_create(device, parameters, rows, &trainer->decoder, error))
        return fail_to_fit(trainer, model_bytes, pass_bytes, free_bytes, error);
    GW_TRY(gw_pool_allocate(device->memory, 2 * slots * sizeof(double), device->stream,
                            (void **)&trainer->loss_sums, error));
    return gw_pool_allocate(device->pinned_memory, (2 * slots + 1) * sizeof(double), device->stream,
                            (void **)&trainer->readings, error);
}

static gw_status join(gw_trainer *trainer, uint64_t weights_digest, gw_error *error) {
    const gw_parameters *parameters = &trainer->inputs.parameters;
    gw_tensor *manifest;
    GW_TRY(GW_NEW(manifest, parameters->tensor_count, error));
    for (uint32_t i = 0; i < parameters->tensor_count; i++) {
        const gw_parameter *tensor = &parameters->tensors[i];
        manifest[i] = (gw_tensor){
            tensor->name, GW_FLOAT32, tensor->dimensions, {tensor->shape[0], tensor->shape[1]}};
    }
    gw_attachment attachment = {.loop = trainer->workplace->loop,
                                .session = trainer->workplace->session,
                                .staging = trainer->device->staging,
                                .job_id = trainer->assignment->job_id,
                                .weights_digest = weights_digest,
                                .data_digest = trainer->inputs.data_digest,
                                .step = trainer->resumed_step,
                                .steps = trainer->settings->train.steps,
                                .insecure = trainer->workplace->insecure};
    gw_status status = gw_exchange_attach(&attachment, manifest, parameters->tensor_count,
                                          &trainer->exchange, error);
    free(manifest);
    for (uint32_t i = 0; i < parameters->tensor_count && status == GW_OK; i++)
        status =
            gw_exchange_bind(trainer->exchange, i,
                             trainer->replica.gradients[0] + parameters->tensors[i].offset, error);
    return status;
}

static gw_status read_assignment(gw_trainer *trainer, gw_error *error) {
    const Gw__Assignment *assignment = trainer->assignment;
    GW_TRY(GW_NEW(trainer->settings, 1, error));
    GW_TRY(gw_settings_from_list(trainer->settings, assignment->settings, assignment->n_settings,
                                 error));
    if (trainer->settings->train.slots == 0 || assignment->n_inputs > GW_INPUT_LIMIT)
        return gw_fail(error, GW_INVALID,
                       "the assignment leaves train.slots open, or has too many inputs");
    trainer->device->precision = (gw_precision)trainer->settings->train.precision;
    gw_log(GW_LOG_INFO, "job=%s began", trainer->settings->name);
    return GW_OK;
}

/* A new model is drawn only if there is no checkpoint. model.from is read in any case, since a
 * checkpoint of other weights is refused. */
static gw_status load(gw_trainer *trainer, uint64_t *digest, gw_error *error) {
    uint64_t seed = trainer->settings->train.seed;
    bool has_origin = trainer->inputs.origin.config;
    if (has_origin)
        GW_TRY(gw_weights_load(&trainer->replica, &trainer->inputs, seed, digest, error));
    GW_TRY(gw_identity_describe(&trainer->identity, trainer->assignment, trainer->settings,
                                &trainer->inputs, *digest, error));
    GW_TRY(gw_trainer_resume(trainer, error));
    if (has_origin || trainer->resumed_step)
        return GW_OK;
    return gw_weights_load(&trainer->replica, &trainer->inputs, seed, digest, error);
}

static gw_status train(gw_trainer *trainer, uint64_t weights_digest, gw_error *error) {
    GW_TRY(join(trainer, weights_digest, error));
    gw_status status = gw_trainer_run_steps(trainer, error);
    if (status == GW_EXHAUSTED &&
        trainer->feed.loader) /* by a hair, or because another process took memory */
        gw_append(error->message, sizeof error->message, ": lower train.micro_batch");
    GW_TRY(status);
    return trainer->saver ? gw_saver_copy(trainer->saver, trainer->settings->train.steps, error)
                          : GW_OK;
}

static gw_status run(gw_trainer *trainer, gw_error *error) {
    uint64_t weights_digest = 0;
    gw_sha256_text digest;
    GW_TRY(read_assignment(trainer, error));
    GW_TRY(gw_trainer_pull_inputs(trainer, error));
    GW_TRY(gw_inputs_open_model(&trainer->inputs, trainer->settings, error));
    GW_TRY(gw_inputs_open_data(&trainer->inputs, trainer->settings, error));
    GW_TRY(plan_itinerary(trainer, error));
    GW_TRY(allocate(trainer, error));
    GW_TRY(load(trainer, &weights_digest, error));
    if (trainer->resumed_step < trainer->settings->train.steps)
        GW_TRY(train(trainer, weights_digest, error));
    GW_TRY(gw_weights_digest(&trainer->replica, &digest, error));
    gw_trainer_report_finished(trainer, digest.text);
    if (!trainer->saver)
        return GW_OK;
    GW_TRY(gw_orders_await_collect(trainer->workplace->orders, trainer->assignment->job_id, error));
    return gw_saver_send_last(trainer->saver, error);
}

static void destroy(gw_trainer *trainer) {
    gw_device *device = trainer->device;
    gw_error late;
    gw_saver_destroy(trainer->saver);
    gw_trainer_drop_resumed(trainer);
    gw_checkpoint_free(&trainer->identity);
    gw_feed_free(&trainer->feed); /* it reads the exchange's list of slots */
    gw_exchange_close(trainer->exchange);
    gw_decoder_destroy(trainer->decoder);
    gw_replica_free(&trainer->replica);
    gw_device_release(device, trainer->loss_sums);
    GW_ASSERT(gw_pool_release(device->pinned_memory, trainer->readings, device->stream, &late) ==
              GW_OK);
    gw_inputs_close(&trainer->inputs);
    for (size_t i = 0; i < GW_INPUT_LIMIT; i++)
        gw_transfer_end(trainer->supplies[i]);
    gw_device_finish(device, &late); /* a fault of this job is not the next one's */
    gw_pool_trim(device->memory);
    gw_pool_trim(device->pinned_memory);
    free(trainer->settings);
}

void gw_train(const gw_workplace *workplace, const Gw__Assignment *assignment) {
    gw_error error;
    gw_trainer trainer = {workplace, assignment, .device = workplace->device};
    gw_status status = run(&trainer, &error);
    const char *name = trainer.settings ? trainer.settings->name : "?";
    if (status != GW_OK) {
        gw_trainer_report_failure(&trainer, &error); /* first, since tidying up may take a while */
        gw_log(GW_LOG_WARN, "job=%s failed: %s", name, error.message);
    } else {
        gw_log(GW_LOG_INFO, "job=%s finished", name);
    }
    destroy(&trainer);
}
