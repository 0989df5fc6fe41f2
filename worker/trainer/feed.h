/* Brings batches from the loader to the device, one ahead, through two pinned buffers.
 * Driven by the device's thread; uses its fences 0 and 1. */
#pragma once

#include <stdatomic.h>

#include "worker/backend/device.h"
#include "worker/data/loader.h"

typedef struct gw_feed {
    gw_device *device;
    gw_sampler sampler; /* the loader's thread moves through it */
    gw_loader *loader;
    int64_t timeout_ms;
    const _Atomic uint64_t *progress; /* while this rises, a batch may take any time */
    uint32_t *pinned[2], *on_device[2];
    gw_batch batches[2];
    uint64_t uploaded, taken;
} gw_feed;

/* `*feed` must stay where it is, and be freed even after a failure. */
gw_status gw_feed_init(gw_feed *feed, gw_device *device, const gw_sampler *sampler,
                       uint32_t prefetch, int64_t timeout_ms, const _Atomic uint64_t *progress,
                       gw_error *error);
void gw_feed_free(gw_feed *feed);

/* The next batch, with its tokens on the device. Queue all work on it before the next call. */
gw_status gw_feed_take(gw_feed *feed, const gw_batch **batch, gw_error *error);
