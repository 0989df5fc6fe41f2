#include "cli/model/local_model.h"

#include <string.h>

#include "cli/model/hub.h"
#include "cli/model/text_data.h"
#include "common/base/memory.h"
#include "common/base/thread.h"
#include "worker/backend/select.h"

static void replace(gw_error *error, const char *old, const char *with) {
    char *found = strstr(error->message, old);
    if (!found)
        return;
    gw_error rest;
    gw_format(rest.message, sizeof rest.message, "%s", found + strlen(old));
    *found = '\0';
    gw_append(error->message, sizeof error->message, "%s%s", with, rest.message);
}

/* The flags stand for a job's keys, so that files are read and refused exactly as for training. */
static gw_status open_inputs(gw_local_model *model, const gw_local_options *options,
                             gw_settings *settings, gw_error *error) {
    const struct {
        const char *key, *flag, *value;
    } rows[] = {{"model.from", "MODEL_DIR", options->directory},
                {"model.context", "--context", options->context},
                {"train.precision", "--precision", options->precision},
                {"data.path", "--data", options->data},
                {"data.format", "--format", options->format}};
    gw_inputs *inputs = &model->inputs;
    gw_settings_init(settings);
    gw_status status = GW_OK;
    for (size_t i = 0; i < GW_COUNT(rows) && status == GW_OK; i++)
        if (rows[i].value)
            status =
                gw_settings_set(settings, rows[i].key, rows[i].value, rows[i].flag, ".", error);
    if (status == GW_OK)
        status = gw_hub_resolve(settings, error);
    if (status == GW_OK)
        status = gw_inputs_open_model(inputs, settings, error);
    if (status == GW_OK && options->data && !options->format && inputs->origin.has_tokenizer)
        status = gw_text_data_tokenize(settings, &model->scratch, error);
    if (status == GW_OK && options->data)
        status = gw_inputs_open_data(inputs, settings, error);
    for (size_t i = 0; i < GW_COUNT(rows) && status != GW_OK; i++) {
        char both[64];
        gw_format(both, sizeof both, "%s: %s", rows[i].flag, rows[i].key);
        replace(error, both, rows[i].flag);
        replace(error, rows[i].key, rows[i].flag);
    }
    return status;
}

gw_status gw_local_model_open(gw_local_model *model, const gw_local_options *options,
                              gw_error *error) {
    *model = (gw_local_model){0};
    gw_device_choice choice;
    gw_settings settings;
    GW_TRY(gw_device_choice_parse(options->device ? options->device : "auto", &choice, error));
    GW_TRY(open_inputs(model, options, &settings, error));
    GW_TRY(gw_device_open(choice, options->threads ? (uint32_t)options->threads : gw_usable_cores(),
                          &model->device, &(gw_device_survey){0}, error));
    model->device->precision = (gw_precision)settings.train.precision;
    return GW_OK;
}

void gw_local_model_close(gw_local_model *model) {
    if (model->device) {
        gw_device_release(model->device, model->weights);
        gw_device_release(model->device, model->bf16_weights);
        gw_device_destroy(model->device);
    }
    gw_inputs_close(&model->inputs);
    if (model->scratch.text[0])
        gw_directory_remove(model->scratch.text);
}

static gw_status load_tensor(gw_local_model *model, const gw_parameter *tensor, gw_error *error) {
    float *values;
    GW_TRY(GW_NEW(values, tensor->count, error));
    gw_status status = gw_pretrained_read(&model->inputs.origin, tensor, values, error);
    if (status == GW_OK) {
        model->device->table->upload(model->device, model->weights + tensor->offset, values,
                                     tensor->count * sizeof(float));
        status = gw_device_finish(model->device, error);
    }
    free(values);
    return status;
}

gw_status gw_local_model_load(gw_local_model *model, gw_error *error) {
    gw_device *device = model->device;
    const gw_parameters *parameters = &model->inputs.parameters;
    bool is_bf16 = device->precision == GW_BF16;
    size_t bytes = parameters->values * (sizeof(float) + is_bf16 * sizeof(uint16_t));
    uint64_t free_bytes = device->table->free_bytes(device);
    if (bytes > free_bytes)
        return gw_fail(error, GW_EXHAUSTED,
                       "the model does not fit on %s: its weights need %s, and %s is free",
                       device->kind, gw_bytes_text((double)bytes).text,
                       gw_bytes_text((double)free_bytes).text);
    model->weights = gw_device_allocate(device, parameters->values * sizeof(float));
    if (is_bf16)
        model->bf16_weights = gw_device_allocate(device, parameters->values * sizeof(uint16_t));
    GW_TRY(gw_device_finish(device, error));
    device->table->clear(device, model->weights, parameters->values * sizeof(float));
    for (uint32_t i = 0; i < parameters->tensor_count; i++)
        GW_TRY(load_tensor(model, &parameters->tensors[i], error));
    if (is_bf16)
        device->table->round_to_bf16(device, model->weights, parameters->values,
                                     model->bf16_weights);
    return gw_device_finish(device, error);
}
