/* A model directory on a device of this machine, for the commands that only run it forward. */
#pragma once

#include "cli/command.h"
#include "worker/trainer/inputs.h"

/* From the command line; NULL or 0 for what was not given. */
typedef struct gw_local_options {
    const char *directory, *context, *device, *precision;
    const char *data, *format;
    uint64_t threads;
} gw_local_options;

// clang-format off
#define GW_LOCAL_MODEL_FLAGS(options)                                                              \
    {"MODEL_DIR", NULL, GW_FLAG_TEXT, &(options).directory, "a directory, or a name on the hub"},  \
    {"--context", "N", GW_FLAG_TEXT, &(options).context,                                           \
     "the most tokens that the model sees at once (default: its positions)"},                      \
    {"--device", "DEVICE", GW_FLAG_TEXT, &(options).device,                                        \
     "auto (the default), cpu, cuda or cuda:N"},                                                   \
    {"--threads", "N", GW_FLAG_COUNT, &(options).threads,                                          \
     "for computing on the CPU (default: the cores)", 1, 1024},                                    \
    {"--precision", "P", GW_FLAG_TEXT, &(options).precision,                                       \
     "of the matrix products: fp32 (the default) or bf16"}
// clang-format on

typedef struct gw_local_model {
    gw_inputs inputs;
    gw_path scratch; /* a directory with the tokens of a text; or empty */
    gw_device *device;
    float *weights; /* as gw_pass has them, once loaded */
    uint16_t *bf16_weights;
} gw_local_model;

/* Opens the directory, the data if there is any, and the device, as a job would; faults name the
 * flags. Close the model even after a failure. */
gw_status gw_local_model_open(gw_local_model *model, const gw_local_options *options,
                              gw_error *error);
void gw_local_model_close(gw_local_model *model);

/* Puts the weights on the device. */
gw_status gw_local_model_load(gw_local_model *model, gw_error *error);

static inline const void *gw_local_product_weights(const gw_local_model *model) {
    return model->bf16_weights ? (const void *)model->bf16_weights : model->weights;
}
