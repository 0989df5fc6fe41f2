/* The inside of a trainer: trainer.c sets it up, supplies.c fetches its inputs, resume.c its
 * checkpoint, steps.c runs it, and reports.c tells the coordinator how it goes. */
#pragma once

#include "common/artifact/transfer.h"
#include "common/settings/setting_list.h"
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

typedef struct gw_trainer {
    const gw_workplace *workplace;
    const Gw__Assignment *assignment;
    gw_settings *settings; /* with train.slots decided, and the paths as they are here */
    gw_transfer *supplies[GW_INPUT_LIMIT];
    gw_device *device;
    gw_inputs inputs;
    gw_itinerary itinerary; /* only for its shares: the feed has its own copy */
    gw_replica replica;
    gw_decoder *decoder;
    gw_feed feed;
    gw_exchange *exchange;

    gw_checkpoint identity;
    uint64_t resumed_step;
    char resumed_name[GW_ARTIFACT_NAME_BYTES];
    gw_transfer *resumed; /* until the other workers have it too */
    gw_saver *saver;      /* the leader's */

    double *loss_sums; /* [turn][2], on the device: the tokens' losses, and the auxiliary one */
    double *readings;  /* pinned: the same, and then the gradient's square sum */
    float *pushed;     /* the block of gradients that the running pass fills */

    gw_step_times times;
    int64_t step_ends_us[GW_PACE_STEPS];
} gw_trainer;

gw_status gw_trainer_pull_inputs(gw_trainer *trainer, gw_error *error);

/* Restores the replica and sets `resumed_step`, if the job has a whole checkpoint. */
gw_status gw_trainer_resume(gw_trainer *trainer, gw_error *error);
void gw_trainer_drop_resumed(gw_trainer *trainer);

/* Gives a transfer up when the job ends. */
gw_watcher gw_trainer_watcher(gw_trainer *trainer);

/* All steps, with their validations. */
gw_status gw_trainer_run_steps(gw_trainer *trainer, gw_error *error);

/* The worker with slot 0 speaks for the job, and writes its output. */
static inline bool gw_trainer_leads(const gw_trainer *trainer) {
    return trainer->itinerary.slots[0] == 0;
}

void gw_trainer_report_step(gw_trainer *trainer, uint64_t step, double loss, double gradient_norm);

/* Any thread may. `unsaved_step` is 0 unless it is about a checkpoint that failed. */
void gw_trainer_notice(gw_trainer *trainer, uint64_t unsaved_step, const char *format, ...)
    GW_PRINTF(3);

/* From `readings`. */
void gw_trainer_report_validation(gw_trainer *trainer, uint64_t step);
void gw_trainer_report_finished(gw_trainer *trainer, const char *digest);

/* The coordinator ignores it if the job had already ended. */
void gw_trainer_report_failure(gw_trainer *trainer, const gw_error *why);
