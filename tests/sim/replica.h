/* What every simulated worker's program does with its replica, through the public API alone. */
#pragma once

#include <gradwire/elastic.h>

#include "tests/sim/node.h"

/* Each has the length of its header, the step as that header, and then its values. */
#define SIM_WEIGHTS_FILE "model.safetensors"
#define SIM_MOMENTS_FILE "optimizer.safetensors"

enum {
    SIM_STATE_FILES = 2
};

/* Gives the worker the job's first weights. */
void sim_replica_begin(sim_worker *worker, const sim_job *job);

/* Computes and pushes the worker's slots of a step, which takes time. */
gw_status sim_replica_compute(sim_worker *worker, gw_exchange *exchange, const gw_step *step,
                              gw_error *error);

/* Waits for the commit, and applies the averages. */
gw_status sim_replica_commit(sim_worker *worker, gw_exchange *exchange, const gw_step *step,
                             gw_error *error);

/* Returns a slot's validation loss. */
double sim_replica_validate(const sim_worker *worker, uint32_t slot, uint64_t *weight);

/* The files and their bytes are one block, for free(). */
gw_file *sim_replica_save(const sim_worker *worker);
void sim_replica_load(sim_worker *worker, gw_piece weights, gw_piece moments);

/* Returns the step that the files are of. */
uint64_t sim_replica_read(const sim_model *model, gw_piece weights, gw_piece moments,
                          float *replica);
