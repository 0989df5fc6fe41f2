/* The inside of a trainer, which is a client of the runtime. trainer.c sets it up and does the
 * runtime's work, with steps.c for steps and validations. uploaded_inputs.c fetches its inputs,
 * data_digest.c identifies its data, and metrics.c keeps the worker's figures. */
#pragma once

#include "common/settings/setting_list.h"
#include "worker/data/verifier.h"
#include "worker/model/decoder.h"
#include "worker/runtime/runtime.h"
#include "worker/trainer/feed.h"
#include "worker/trainer/identity.h"
#include "worker/trainer/saver.h"
#include "worker/trainer/trainer.h"
#include "worker/trainer/weights.h"

/* Of the last time that this worker computed a slot. */
typedef struct gw_slot_loss {
    double loss, aux_loss;
    bool is_new; /* the slot has just been computed, and its losses are still on the device */
} gw_slot_loss;

typedef struct gw_trainer {
    const gw_worker_resources *resources;
    const gw_assignment *assignment;
    gw_settings *settings; /* with train.slots decided, and the paths as they are here */
    gw_transfer *uploaded_inputs[GW_INPUT_LIMIT];
    gw_device *device;
    gw_inputs inputs;
    gw_verifier verifier;
    int64_t data_notice_ms; /* when to say that the data is still being read; or GW_NEVER */
    gw_checkpoint identity;
    gw_runtime runtime;
    gw_saver saver;

    gw_replica replica;
    bool is_pristine; /* the replica is still as model.from gave it */
    gw_decoder *decoder;

    gw_feed feed;
    gw_sampler sampler; /* says which pass the feed's next batches are for */
    uint32_t *slots;    /* that the sampler points to */

    gw_slot_loss *slot_losses; /* [slot] */
    double *loss_sums; /* [turn][2], on the device: the tokens' losses, and the auxiliary one */
    double *readings;  /* pinned: the same, and last the gradient's square sum */
    gw_exchange *exchange;
    float *pushed;   /* the block of gradients that the running pass fills */
    int64_t data_us; /* that the present step has waited for data */
    uint64_t tokens; /* of this worker's slots in the last step */
} gw_trainer;

gw_status gw_trainer_confine_paths(gw_trainer *trainer, gw_error *error);
gw_status gw_trainer_pull_inputs(gw_trainer *trainer, gw_error *error);

/* Starts the verifier, which may have to read all of the data. */
gw_status gw_trainer_digest_data(gw_trainer *trainer, gw_error *error);

/* Shows that a long piece of work does not hang. */
void gw_trainer_moved(void *trainer);

gw_status gw_trainer_step(gw_trainer *trainer, const gw_step *step, gw_error *error);
gw_status gw_trainer_validate(gw_trainer *trainer, const gw_step *step, gw_error *error);

/* Adds the last step's gradient norm to its metrics. The device must have finished that step. */
void gw_trainer_read_gradient_norm(gw_trainer *trainer);

/* These keep the worker's metrics: once the job has its memory, after each step, and once that
 * memory is freed. */
void gw_trainer_count_job(gw_trainer *trainer);
void gw_trainer_count_step(void *trainer, const Gw__Metrics *step);
void gw_trainer_count_end(gw_trainer *trainer);
