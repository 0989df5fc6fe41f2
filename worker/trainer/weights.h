/* A replica's weights on their way in and out, one tensor at a time through host memory. */
#pragma once

#include "common/wire/protocol.h"
#include "worker/trainer/inputs.h"

#define GW_FINAL_DIRECTORY "final"

/* From model.from, or drawn from the seed. `*digest` lets workers compare what they read. */
gw_status gw_weights_load(gw_replica *replica, const gw_inputs *inputs, uint64_t seed,
                          uint64_t *digest, gw_error *error);

/* Gives the SHA-256 of the tensors' bytes in their order. Unless `output` is NULL it also writes
 * the model to final/ there, which appears whole and durable or not at all. */
gw_status gw_weights_finish(const gw_replica *replica, const gw_inputs *inputs, const char *output,
                            char digest[GW_SHA256_TEXT_BYTES], gw_error *error);

/* Creates `output`, and refuses one that already has a model, before any work is spent. */
gw_status gw_output_prepare(const char *output, gw_error *error);
