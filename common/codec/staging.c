#include "common/codec/staging.h"

#include "common/base/memory.h"

static gw_status begin(gw_staging *staging, const gw_staging_needs *needs, uint8_t **buffers,
                       gw_error *error) {
    *buffers = gw_allocate_aligned(needs->buffers * needs->buffer_bytes, error);
    return *buffers ? GW_OK : GW_EXHAUSTED;
}

static void end(gw_staging *staging) {
}

static void release(gw_staging *staging, uint8_t *buffers) {
    free(buffers);
}

static void bucket_ready(gw_staging *staging, uint32_t bucket) {
}

static void encode(gw_staging *staging, uint32_t bucket, gw_codec codec, const gw_run *runs,
                   size_t run_count, uint8_t *buffer) {
    for (size_t i = 0; i < run_count; i++) {
        gw_codec_encode(codec, &runs[i], buffer);
        buffer += gw_codec_bytes(codec, runs[i].count);
    }
}

static void decode(gw_staging *staging, gw_codec codec, gw_reader *in, const gw_run *runs,
                   size_t run_count) {
    for (size_t i = 0; i < run_count; i++)
        gw_codec_decode(codec, in, &runs[i]);
}

static gw_status already_done(gw_staging *staging, gw_error *error) {
    return GW_OK;
}

gw_staging gw_host_staging = {.in_host_memory = true,
                              .begin = begin,
                              .end = end,
                              .release = release,
                              .bucket_ready = bucket_ready,
                              .encode = encode,
                              .encoded = already_done,
                              .decode = decode,
                              .decoded = already_done};
