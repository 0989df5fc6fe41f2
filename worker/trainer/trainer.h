/* One worker's part in one job of the built-in trainer. */
#pragma once

#include "common/artifact/artifact.h"
#include "worker/backend/device.h"
#include "worker/exchange/attach.h"
#include "worker/trainer/orders.h"

/* What a worker lends to each of its jobs. */
typedef struct gw_workplace {
    gw_device *device;
    gw_loop *loop;
    gw_session *session;
    gw_hub *hub;
    gw_cache cache;
    gw_orders *orders;
    bool insecure;
} gw_workplace;

/* Loads, joins, trains and finishes, on the calling thread. The coordinator hears how it ended. */
void gw_train(const gw_workplace *workplace, const Gw__Assignment *assignment);
