/* One worker's part in one job of the built-in trainer. */
#pragma once

#include <stdatomic.h>

#include "common/artifact/artifact.h"
#include "worker/backend/device.h"
#include "worker/data/roots.h"
#include "worker/runtime/assignment.h"
#include "worker/trainer/metrics.h"

/* What a worker lends to each of its jobs. */
typedef struct gw_worker_resources {
    gw_device *device;
    gw_cache cache;
    const gw_roots *roots;
    gw_worker_metrics *metrics;
    _Atomic uint64_t *data_progress; /* rises while data is read for its digest */
} gw_worker_resources;

/* Loads the job's inputs, joins it, and works on the calling thread until the assignment ends.
 * Fails only if the device is broken for good. */
gw_status gw_train(const gw_worker_resources *resources, const gw_assignment *assignment,
                   gw_error *device_fault);
