/* Hugging Face model directories: a config, weights, and the files that go along with them. */
#pragma once

#include "worker/huggingface/model_config.h"
#include "worker/huggingface/weight_files.h"
#include "worker/model/replica.h"

typedef struct gw_pretrained {
    gw_model_config *config; /* NULL for a new model */
    gw_model_shape shape;
    bool has_tokenizer;
    gw_file_set files;      /* all that a job needs of the directory, the companions too */
    gw_file_set companions; /* the tokenizer's and generation's files, which go into the output */
    gw_weight_files weights;
} gw_pretrained;

/* Refuses, by name, any option that we do not implement. Close it even after a failure. */
gw_status gw_pretrained_open(gw_pretrained *model, const char *directory, gw_error *error);
void gw_pretrained_close(gw_pretrained *model);

/* That the files hold exactly these tensors, in these shapes and in types that we read. */
gw_status gw_pretrained_check(const gw_pretrained *model, const gw_parameters *parameters,
                              gw_error *error);
gw_status gw_pretrained_read(const gw_pretrained *model, const gw_parameter *tensor, float *out,
                             gw_error *error);

/* Sets is_end[token], of [vocab], for each token that ends a generated text. */
gw_status gw_pretrained_mark_ends(const gw_pretrained *model, bool *is_end, gw_error *error);

/* Writes the config for a model that began as `origin`. */
gw_status gw_pretrained_write_config(const gw_pretrained *origin, const gw_model_shape *shape,
                                     FILE *file, gw_error *error);
