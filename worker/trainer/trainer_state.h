/* The inside of a trainer, which is a client of the runtime. trainer.c sets it up and does the
 * runtime's work, with steps.c for steps and validations, rounds.c for local steps, and passes.c
 * for what those share. uploaded_inputs.c fetches its inputs, data_digest.c identifies its data,
 * and metrics.c keeps the worker's figures. */
#pragma once

#include "common/base/trace.h"
#include "common/settings/setting_list.h"
#include "worker/data/verifier.h"
#include "worker/model/decoder.h"
#include "worker/model/optimizer.h"
#include "worker/runtime/runtime.h"
#include "worker/trainer/feed.h"
#include "worker/trainer/identity.h"
#include "worker/trainer/local_slot.h"
#include "worker/trainer/manifest.h"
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
    bool is_pristine;    /* the replica is still as model.from gave it */
    gw_local_slot local; /* only with local steps */
    gw_trainer_manifest manifest;
    gw_decoder *decoder;

    gw_feed feed;
    gw_sampler sampler; /* says which pass the feed's next batches are for */
    uint32_t *slots;    /* that the sampler points to */

    gw_slot_loss *slot_losses; /* [slot] */
    double *loss_sums; /* [turn][2], on the device: the tokens' losses, and the auxiliary one */
    double *readings;  /* pinned: the same, and last the gradient's square sum */
    gw_exchange *exchange;
    float *pushed;          /* the block of gradients that the running pass fills */
    int64_t data_us;        /* that the present step has waited for data */
    uint64_t steps, tokens; /* in the last round, and of this worker's slots in it */
} gw_trainer;

gw_status gw_trainer_confine_paths(gw_trainer *trainer, gw_error *error);
gw_status gw_trainer_pull_inputs(gw_trainer *trainer, gw_error *error);

/* Starts the verifier, which may have to read all of the data. */
gw_status gw_trainer_digest_data(gw_trainer *trainer, gw_error *error);

/* Shows that a long piece of work does not hang. */
void gw_trainer_moved(void *trainer);

/* GW_TRY, which also adds the call to the trace. */
#define GW_TRACED(name, call)                                                                      \
    do {                                                                                           \
        int64_t called_us = gw_trace_now_us();                                                     \
        GW_TRY(call);                                                                              \
        GW_TRACE(name, called_us);                                                                 \
    } while (0)

/* A slot's micro-batches of one step, which are the feed's next. The gradient is that of their mean
 * loss. Without `gradients`, they are the slot's share of the validation data instead. */
typedef struct gw_passes {
    const gw_replica *replica;
    uint64_t step;
    uint32_t slot;
    float *gradients;
    double
        *loss_sums; /* on the device: the tokens' losses and the auxiliary one are added to these */
    void (*gradient_ready)(void *trainer, uint32_t tensor); /* in the last pass; may be NULL */
} gw_passes;

gw_status gw_trainer_run_passes(gw_trainer *trainer, const gw_passes *work, gw_error *error);
uint64_t gw_trainer_slot_tokens(const gw_trainer *trainer, uint64_t step, uint32_t slot,
                                bool validation);
gw_status gw_trainer_start_feed(gw_trainer *trainer, const gw_sampler *position, gw_error *error);
gw_update gw_trainer_update_of(const gw_trainer *trainer, uint64_t step);

/* After the last pass, so that it vouches for the weights of all passes, and while the gradients
 * are still leaving. */
gw_status gw_trainer_give_fingerprint(gw_trainer *trainer, const gw_step *step, gw_error *error);

gw_status gw_trainer_round(gw_trainer *trainer, const gw_step *round, gw_error *error);
gw_status gw_trainer_step(gw_trainer *trainer, const gw_step *step, gw_error *error);
gw_status gw_trainer_validate(gw_trainer *trainer, const gw_step *step, gw_error *error);

/* Around the update. Only the worker with slot 0 waits for the norm, since it reports the step. The
 * update runs while the next step is being queued. */
void gw_trainer_measure_gradient(gw_trainer *trainer, gw_replica *replica);
gw_status gw_trainer_await_gradient_norm(gw_trainer *trainer, const gw_step *step, gw_error *error);

/* Adds the last step's gradient norm to its metrics. The device must have finished that step. */
void gw_trainer_read_gradient_norm(gw_trainer *trainer);

/* Fills in the trainer's part of the metrics of a step or a round that it has applied. */
void gw_trainer_measure(gw_trainer *trainer, const gw_step *step);

/* These keep the worker's metrics: once the job has its memory, after each step, and once that
 * memory is freed. */
void gw_trainer_count_job(gw_trainer *trainer);
void gw_trainer_count_step(void *trainer, const Gw__Metrics *step);
void gw_trainer_count_end(gw_trainer *trainer);
