/* A worker's whole copy of a model on its device: weights, optimizer state and gradients. */
#pragma once

#include "worker/backend/device.h"
#include "worker/model/parameters.h"

typedef struct gw_replica_options {
    unsigned gradient_blocks; /* up to 2 */
    bool uses_muon;           /* for the blocks' matrices, which then have no second moments */

    /* It is the job's replica under local steps, and its first moments are the outer optimizer's.
     */
    bool is_outer;
} gw_replica_options;

/* Each block is arranged as `parameters` says, in device memory. */
typedef struct gw_replica {
    gw_device *device;
    const gw_parameters *parameters;
    gw_replica_options options;
    void *memory, *scratch; /* the latter is Muon's */
    float *weights, *first_moments, *second_moments;
    uint16_t *bf16_weights; /* NULL in fp32 */
    float *gradients[2];    /* the update reads the first */
    double *square_sum;     /* of the gradient, before clipping */
    uint64_t *fingerprint;  /* where one is summed */
} gw_replica;

size_t gw_replica_bytes(gw_device *device, const gw_parameters *parameters,
                        gw_replica_options options);

/* Everything starts as 0. */
gw_status gw_replica_init(gw_replica *replica, gw_device *device, const gw_parameters *parameters,
                          gw_replica_options options, gw_error *error);
void gw_replica_free(gw_replica *replica);

static inline const void *gw_replica_product_weights(const gw_replica *replica) {
    return replica->bf16_weights ? (const void *)replica->bf16_weights : replica->weights;
}

static inline bool gw_replica_uses_muon_for(const gw_replica *replica, uint32_t index) {
    return replica->options.uses_muon && gw_parameters_is_block_matrix(replica->parameters, index);
}

typedef enum gw_replica_block {
    GW_WEIGHTS,
    GW_FIRST_MOMENTS,
    GW_SECOND_MOMENTS
} gw_replica_block;

static inline float *gw_replica_values(const gw_replica *replica, gw_replica_block block) {
    return block == GW_WEIGHTS         ? replica->weights
           : block == GW_FIRST_MOMENTS ? replica->first_moments
                                       : replica->second_moments;
}

typedef struct gw_stored_name {
    char text[sizeof((gw_parameter *)0)->name + 24];
} gw_stored_name;

/* What a tensor's part of a block is called in files. Returns false if it does not use the block.
 */
bool gw_replica_name(const gw_replica *replica, gw_replica_block block, uint32_t tensor,
                     gw_stored_name *name);

/* Between one tensor and host memory: writing to the weights or a block of moments, and reading
 * the weights. Both wait for the device. */
gw_status gw_replica_write(gw_replica *replica, float *block, uint32_t tensor, const void *values,
                           gw_error *error);
gw_status gw_replica_read(const gw_replica *replica, uint32_t tensor, float *values,
                          gw_error *error);

void gw_replica_clear_moments(gw_replica *replica);

/* Equal for replicas of one precision whose tensors have the same bits, on any backend, and never
 * 0. It covers the weights and their bf16 copy, but no gap. Waits for the device. */
gw_status gw_replica_fingerprint(gw_replica *replica, bool with_moments, uint64_t *fingerprint,
                                 gw_error *error);
