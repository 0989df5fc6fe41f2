/* The inside of a trainer: trainer.c sets it up, supplies.c fetches its inputs, steps.c runs it,
 * and reports.c tells the coordinator how it goes. */
#pragma once

#include "common/artifact/transfer.h"
#include "common/settings/setting_list.h"
#include "worker/model/decoder.h"
#include "worker/trainer/feed.h"
#include "worker/trainer/trainer.h"
#include "worker/trainer/weights.h"

#define GW_PACE_STEPS 32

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

    double *loss_sums; /* [turn], on the device */
    double *readings;  /* pinned: the same, and then the gradient's square sum */
    float *pushed;     /* the block of gradients that the running pass fills */

    int64_t step_ends_us[GW_PACE_STEPS], reported_us;
} gw_trainer;

gw_status gw_trainer_pull_inputs(gw_trainer *trainer, gw_error *error);

/* Gives a transfer up when the job ends. */
gw_watcher gw_trainer_watcher(gw_trainer *trainer);

/* All steps, with their validations. */
gw_status gw_trainer_run_steps(gw_trainer *trainer, gw_error *error);

/* The worker with slot 0 speaks for the job, and writes its output. */
static inline bool gw_trainer_leads(const gw_trainer *trainer) {
    return trainer->itinerary.slots[0] == 0;
}

/* Notes that a step has ended, and says whether to report it. */
bool gw_trainer_step_ended(gw_trainer *trainer, uint64_t step);
void gw_trainer_report_step(gw_trainer *trainer, uint64_t step, double loss, double gradient_norm);

/* From `readings`. */
void gw_trainer_report_validation(gw_trainer *trainer, uint64_t step);
void gw_trainer_report_finished(gw_trainer *trainer, const char *digest);

/* The coordinator ignores it if the job had already ended. */
void gw_trainer_report_failure(gw_trainer *trainer, const gw_error *why);
