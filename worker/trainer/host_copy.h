/* A replica in host memory, as the two safetensors files of a checkpoint. */
#pragma once

#include "common/base/reader.h"
#include "worker/model/replica.h"

typedef struct gw_tensor_file {
    uint8_t *bytes;
    size_t size, header_bytes;
} gw_tensor_file;

/* Starts as zeros. Free it even after a failure. */
typedef struct gw_host_copy {
    gw_tensor_file weights, optimizer;
} gw_host_copy;

/* Hears of each tensor, since all of a large model's take longer than a worker may seem stuck. */
typedef struct gw_copy_progress {
    void (*copied)(void *context);
    void *context;
} gw_copy_progress;

/* Fails if the host has no room for it. */
gw_status gw_host_copy_init(gw_host_copy *copy, const gw_replica *replica, gw_error *error);
void gw_host_copy_free(gw_host_copy *copy);

/* Makes the system provide its pages now, so that the first copy need not wait for that. */
void gw_host_copy_touch(gw_host_copy *copy);

gw_status gw_host_copy_take(gw_host_copy *copy, const gw_replica *replica,
                            gw_copy_progress progress, gw_error *error);
bool gw_host_copy_is_finite(const gw_host_copy *copy);

/* From such files, by the tensors' names. `optimizer` may be empty. */
gw_status gw_host_copy_restore(gw_replica *replica, gw_piece weights, gw_piece optimizer,
                               gw_copy_progress progress, gw_error *error);
