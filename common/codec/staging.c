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

static gw_status allocate(gw_staging *staging, size_t count, float **values, gw_error *error) {
    return GW_NEW(*values, count, error);
}

static void free_values(gw_staging *staging, float *values) {
    free(values);
}

static void bucket_ready(gw_staging *staging, uint32_t bucket) {
}

static void encode(gw_staging *staging, uint32_t bucket, gw_coding coding, const gw_run *runs,
                   size_t run_count, uint8_t *buffer) {
    for (size_t i = 0; i < run_count; i++) {
        gw_codec_encode(coding, &runs[i], buffer);
        buffer += gw_codec_bytes(coding, runs[i].count);
    }
}

static void decode(gw_staging *staging, gw_coding coding, gw_reader *in, const gw_run *runs,
                   size_t run_count) {
    for (size_t i = 0; i < run_count; i++)
        gw_codec_decode(coding, in, &runs[i]);
}

static gw_status already_done(gw_staging *staging, gw_error *error) {
    return GW_OK;
}

gw_staging gw_host_staging = {.in_host_memory = true,
                              .begin = begin,
                              .end = end,
                              .release = release,
                              .allocate = allocate,
                              .free = free_values,
                              .bucket_ready = bucket_ready,
                              .encode = encode,
                              .encoded = already_done,
                              .decode = decode,
                              .decoded = already_done};
