#include "worker/data/loader.h"

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/thread.h"

struct gw_loader {
    gw_loader_source source;
    uint32_t depth;
    gw_batch *ring; /* depth + 1, since the taker holds one */
    uint32_t *tokens;
    gw_thread thread;

    gw_monitor monitor; /* guards the rest */
    uint64_t batches_read, batches_taken;
    bool exhausted, stopping;
    gw_error fault;
};

/* Called and returns with the lock held, but reads without it. */
static void read_one(gw_loader *loader) {
    gw_batch *batch = &loader->ring[loader->batches_read % (loader->depth + 1)];
    gw_error error;
    gw_monitor_leave(&loader->monitor);
    gw_status status = loader->source.next(loader->source.context, batch, &error);
    gw_monitor_enter(&loader->monitor);
    if (status != GW_OK)
        loader->fault = error;
    loader->exhausted = status != GW_OK || batch->sequences == 0;
    loader->batches_read += !loader->exhausted;
    gw_monitor_notify(&loader->monitor);
}

static uint64_t queued(const gw_loader *loader) {
    return loader->batches_read - loader->batches_taken;
}

static void *read_ahead(void *context) {
    gw_loader *loader = context;
    gw_monitor_enter(&loader->monitor);
    while (!loader->stopping && !loader->exhausted) {
        if (queued(loader) < loader->depth)
            read_one(loader);
        else
            gw_monitor_wait(&loader->monitor, GW_NEVER);
    }
    gw_monitor_leave(&loader->monitor);
    return NULL;
}

gw_status gw_loader_create(gw_loader_source source, uint32_t depth, gw_loader **out,
                           gw_error *error) {
    gw_loader *loader;
    GW_TRY(GW_NEW(loader, 1, error));
    *loader = (gw_loader){source, .depth = depth};
    gw_monitor_init(&loader->monitor);
    if (GW_NEW(loader->ring, depth + 1, error) ||
        GW_NEW(loader->tokens, (depth + 1) * source.batch_tokens, error))
        goto fail;
    for (size_t i = 0; i <= depth; i++)
        loader->ring[i].tokens = loader->tokens + i * source.batch_tokens;
    if (depth > 0 && gw_thread_start(&loader->thread, "gw-data", read_ahead, loader, error))
        goto fail;
    *out = loader;
    return GW_OK;
fail:
    gw_loader_destroy(loader);
    return GW_EXHAUSTED;
}

void gw_loader_destroy(gw_loader *loader) {
    if (!loader)
        return;
    gw_monitor_enter(&loader->monitor);
    loader->stopping = true;
    gw_monitor_notify(&loader->monitor);
    gw_monitor_leave(&loader->monitor);
    gw_thread_join(&loader->thread);
    gw_monitor_destroy(&loader->monitor);
    free(loader->ring);
    free(loader->tokens);
    free(loader);
}

gw_load gw_loader_take(gw_loader *loader, int64_t timeout_ms, const gw_batch **batch,
                       gw_error *error) {
    int64_t began_ms = gw_now_ms();
    gw_monitor_enter(&loader->monitor);
    while (timeout_ms > 0 && queued(loader) == 0 && !loader->exhausted) {
        if (loader->depth == 0)
            read_one(loader);
        else if (!gw_monitor_wait(&loader->monitor, began_ms + timeout_ms))
            break;
    }
    gw_load outcome = queued(loader) > 0              ? GW_LOAD_BATCH
                      : !loader->exhausted            ? GW_LOAD_PENDING
                      : loader->fault.status == GW_OK ? GW_LOAD_END
                                                      : GW_LOAD_FAILED;
    if (outcome == GW_LOAD_BATCH)
        *batch = &loader->ring[loader->batches_taken++ % (loader->depth + 1)];
    if (outcome == GW_LOAD_FAILED)
        *error = loader->fault;
    gw_monitor_leave(&loader->monitor);
    gw_monitor_notify(&loader->monitor);
    return outcome;
}
