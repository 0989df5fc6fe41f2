#include "worker/trainer/feed.h"

#include <string.h>

#include "common/base/text.h"

static gw_status read_next(void *sampler, gw_batch *batch, gw_error *error) {
    return gw_sampler_next(sampler, batch, error);
}

static size_t tokens_in(const gw_feed *feed, uint32_t sequences) {
    return (size_t)sequences * (feed->sampler.training->context + 1);
}

gw_status gw_feed_init(gw_feed *feed, gw_device *device, const gw_sampler *sampler,
                       uint32_t prefetch, int64_t timeout_ms, const _Atomic uint64_t *progress,
                       gw_error *error) {
    *feed = (gw_feed){device, *sampler, .timeout_ms = timeout_ms, .progress = progress};
    size_t tokens = tokens_in(feed, sampler->micro_batch);
    for (int i = 0; i < 2; i++) {
        GW_TRY(gw_pool_allocate(device->pinned_memory, tokens * sizeof(uint32_t), NULL,
                                (void **)&feed->pinned[i], error));
        GW_TRY(gw_pool_allocate(device->memory, tokens * sizeof(uint32_t), device->stream,
                                (void **)&feed->on_device[i], error));
    }
    return gw_loader_create((gw_loader_source){read_next, &feed->sampler, tokens}, prefetch,
                            &feed->loader, error);
}

void gw_feed_free(gw_feed *feed) {
    gw_error error;
    gw_loader_destroy(feed->loader);
    for (int i = 0; feed->device && i < 2; i++) {
        GW_ASSERT(gw_pool_release(feed->device->pinned_memory, feed->pinned[i],
                                  feed->device->stream, &error) == GW_OK);
        gw_device_release(feed->device, feed->on_device[i]);
    }
    *feed = (gw_feed){0};
}

/* The fence is that of the upload two batches ago, so the device has long since passed it unless
 * the host is a whole pass ahead. */
static gw_status upload(gw_feed *feed, const gw_batch *batch, gw_error *error) {
    gw_device *device = feed->device;
    unsigned side = feed->uploaded % 2;
    size_t bytes = tokens_in(feed, batch->sequences) * sizeof(uint32_t);
    if (feed->uploaded++ >= 2)
        GW_TRY(device->table->await_fence(device, side, error));
    memcpy(feed->pinned[side], batch->tokens, bytes);
    device->table->upload(device, feed->on_device[side], feed->pinned[side], bytes);
    device->table->set_fence(device, side);
    feed->batches[side] = *batch;
    feed->batches[side].tokens = feed->on_device[side];
    return GW_OK;
}

static gw_load await_batch(gw_feed *feed, const gw_batch **batch, gw_error *error) {
    for (;;) {
        uint64_t progress = *feed->progress;
        gw_load load = gw_loader_take(feed->loader, feed->timeout_ms, batch, error);
        if (load != GW_LOAD_PENDING || *feed->progress == progress)
            return load;
    }
}

gw_status gw_feed_take(gw_feed *feed, const gw_batch **out, gw_error *error) {
    const gw_batch *batch;
    if (feed->uploaded == feed->taken) {
        gw_load load = await_batch(feed, &batch, error);
        GW_ASSERT(load != GW_LOAD_END);
        if (load == GW_LOAD_FAILED)
            return gw_error_status(error);
        if (load == GW_LOAD_PENDING)
            return gw_fail(error, GW_TIMEOUT, "reading %s gave nothing for %s",
                           feed->sampler.training->path.text,
                           gw_duration_text((double)feed->timeout_ms / 1e3).text);
        GW_TRY(upload(feed, batch, error));
    }
    *out = &feed->batches[feed->taken++ % 2];
    /* A fault here comes again when that batch is wanted. */
    if (gw_loader_take(feed->loader, 0, &batch, error) == GW_LOAD_BATCH)
        return upload(feed, batch, error);
    return GW_OK;
}
