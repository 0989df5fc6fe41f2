/* The arithmetic of one chunk's weighted mean. One thread at a time; takes no locks. */
#pragma once

#include "server/aggregator/shard.h"

typedef struct gw_chunk_sum {
    float *values;   /* room for the largest chunk */
    uint8_t *result; /* likewise, encoded; the same memory as `values` in a job without a codec */
    bool is_finite;
    Gw__NonFinite origin; /* unless `is_finite` */
} gw_chunk_sum;

/* After the last contribution, `result` holds the encoded mean. */
void gw_chunk_sum_add(gw_chunk_sum *sum, const gw_layout *layout, uint64_t seed,
                      const gw_contribution *contribution);
