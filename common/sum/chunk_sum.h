/* The arithmetic of one chunk's weighted mean, or of its partial sum over a subtree. One thread at
 * a time; takes no locks. */
#pragma once

#include "common/manifest/slot_tree.h"
#include "common/sum/shard.h"

typedef struct gw_chunk_sum {
    float
        *levels[GW_TREE_LEVEL_LIMIT]; /* the stack of partial sums, each with room for the chunk */
    uint8_t *output; /* for the encoded outcome; it is levels[0] in a job without a codec */
    bool is_partial; /* the outcome is a partial sum, and not a mean */

    size_t output_bytes;
    bool is_finite;
    Gw__NonFinite origin; /* unless `is_finite` */
} gw_chunk_sum;

/* The level of the stack that a contribution is added to. */
uint32_t gw_contribution_level(const gw_contribution *contribution);

/* Adds the list from `first` to `last` in one pass, and consumes its payloads. Needs the levels up
 * to each contribution's, and the output if that completes the sum. The partial sum of a single
 * slot is that slot's payload as it came. */
void gw_chunk_sum_add(gw_chunk_sum *sum, const gw_layout *layout, uint64_t seed,
                      gw_contribution *first, const gw_contribution *last);
