/* Updates a replica by its gradients: with AdamW, with Muon for the blocks' matrices, or with the
 * outer optimizer of local steps. Everything here is only queued on the replica's device. */
#pragma once

#include "worker/model/replica.h"

typedef struct gw_update {
    uint64_t step; /* from 1 */
    double learning_rate, beta1, beta2, epsilon, weight_decay, clip;

    /* The replica is one slot's own, so its bits need not be those of other kinds of device. Muon
     * then uses the device's fastest products. */
    bool is_local;

    /* Unless NULL, this hears of each span once its update is queued, from the last to the first.
     */
    void (*updated)(void *context, gw_parameter_span span);
    void *context;
} gw_update;

/* Queue the two in this order: the first fills `square_sum`, and the second clips by it. */
void gw_replica_measure_gradient(gw_replica *replica);
void gw_replica_update(gw_replica *replica, const gw_update *update);

/* Makes `local` a copy of the outer replica, with first moments of 0. */
void gw_replica_begin_round(gw_replica *local, const gw_replica *outer);

/* Replaces a span of the local gradients by how far the local weights have fallen. */
void gw_replica_measure_change(gw_replica *local, const gw_replica *outer, gw_parameter_span span);

/* Takes a step of SGD with Nesterov momentum. `means` has the slots' mean change as its gradients,
 * which this overwrites, and their mean second moments. */
void gw_replica_end_round(gw_replica *outer, const gw_replica *means, double learning_rate,
                          double momentum);
