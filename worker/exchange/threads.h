/* The threads on which an exchange encodes, adds and decodes. Only the loop's thread calls these
 * functions. */
#pragma once

#include "common/sum/adder.h"

/* A device's staging encodes on a thread of its own, which waits for the backward pass. */
typedef struct gw_codec_threads {
    gw_lane **lanes;
    uint32_t count, next;
    gw_lane *device_encoder; /* NULL for gradients in host memory */
} gw_codec_threads;

/* `*threads` starts as zeros. Stop them even after a failure. */
gw_status gw_codec_threads_start(gw_codec_threads *threads, uint32_t count, bool has_device,
                                 gw_error *error);

/* Runs what is queued first. */
void gw_codec_threads_stop(gw_codec_threads *threads);

gw_lane *gw_codec_threads_encoder(gw_codec_threads *threads);

/* Returns NULL if the loop's thread should decode. It does that faster than a single other thread,
 * which also encodes, since the result is still in its cache. */
gw_lane *gw_codec_threads_decoder(gw_codec_threads *threads);

static inline gw_summing_threads gw_codec_threads_for_sums(const gw_codec_threads *threads,
                                                           gw_loop *loop) {
    return (gw_summing_threads){loop, threads->lanes, threads->count};
}
