/* A Hugging Face config.json, of one of our families. */
#pragma once

#include <stdio.h>

#include "common/base/reader.h"
#include "worker/model/parameters.h"

#define GW_CONFIG_FILE "config.json"

typedef struct gw_model_config {
    gw_model_shape shape;
    void *json; /* all of it, which goes into the output */
} gw_model_config;

/* These refuse, by name, any option that we do not implement. Free the result even after a failure.
 */
gw_status gw_model_config_parse(gw_piece json, gw_model_config *config, gw_error *error);
gw_status gw_model_config_read(const char *directory, gw_model_config *config, gw_error *error);
void gw_model_config_free(gw_model_config *config);

/* Writes the config of an fp32 model that began as `origin`, which is NULL for a new one. */
gw_status gw_model_config_write(const gw_model_config *origin, const gw_model_shape *shape,
                                FILE *file, gw_error *error);
