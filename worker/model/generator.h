/* Runs a model over one sequence that grows, keeping each position's keys and values.
 * Driven by the device's thread. */
#pragma once

#include "worker/backend/device.h"
#include "worker/model/parameters.h"

typedef struct gw_generator gw_generator;

/* For up to `positions` tokens. `parameters`, and the weights as gw_pass has them, must outlive it.
 */
gw_status gw_generator_create(gw_device *device, const gw_parameters *parameters,
                              const float *weights, const void *product_weights, uint32_t positions,
                              gw_generator **generator, gw_error *error);
void gw_generator_destroy(gw_generator *generator);

/* Forgets the sequence. */
void gw_generator_reset(gw_generator *generator);

/* Adds tokens, for which there must be room, and waits for the logits [vocab] of what follows the
 * last. Both are in host memory. */
gw_status gw_generator_extend(gw_generator *generator, const uint32_t *tokens, uint32_t count,
                              float *logits, gw_error *error);
