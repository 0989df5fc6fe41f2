/* A replica in host memory, as the two safetensors files of a checkpoint. */
#pragma once

#include "common/base/reader.h"
#include "worker/model/replica.h"

typedef struct gw_image {
    uint8_t *bytes;
    size_t size, header_bytes;
} gw_image;

/* Starts as zeros. Free it even after a failure. */
typedef struct gw_snapshot {
    gw_image weights, optimizer;
} gw_snapshot;

/* Hears of each tensor, since all of a large model's take longer than a worker may seem stuck. */
typedef struct gw_onlooker {
    void (*copied)(void *context);
    void *context;
} gw_onlooker;

/* Fails if the host has no room for it. */
gw_status gw_snapshot_init(gw_snapshot *snapshot, const gw_replica *replica, gw_error *error);
void gw_snapshot_free(gw_snapshot *snapshot);

/* Makes the system provide its pages now, so that the first copy need not wait for that. */
void gw_snapshot_touch(gw_snapshot *snapshot);

gw_status gw_snapshot_take(gw_snapshot *snapshot, const gw_replica *replica, gw_onlooker onlooker,
                           gw_error *error);
bool gw_snapshot_is_finite(const gw_snapshot *snapshot);

/* From such files, by the tensors' names. `optimizer` may be empty. */
gw_status gw_snapshot_restore(gw_replica *replica, gw_piece weights, gw_piece optimizer,
                              gw_onlooker onlooker, gw_error *error);
