/* One worker's part in one job of the built-in trainer. */
#pragma once

#include <stdatomic.h>

#include "common/artifact/artifact.h"
#include "worker/backend/device.h"
#include "worker/data/roots.h"
#include "worker/exchange/attach.h"
#include "worker/member/engagement.h"
#include "worker/trainer/metrics.h"

/* What a worker lends to each of its jobs. */
typedef struct gw_workplace {
    gw_device *device;
    gw_cache cache;
    const gw_roots *roots;
    gw_worker_metrics *metrics;
    _Atomic uint64_t *data_progress; /* rises while data is read for its digest */
} gw_workplace;

/* Loads, joins, and does its duties on the calling thread, until that engagement has ended. */
void gw_train(const gw_workplace *workplace, const gw_engagement *engagement);
