/* A set of pieces. In memory its bytes are those of an offer on the wire. */
#pragma once

#include <stdbool.h>

#include "common/base/numbers.h"

static inline size_t gw_bits_words(uint32_t count) {
    return GW_DIVIDE_UP((size_t)count, 64);
}

static inline bool gw_bits_has(const uint64_t *bits, uint32_t index) {
    return bits[index / 64] >> index % 64 & 1;
}

static inline void gw_bits_add(uint64_t *bits, uint32_t index) {
    bits[index / 64] |= (uint64_t)1 << index % 64;
}

static inline void gw_bits_remove(uint64_t *bits, uint32_t index) {
    bits[index / 64] &= ~((uint64_t)1 << index % 64);
}
