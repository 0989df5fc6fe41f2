/* What a job reads from disk: its model's shape or starting weights, and its data. */
#pragma once

#include "common/settings/settings.h"
#include "worker/data/corpus.h"
#include "worker/data/roots.h"
#include "worker/huggingface/pretrained.h"

typedef struct gw_inputs {
    gw_pretrained origin; /* empty for a new model */
    gw_parameters parameters;
    uint32_t context;
    gw_corpus training, validation; /* the latter has no windows if there is none */
    gw_file_set training_files, validation_files;
    bool wants_digest;    /* only a worker has a use for the next */
    uint64_t data_digest; /* of a sample of the tokens */

    /* What each path's links must stay within; NULL where they may lead anywhere. */
    const gw_roots *model_roots, *training_roots, *validation_roots;
} gw_inputs;

/* In this order, from zeros. They find every fault that can be found before training, and name the
 * setting that leads to it. Close the inputs even after a failure. */
gw_status gw_inputs_open_model(gw_inputs *inputs, const gw_settings *settings, gw_error *error);
gw_status gw_inputs_open_data(gw_inputs *inputs, const gw_settings *settings, gw_error *error);
void gw_inputs_close(gw_inputs *inputs);
