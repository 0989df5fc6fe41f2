/* One worker's part in one job of the built-in trainer. */
#pragma once

#include "common/settings/settings.h"
#include "worker/backend/device.h"
#include "worker/exchange/attach.h"

typedef struct gw_assignment {
    uint64_t job_id;
    gw_settings settings; /* with train.slots decided */
    gw_path output;
} gw_assignment;

/* What a worker lends to each of its jobs. */
typedef struct gw_workplace {
    gw_device *device;
    gw_loop *loop;
    gw_session *session;
    bool insecure;
} gw_workplace;

/* Loads, joins, trains and finishes, on the calling thread. */
gw_status gw_train(const gw_workplace *workplace, const gw_assignment *assignment, gw_error *error);
