/* What a job's settings, model and data come to for one worker. */
#pragma once

#include "worker/model/decoder.h"
#include "worker/model/replica.h"
#include "worker/trainer/inputs.h"

typedef struct gw_demands {
    uint64_t steps;   /* 0 if train.epochs decides them, and the data is not open */
    uint64_t samples; /* where the stream ends, for train.epochs; or 0 */
    uint32_t micro_batch;
    gw_keeping keeping;
    gw_replica_options replica, local_replica; /* the latter only with local steps */

    /* On the device, in its present precision. The first includes the second. */
    size_t replica_bytes, local_bytes, pass_bytes;
} gw_demands;

gw_status gw_demands_work_out(const gw_settings *settings, uint64_t slots, const gw_inputs *inputs,
                              gw_device *device, gw_demands *demands, gw_error *error);

/* Fails with what the job needs, and with the settings that would make it fit. */
gw_status gw_demands_refuse(const gw_demands *demands, const gw_inputs *inputs, gw_device *device,
                            uint64_t free_bytes, gw_error *error);
