/* The inside of a trainer: trainer.c sets it up, supplies.c fetches its inputs, data_digest.c
 * identifies its data, steps.c runs its steps and orders.c what comes between plans, sharing.c
 * brings it a replica, and reports.c and metrics.c tell how it goes. */
#pragma once

#include "common/artifact/transfer.h"
#include "common/settings/setting_list.h"
#include "worker/data/verifier.h"
#include "worker/member/custody.h"
#include "worker/model/decoder.h"
#include "worker/trainer/feed.h"
#include "worker/trainer/identity.h"
#include "worker/trainer/saver.h"
#include "worker/trainer/trainer.h"
#include "worker/trainer/weights.h"

#define GW_PACE_STEPS 32

/* Where a step's time went. */
typedef struct gw_step_times {
    int64_t data_us, exchange_us, optimizer_us, checkpoint_us;
    int64_t began_us, ended_us; /* the rest is compute */
} gw_step_times;

static inline int64_t gw_step_compute_us(const gw_step_times *times) {
    return times->ended_us - times->began_us - times->data_us - times->exchange_us -
           times->optimizer_us - times->checkpoint_us;
}

typedef struct gw_applied_step {
    uint64_t step; /* 0 if the replica has had none here */
    double loss, aux_loss;
    gw_step_times times;
} gw_applied_step;

typedef struct gw_trainer {
    const gw_workplace *workplace;
    const gw_engagement *engagement;
    gw_settings *settings; /* with train.slots decided, and the paths as they are here */
    gw_transfer *supplies[GW_INPUT_LIMIT];
    gw_device *device;
    gw_inputs inputs;
    gw_verifier verifier;
    int64_t data_notice_ms; /* when to say that the data is still being read; or GW_NEVER */
    gw_itinerary itinerary; /* only for its shares: the feed has its own copy */
    uint32_t *slots;        /* that the itinerary points to */
    gw_replica replica;
    gw_decoder *decoder;
    gw_feed feed; /* empty whenever its next batch may not be the one that is wanted */
    gw_exchange *exchange;

    gw_checkpoint identity;
    uint64_t step, loaded_step; /* the replica's: now, and when it came here */
    bool is_pristine;           /* it is still as model.from gave it */
    gw_saver *saver;            /* once it has led, or been told to save */

    /* A replica that was pulled or is offered, for other workers to pull until the next step. */
    gw_custody custody;
    gw_snapshot offered;
    gw_memory_file offered_files[2];

    double *loss_sums; /* [turn][2], on the device: the tokens' losses, and the auxiliary one */
    double *readings;  /* pinned: the same, and last the gradient's square sum */
    float *pushed;     /* the block of gradients that the running pass fills */

    gw_step_times times;
    gw_applied_step last;
    int64_t step_ends_us[GW_PACE_STEPS];
} gw_trainer;

gw_status gw_trainer_confine_paths(gw_trainer *trainer, gw_error *error);
gw_status gw_trainer_pull_inputs(gw_trainer *trainer, gw_error *error);

/* Starts the verifier, which may have to read all of the data. */
gw_status gw_trainer_digest_data(gw_trainer *trainer, gw_error *error);

/* Shows that a long piece of work does not hang. */
void gw_trainer_moved(void *trainer);

/* The two kinds of duty. A step includes the validation that follows it. */
gw_status gw_trainer_step(gw_trainer *trainer, const gw_step *step, gw_error *error);
gw_status gw_trainer_obey(gw_trainer *trainer, const Gw__Order *order, gw_error *error);

gw_status gw_trainer_validate(gw_trainer *trainer, const uint32_t *slots, size_t count,
                              gw_error *error);

gw_status gw_trainer_load_pulled(gw_trainer *trainer, gw_error *error);
gw_status gw_trainer_fetch(gw_trainer *trainer, const char *name, gw_error *error);
void gw_trainer_offer(gw_trainer *trainer, const char *name); /* a failure becomes a notice */
void gw_trainer_stop_sharing(gw_trainer *trainer);

static inline double *gw_trainer_square_sum(const gw_trainer *trainer) {
    return &trainer->readings[2 * (size_t)trainer->itinerary.job_slots];
}

/* Of `last`, if there is one. The device must have finished it. */
void gw_trainer_report_step(gw_trainer *trainer);

/* For the worker's metrics: once the job has its memory, after `last`, and once that is freed. */
void gw_trainer_count_job(gw_trainer *trainer);
void gw_trainer_count_step(gw_trainer *trainer, uint64_t tokens);
void gw_trainer_count_end(gw_trainer *trainer);

/* From `readings`. */
void gw_trainer_report_validation(gw_trainer *trainer, uint64_t step);
