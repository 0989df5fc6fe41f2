/* Choosing the next token from a model's logits. */
#pragma once

#include "common/base/error.h"
#include "common/base/numbers.h"

typedef struct gw_sampler {
    double temperature; /* 0 takes the likeliest token */
    uint64_t top_k;     /* 0 for all; tokens that tie with the last of them stay too */
    uint64_t seed;
} gw_sampler;

/* `draw` numbers the choice. `scratch` has room for `vocab` values. */
gw_status gw_sampler_choose(const gw_sampler *sampler, uint64_t draw, const float *logits,
                            uint32_t vocab, float *scratch, uint32_t *token, gw_error *error);
