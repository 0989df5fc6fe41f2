/* The model that a job describes, or starts from. */
#include "common/formats/checkpoint.h"
#include "worker/trainer/inputs.h"

static gw_model_shape new_shape(const gw_settings *settings) {
    gw_model_shape shape = {.family = (gw_family)settings->model.family,
                            .layers = (uint32_t)settings->model.layers,
                            .heads = (uint32_t)settings->model.heads,
                            .width = (uint32_t)settings->model.width,
                            .hidden_width = (uint32_t)settings->model.hidden_width,
                            .vocab = (uint32_t)settings->model.vocab,
                            .positions = (uint32_t)settings->model.context,
                            .norm_epsilon = 1e-5F};
    /* A gated MLP has three matrices, which at 8/3 of the width hold as much as GPT-2's two. */
    if (shape.hidden_width == 0)
        shape.hidden_width = shape.family == GW_FAMILY_GPT2
                                 ? 4 * shape.width
                                 : GW_ROUND_UP(GW_DIVIDE_UP(8 * shape.width, 3), 32);
    if (shape.family == GW_FAMILY_GPT2)
        return shape;
    shape.kv_heads = settings->model.kv_heads ? (uint32_t)settings->model.kv_heads : shape.heads;
    shape.head_width = settings->model.head_width ? (uint32_t)settings->model.head_width
                                                  : shape.width / shape.heads;
    shape.window = (uint32_t)settings->model.window;
    shape.has_own_head = !settings->model.tied;
    shape.rope_theta = settings->model.rope_theta;
    if (shape.family == GW_FAMILY_MIXTRAL) {
        shape.experts = (uint32_t)settings->model.experts;
        shape.experts_per_token = (uint32_t)settings->model.experts_per_token;
    }
    return shape;
}

/* model.dropout stands for every rate that the family has. */
static gw_status list_parameters(gw_inputs *inputs, gw_model_shape shape,
                                 const gw_settings *settings, gw_error *error) {
    double rate = settings->model.dropout, others = shape.family == GW_FAMILY_GPT2 ? rate : 0;
    if (gw_settings_origin(settings, "model.dropout"))
        shape.dropout = (gw_dropout_rates){rate, others, others};
    return gw_parameters_init(&inputs->parameters, &shape, error);
}

static gw_status check_context(const gw_model_config *config, uint32_t context, gw_error *error) {
    if (context > config->shape.positions)
        return gw_fail(error, GW_INVALID, "%u is more than the %u positions that the model has",
                       context, config->shape.positions);
    return GW_OK;
}

static gw_status check_links(const gw_roots *roots, const char *directory, gw_error *error) {
    gw_path templates;
    GW_TRY(gw_roots_check_entries(roots, directory, error));
    GW_TRY(gw_path_join(&templates, directory, GW_TEMPLATES_DIRECTORY, error));
    return gw_path_exists(templates.text) ? gw_roots_check_entries(roots, templates.text, error)
                                          : GW_OK;
}

gw_status gw_inputs_open_model(gw_inputs *inputs, const gw_settings *settings, gw_error *error) {
    gw_pretrained *origin = &inputs->origin;
    inputs->context = (uint32_t)settings->model.context;
    if (!settings->model.from.text[0])
        return list_parameters(inputs, new_shape(settings), settings, error);
    if (check_links(inputs->model_roots, settings->model.from.text, error) ||
        gw_pretrained_open(origin, settings->model.from.text, error) ||
        list_parameters(inputs, origin->shape, settings, error) ||
        gw_pretrained_check(origin, &inputs->parameters, error))
        return gw_settings_prefix_origin(settings, "model.from", error);
    if (gw_settings_origin(settings, "model.family") &&
        settings->model.family != origin->shape.family) {
        gw_error_set(error, GW_INVALID, "model.from is a model of another family");
        return gw_settings_prefix_origin(settings, "model.family", error);
    }
    if (inputs->context == 0)
        inputs->context = GW_MIN(origin->shape.positions, 1U << 20); /* the key's limit */
    if (check_context(origin->config, inputs->context, error) != GW_OK)
        return gw_settings_prefix_origin(settings, "model.context", error);
    return GW_OK;
}
