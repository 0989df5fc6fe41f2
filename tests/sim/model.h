/* What a simulated job computes, and what an undisturbed run of it gives. */
#pragma once

#include <gradwire/gradwire.h>

#include "common/codec/codec.h"
#include "common/wire/protocol.h"

/* A replica is `values` weights and then as many moments. */
typedef struct sim_model {
    gw_codec codec;
    uint64_t seed, steps;
    uint32_t slots, tensor_count;
    uint64_t local_steps; /* unless 0, only the ends of rounds have a replica and a mean */
    uint64_t *sizes;      /* [tensor] */

    /* Filled in by sim_model_prepare. */
    size_t values, *offsets;
    gw_tensor *manifest;
    float *replicas, *means; /* after each commit from the start, and of each commit */
} sim_model;

/* The steps that are committed before and after that one. */
uint64_t sim_step_before(const sim_model *model, uint64_t step);
uint64_t sim_step_after(const sim_model *model, uint64_t step);

/* Runs the job in one loop, with none of the protocol: no chunks, no plans and no server's sum. */
void sim_model_prepare(sim_model *model);

const float *sim_model_replica(const sim_model *model, uint64_t step);
size_t sim_replica_bytes(const sim_model *model);
bool sim_model_is_replica(const sim_model *model, const float *replica, uint64_t step);
bool sim_model_is_mean(const sim_model *model, const float *mean, uint64_t step);

/* Over all slots, with the undisturbed weights after `replica_step`. */
double sim_model_loss(const sim_model *model, uint64_t replica_step, uint64_t step);

/* Pure functions. The weight of a slot but the first may be 0. */
uint64_t sim_slot_weight(const sim_model *model, uint64_t step, uint32_t slot);
double sim_slot_loss(const float *replica, uint32_t slot);
void sim_slot_gradient(const sim_model *model, const float *replica, uint64_t step, uint32_t slot,
                       uint32_t tensor, float *gradient);
void sim_replica_update(const sim_model *model, float *replica, const float *mean);

uint64_t sim_replica_fingerprint(const sim_model *model, const float *replica, bool has_moments);
gw_sha256_text sim_replica_digest(const sim_model *model, const float *replica);
