/* How a job's tensors lie on the wire: in buckets, which are cut into chunks, which are made of
 * spans of tensors. Immutable once built, so any thread may read it. */
#pragma once

#include "common/base/numbers.h"
#include "common/codec/codec.h"

#define GW_TENSOR_LIMIT 65536U
#define GW_VALUE_LIMIT ((uint64_t)1 << 38) /* over all tensors: 1 TiB of fp32 */
#define GW_CHUNK_LIMIT (1U << 21)
#define GW_CHUNK_VALUE_LIMIT (1U << 20)
#define GW_SLOT_LIMIT 4096U
#define GW_SERVER_LIMIT 1024U
#define GW_WEIGHT_LIMIT ((uint64_t)1 << 40)

/* The short form of a layout, as a plan carries it. It borrows its arrays. */
typedef struct gw_cuts {
    gw_coding coding;
    uint32_t slots;
    size_t tensor_count, chunk_count, bucket_count, server_count;
    uint64_t *tensor_values;
    uint32_t *chunk_values, *chunk_servers, *bucket_chunks;
    const int *is_exact, *is_magnitude; /* [tensor], or NULL if none is */
} gw_cuts;

static inline gw_coding gw_cuts_coding(const gw_cuts *cuts, size_t tensor) {
    if (cuts->is_magnitude && cuts->is_magnitude[tensor])
        return gw_coding_of_magnitudes(cuts->coding);
    return cuts->is_exact && cuts->is_exact[tensor] ? (gw_coding){GW_CODEC_NONE} : cuts->coding;
}

typedef struct gw_span {
    uint32_t tensor, count;
    uint64_t offset; /* within the tensor: a multiple of GW_BLOCK_VALUES */
} gw_span;

typedef struct gw_chunk {
    const gw_span *spans;
    uint32_t span_count, values, bytes, result_bytes, bucket, server;
    uint64_t offset; /* of its bytes among all chunks', which no other cuts would change */
    gw_coding coding, result_coding; /* the job's, unless its tensors are exact or magnitudes */
} gw_chunk;

typedef struct gw_range {
    uint32_t first, count;
} gw_range;

typedef struct gw_bucket {
    gw_range chunks;
    uint32_t tensor_count; /* the tensors that have values in the bucket */
} gw_bucket;

typedef struct gw_layout {
    gw_codec codec;
    uint32_t tensor_count, chunk_count, bucket_count, server_count;
    uint32_t most_chunk_bytes, most_chunk_spans; /* the bytes hold for both directions */
    gw_range *tensor_buckets;                    /* none for an empty tensor */
    uint64_t *tensor_offsets; /* in one block of all, each on a block's boundary; then its size */
    gw_bucket *buckets;
    gw_chunk *chunks;
    gw_span *spans;
} gw_layout;

/* Checks everything about `cuts`, which may come from a peer. */
gw_status gw_layout_init(gw_layout *layout, const gw_cuts *cuts, gw_error *error);
void gw_layout_free(gw_layout *layout);

/* A span as a codec sees it, with `values` at its first value. */
static inline gw_run gw_span_run(const gw_span *span, float *values, uint64_t rounding_key) {
    return (gw_run){values, span->count, rounding_key, span->offset / GW_BLOCK_VALUES};
}
