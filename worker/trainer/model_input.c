/* The model that a job describes, or starts from. */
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
