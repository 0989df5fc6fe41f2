/* Hugging Face GPT-2 directories: config.json and model.safetensors. */
#pragma once

#include "common/base/file_set.h"
#include "common/formats/safetensors.h"
#include "worker/model/replica.h"

typedef struct gw_pretrained {
    gw_model_shape shape;
    bool has_dropout;
    gw_file_set files; /* all that is read of the directory */
    gw_path weights_path;
    void *config; /* JSON, which goes into the output; NULL for a new model */
    gw_mapped_file file;
    gw_safetensors weights;
} gw_pretrained;

/* Refuses, by name, any option that we do not implement. Close it even after a failure. */
gw_status gw_pretrained_open(gw_pretrained *model, const char *directory, gw_error *error);
void gw_pretrained_close(gw_pretrained *model);

/* That the file holds exactly these tensors, in these shapes. */
gw_status gw_pretrained_check(const gw_pretrained *model, const gw_parameters *parameters,
                              gw_error *error);
gw_status gw_pretrained_read(const gw_pretrained *model, const gw_parameter *tensor, float *out,
                             gw_error *error);

/* Writes the config for a model that began as `origin`. */
gw_status gw_pretrained_write_config(const gw_pretrained *origin, const gw_model_shape *shape,
                                     FILE *file, gw_error *error);

#define GW_CONFIG_FILE "config.json"
#define GW_WEIGHTS_FILE "model.safetensors"
