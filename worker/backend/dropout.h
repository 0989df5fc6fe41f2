/* Dropout's masks. None is stored: whether a value is kept is a pure function of where it is, so
 * the backward pass, any backend and any worker find the same one. Part of what fixes a job's
 * digest: never alter a formula.
 *
 * Each head of each sequence has a mask, whose rows are queries and whose columns are keys. Outside
 * attention there is only head 0, with a row for each position. */
#pragma once

#include <stdbool.h>

#include "common/base/random.h"

/* All zeros for none. */
typedef struct gw_dropout {
    uint64_t key;          /* follows from the job's seed and the place in the model */
    uint64_t first_sample; /* where sequence 0 stands in the job's stream of samples */
    uint32_t threshold;    /* the rate, times 2^32 */
    float scale;           /* of what is kept: 1 / (1 - rate) */
} gw_dropout;

/* This is the costly part, so take it once for many values. */
GW_SHARED uint64_t gw_dropout_mask(const gw_dropout *d, uint32_t sequence, uint32_t head) {
    return gw_random(gw_random(d->key, d->first_sample + sequence), head);
}

/* Makes `bits`, which holds a column or a vector of them, uniform. The mixer is Wellons's
 * lowbias32, without the last shift, which changes only low bits. The mask's upper half goes in
 * midway, so that no mask is a shifted copy of another. */
#define GW_DROPOUT_DRAW(bits, mask, row)                                                           \
    do {                                                                                           \
        (bits) = (bits)*0x9e3779b1U + ((row)*0x85ebca6bU + (uint32_t)(mask));                      \
        (bits) = ((bits) ^ (bits) >> 16) * 0x7feb352dU + (uint32_t)((mask) >> 32);                 \
        (bits) = ((bits) ^ (bits) >> 15) * 0x846ca68bU;                                            \
    } while (0)

GW_SHARED bool gw_dropout_keeps(const gw_dropout *d, uint64_t mask, uint32_t row, uint32_t column) {
    uint32_t bits = column;
    GW_DROPOUT_DRAW(bits, mask, row);
    return bits >= d->threshold;
}

/* What a value is multiplied by. Only where there is dropout. */
GW_SHARED float gw_dropout_factor(const gw_dropout *d, uint64_t mask, uint32_t row,
                                  uint32_t column) {
    return gw_dropout_keeps(d, mask, row, column) ? d->scale : 0.0F;
}
