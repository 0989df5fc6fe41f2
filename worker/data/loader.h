/* Reads batches ahead, on a thread of its own, into a bounded queue. One thread takes them. */
#pragma once

#include "worker/data/sampler.h"

typedef struct gw_loader gw_loader;

typedef struct gw_loader_source {
    /* Like gw_sampler_next. Called on the loader's thread. */
    gw_status (*next)(void *context, gw_batch *batch, gw_error *error);
    void *context;
    size_t batch_tokens; /* the most that it writes */
} gw_loader_source;

/* With a `depth` of 0 there is no thread, and a batch is read when it is waited for. */
gw_status gw_loader_create(gw_loader_source source, uint32_t depth, gw_loader **loader,
                           gw_error *error);

/* Prompt at any point: it waits for one read at most. */
void gw_loader_destroy(gw_loader *loader);

typedef enum gw_load {
    GW_LOAD_BATCH,
    GW_LOAD_PENDING, /* none came in the time allowed */
    GW_LOAD_END,
    GW_LOAD_FAILED /* `error` says why; all batches before the fault have been delivered */
} gw_load;

/* Waits up to `timeout_ms`; with 0 it only tries. `*batch` is valid until the next call. */
gw_load gw_loader_take(gw_loader *loader, int64_t timeout_ms, const gw_batch **batch,
                       gw_error *error);
