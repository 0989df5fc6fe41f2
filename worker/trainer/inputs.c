#include "worker/trainer/inputs.h"

gw_status gw_inputs_open_model(gw_inputs *inputs, const gw_settings *settings, gw_error *error) {
    gw_pretrained *origin = &inputs->origin;
    inputs->context = (uint32_t)settings->model.context;
    if (!settings->model.from.text[0]) {
        gw_model_shape shape = {.layers = (uint32_t)settings->model.layers,
                                .heads = (uint32_t)settings->model.heads,
                                .width = (uint32_t)settings->model.width,
                                .hidden_width = 4 * (uint32_t)settings->model.width,
                                .vocab = (uint32_t)settings->model.vocab,
                                .positions = inputs->context,
                                .norm_epsilon = 1e-5F};
        return gw_parameters_init(&inputs->parameters, &shape, error);
    }
    if (gw_pretrained_open(origin, settings->model.from.text, error) ||
        gw_parameters_init(&inputs->parameters, &origin->shape, error) ||
        gw_pretrained_check(origin, &inputs->parameters, error))
        return gw_settings_blame(settings, "model.from", error);
    if (inputs->context == 0)
        inputs->context = origin->shape.positions;
    if (inputs->context <= origin->shape.positions)
        return GW_OK;
    gw_error_set(error, GW_INVALID, "%u is more than the %u positions that the model has",
                 inputs->context, origin->shape.positions);
    return gw_settings_blame(settings, "model.context", error);
}

gw_status gw_inputs_open_data(gw_inputs *inputs, const gw_settings *settings, gw_error *error) {
    GW_TRY(gw_file_set_of_one(&inputs->training_files, settings->data.path.text, error));
    if (settings->data.validation.path.text[0])
        GW_TRY(gw_file_set_of_one(&inputs->validation_files, settings->data.validation.path.text,
                                  error));

    const gw_validation *held_out = &settings->data.validation;
    gw_corpus_request request = {.path = settings->data.path.text,
                                 .is_text = gw_settings_origin(settings, "data.format") != NULL,
                                 .to = 1 - held_out->fraction,
                                 .context = inputs->context,
                                 .vocab = inputs->parameters.shape.vocab};
    if (gw_corpus_open(&inputs->training, &request, &inputs->data_digest, error) != GW_OK)
        return gw_settings_blame(settings, "data.path", error);
    if (held_out->path.text[0])
        request.path = held_out->path.text;
    else if (held_out->fraction > 0)
        request.from = request.to;
    else
        return GW_OK;
    request.to = 1;
    if (gw_corpus_open(&inputs->validation, &request, &inputs->data_digest, error) != GW_OK)
        return gw_settings_blame(settings, "data.validation", error);
    return GW_OK;
}

void gw_inputs_close(gw_inputs *inputs) {
    gw_corpus_close(&inputs->training);
    gw_corpus_close(&inputs->validation);
    gw_file_set_free(&inputs->training_files);
    gw_file_set_free(&inputs->validation_files);
    gw_parameters_free(&inputs->parameters);
    gw_pretrained_close(&inputs->origin);
}

gw_patience gw_job_patience(const gw_settings *settings) {
    gw_patience patience = GW_PATIENCE_INIT;
    patience.still_ms = settings->exchange.timeout_ms;
    patience.least_bytes_per_second = settings->exchange.least_rate;
    return patience;
}
