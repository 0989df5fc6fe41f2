/* Choosing a device by name. */
#pragma once

#include "worker/backend/device.h"
#include "worker/backend/module.h"

#define GW_GPU_LIMIT 64

/* What a choice comes to on this machine. */
typedef struct gw_device_survey {
    int gpus;                   /* that it may use; 0 means the CPU */
    int ordinals[GW_GPU_LIMIT]; /* of those */
    char reason[400];           /* why, for the user */
} gw_device_survey;

/* Fails if the choice demands a GPU that is not there. */
gw_status gw_device_survey_machine(gw_device_choice choice, gw_device_survey *survey,
                                   gw_error *error);

/* `threads` is for the CPU. */
gw_status gw_device_open(gw_device_choice choice, uint32_t threads, gw_device **device,
                         gw_device_survey *survey, gw_error *error);
