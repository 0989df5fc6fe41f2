/* What a job reads from disk: its model's shape or starting weights, and its data. */
#pragma once

#include "common/settings/settings.h"
#include "worker/data/corpus.h"
#include "worker/trainer/pretrained.h"

typedef struct gw_inputs {
    gw_pretrained origin; /* empty for a new model */
    gw_parameters parameters;
    uint32_t context;
    gw_corpus training, validation; /* the latter has no windows if there is none */
    uint64_t data_digest;
} gw_inputs;

/* Finds every fault that can be found before training, and names the setting that leads to it.
 * Close the inputs even after a failure. */
gw_status gw_inputs_open(gw_inputs *inputs, const gw_settings *settings, gw_error *error);
void gw_inputs_close(gw_inputs *inputs);
