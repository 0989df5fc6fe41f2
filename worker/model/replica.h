/* A worker's whole copy of a model on its device: weights, optimizer state and gradients. */
#pragma once

#include "worker/backend/device.h"
#include "worker/model/parameters.h"

/* Each block is arranged as `parameters` says, in device memory. */
typedef struct gw_replica {
    gw_device *device;
    const gw_parameters *parameters;
    void *memory;
    float *weights, *first_moments, *second_moments;
    uint16_t *bf16_weights; /* NULL in fp32 */
    float *gradients[2];    /* the update reads the first; the second exists if asked for */
    double *square_sum;     /* of the gradient, before clipping */
    uint64_t *fingerprint;  /* where one is summed */
} gw_replica;

size_t gw_replica_bytes(gw_device *device, const gw_parameters *parameters, bool two_gradients);

/* Everything starts as 0. */
gw_status gw_replica_init(gw_replica *replica, gw_device *device, const gw_parameters *parameters,
                          bool two_gradients, gw_error *error);
void gw_replica_free(gw_replica *replica);

static inline const void *gw_replica_product_weights(const gw_replica *replica) {
    return replica->bf16_weights ? (const void *)replica->bf16_weights : replica->weights;
}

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

typedef struct gw_update {
    uint64_t step; /* from 1 */
    double learning_rate, beta1, beta2, epsilon, weight_decay, clip;
} gw_update;

/* Queue the two in this order: the first fills `square_sum`, and the second clips by it. */
void gw_replica_measure_gradient(gw_replica *replica);
void gw_replica_update(gw_replica *replica, const gw_update *update);
