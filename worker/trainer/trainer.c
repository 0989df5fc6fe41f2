#include "common/base/log.h"
#include "common/base/memory.h"
#include "worker/trainer/demands.h"
#include "worker/trainer/trainer_state.h"

static void plan_itinerary(gw_trainer *trainer, const gw_demands *demands) {
    gw_settings *settings = trainer->settings;
    settings->train.steps = demands->steps;
    trainer->itinerary = (gw_itinerary){.training = &trainer->inputs.training,
                                        .validation = &trainer->inputs.validation,
                                        .seed = settings->train.seed,
                                        .batch = settings->train.batch,
                                        .last_step = settings->train.steps,
                                        .eval_every = settings->train.eval_every,
                                        .sample_count = demands->samples,
                                        .micro_batch = demands->micro_batch,
                                        .job_slots = (uint32_t)settings->train.slots};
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

static gw_status allocate(gw_trainer *trainer, const gw_demands *demands, gw_error *error) {
    gw_device *device = trainer->device;
    const gw_parameters *parameters = &trainer->inputs.parameters;
    size_t slots = trainer->itinerary.job_slots;
    size_t rows = (size_t)trainer->itinerary.micro_batch * trainer->inputs.context;
    size_t model_bytes = demands->replica_bytes, pass_bytes = demands->pass_bytes;
    uint64_t free_bytes = device->table->free_bytes(device);
    if (model_bytes + pass_bytes > free_bytes ||
        gw_replica_init(&trainer->replica, device, parameters, demands->has_two_gradients, error) ||
        gw_decoder_create(device, parameters, rows, &trainer->decoder, error))
        return fail_to_fit(trainer, model_bytes, pass_bytes, free_bytes, error);
    GW_TRY(GW_NEW(trainer->slots, slots, error));
    GW_TRY(gw_pool_allocate(device->memory, 2 * slots * sizeof(double), device->stream,
                            (void **)&trainer->loss_sums, error));
    return gw_pool_allocate(device->pinned_memory, (2 * slots + 1) * sizeof(double), device->stream,
                            (void **)&trainer->readings, error);
}

static gw_status join(gw_trainer *trainer, uint64_t weights_digest, gw_error *error) {
    const gw_parameters *parameters = &trainer->inputs.parameters;
    const gw_station *station = trainer->engagement->station;
    gw_tensor *manifest;
    GW_TRY(GW_NEW(manifest, parameters->tensor_count, error));
    for (uint32_t i = 0; i < parameters->tensor_count; i++) {
        const gw_parameter *tensor = &parameters->tensors[i];
        manifest[i] = (gw_tensor){
            tensor->name, GW_FLOAT32, tensor->dimensions, {tensor->shape[0], tensor->shape[1]}};
    }
    gw_attachment attachment = {.loop = station->loop,
                                .session = station->session,
                                .program.staging = trainer->device->staging,
                                .job_id = trainer->engagement->assignment->job_id,
                                .weights_digest = weights_digest,
                                .data_digest = trainer->inputs.data_digest,
                                .tokens_digest = trainer->verifier.digest.tokens,
                                .data_stamps = trainer->verifier.digest.stamps,
                                .steps = trainer->settings->train.steps,
                                .security = station->security};
    gw_status status = gw_exchange_attach(&attachment, manifest, parameters->tensor_count,
                                          &trainer->exchange, error);
    free(manifest);
    for (uint32_t i = 0; i < parameters->tensor_count && status == GW_OK; i++)
        status =
            gw_exchange_bind(trainer->exchange, i,
                             trainer->replica.gradients[0] + parameters->tensors[i].offset, error);
    return status;
}

static gw_status check_duty(void *trainer, const gw_artifact_status *status, gw_error *error) {
    return gw_exchange_check(((gw_trainer *)trainer)->exchange, error);
}

static gw_status read_assignment(gw_trainer *trainer, gw_error *error) {
    const Gw__Assignment *assignment = trainer->engagement->assignment;
    GW_TRY(GW_NEW(trainer->settings, 1, error));
    GW_TRY(gw_settings_from_list(trainer->settings, assignment->settings, assignment->n_settings,
                                 error));
    if (trainer->settings->train.slots == 0 || assignment->n_inputs > GW_INPUT_LIMIT)
        return gw_fail(error, GW_INVALID,
                       "the assignment leaves train.slots open, or has too many inputs");
    trainer->custody = (gw_custody){
        trainer->engagement, trainer->settings, &trainer->identity, {check_duty, trainer}};
    trainer->device->precision = (gw_precision)trainer->settings->train.precision;
    gw_log(GW_LOG_INFO, "job=%s began", trainer->settings->name);
    return GW_OK;
}

/* model.from is read even if a checkpoint will replace it, since one of other weights is refused.
 */
static gw_status identify(gw_trainer *trainer, uint64_t *digest, gw_error *error) {
    trainer->is_pristine = trainer->inputs.origin.config != NULL;
    if (trainer->is_pristine)
        GW_TRY(gw_weights_load(&trainer->replica, &trainer->inputs, trainer->settings->train.seed,
                               digest, error));
    return gw_identity_describe(&trainer->identity, trainer->engagement->assignment,
                                trainer->settings, &trainer->inputs, trainer->verifier.digest,
                                *digest, error);
}

/* It ends only by failing: at the latest, with the news that the job has ended. */
static gw_status serve(gw_trainer *trainer, gw_error *error) {
    for (gw_duty duty;;) {
        GW_TRY(gw_exchange_await_duty(trainer->exchange, &duty, error));
        gw_status status = duty.order ? gw_trainer_obey(trainer, duty.order, error)
                                      : gw_trainer_step(trainer, duty.step, error);
        /* By a hair, or because another process took memory. */
        if (status == GW_EXHAUSTED && duty.step && trainer->feed.loader)
            gw_append(error->message, sizeof error->message, ": lower train.micro_batch");
        if (status != GW_OK && !gw_exchange_was_called_off(trainer->exchange, status))
            return status;
        if (status != GW_OK)
            gw_feed_free(&trainer->feed);
    }
}

static gw_status run(gw_trainer *trainer, gw_error *error) {
    uint64_t weights_digest = 0;
    GW_TRY(read_assignment(trainer, error));
    GW_TRY(gw_trainer_confine_paths(trainer, error));
    GW_TRY(gw_trainer_pull_inputs(trainer, error));
    GW_TRY(gw_inputs_open_model(&trainer->inputs, trainer->settings, error));
    trainer->inputs.wants_digest = true;
    GW_TRY(gw_inputs_open_data(&trainer->inputs, trainer->settings, error));
    gw_demands demands;
    GW_TRY(gw_demands_work_out(trainer->settings, trainer->settings->train.slots, &trainer->inputs,
                               trainer->device, &demands, error));
    plan_itinerary(trainer, &demands);
    GW_TRY(allocate(trainer, &demands, error));
    gw_trainer_count_job(trainer);
    GW_TRY(gw_trainer_digest_data(trainer, error));
    GW_TRY(identify(trainer, &weights_digest, error));
    GW_TRY(join(trainer, weights_digest, error));
    /* The exchange does not know of a release that came before it. */
    GW_TRY(gw_engagement_check(trainer->engagement, error));
    return serve(trainer, error);
}

static void destroy(gw_trainer *trainer) {
    gw_device *device = trainer->device;
    gw_error late;
    gw_saver_destroy(trainer->saver);
    gw_trainer_stop_sharing(trainer);
    gw_checkpoint_free(&trainer->identity);
    gw_feed_free(&trainer->feed);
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
    gw_trainer_count_end(trainer);
    free(trainer->slots);
    free(trainer->settings);
}

void gw_train(const gw_workplace *workplace, const gw_engagement *engagement) {
    gw_error error;
    gw_trainer trainer = {workplace, engagement, .device = workplace->device};
    run(&trainer, &error);
    bool has_failed =
        gw_engagement_resign(engagement, &error); /* first: tidying up may take a while */
    gw_log(has_failed ? GW_LOG_WARN : GW_LOG_INFO, "job=%s %s: %s",
           trainer.settings ? trainer.settings->name : "?", has_failed ? "failed" : "left",
           error.message);
    destroy(&trainer);
}
