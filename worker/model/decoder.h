/* The forward and backward passes of every family, written once over the device's table. */
#pragma once

#include "worker/backend/device.h"
#include "worker/model/parameters.h"

/* Kernels count a pass's tokens in 32 bits. */
#define GW_PASS_TOKEN_LIMIT ((uint64_t)1 << 24)

/* Owns the activations. Driven by the device's thread. */
typedef struct gw_decoder gw_decoder;

/* What the forward pass leaves for the backward pass. The bits are the same either way, and passes
 * without gradients lose nothing by the second. The numbers are train.recompute's. */
typedef enum gw_keeping {
    GW_KEEP_ALL,
    GW_KEEP_INPUTS /* of the blocks, each of which runs again just before its backward pass */
} gw_keeping;

/* The device memory that a decoder takes for such passes, with what they borrow as they run. */
size_t gw_decoder_bytes(gw_device *device, const gw_model_shape *shape, uint32_t sequences,
                        uint32_t context, gw_keeping keeping);

/* For passes of up to `rows` tokens. `parameters` must outlive it. */
gw_status gw_decoder_create(gw_device *device, const gw_parameters *parameters, size_t rows,
                            gw_keeping keeping, gw_decoder **decoder, gw_error *error);
void gw_decoder_destroy(gw_decoder *decoder);

/* Pointers are to device memory, and the blocks are arranged as gw_parameters says. */
typedef struct gw_pass {
    gw_tokens tokens;
    const float *weights;
    const void *product_weights; /* the same, in the device's precision */
    double *loss_sum;            /* over the tokens; added to */

    /* A model with experts adds its load-balancing loss, times the pass's tokens, to `*aux_sum`
     * unless that is NULL. The gradient is that of the losses' sum, with this one times
     * `aux_weight`. */
    double *aux_sum;
    float aux_weight;

    float *gradients; /* NULL for a forward pass alone */
    float gradient_scale;
    bool accumulate; /* add to what `gradients` holds */

    /* Only a pass with gradients has dropout. Its masks follow from the job's seed, and from where
     * the first sequence stands in the job's stream of samples. */
    uint64_t seed, first_sample;

    /* Called as the work for each tensor's gradient has been queued, the last tensor first. */
    void (*gradient_ready)(void *context, uint32_t tensor);
    void (*block_done)(void *context); /* likewise, for each block of the forward pass */
    void *context;
} gw_pass;

/* With experts, this waits for the device once in each block. A fault stays for the next wait. */
void gw_decoder_run(gw_decoder *decoder, const gw_pass *pass);
