/* The arithmetic of a fingerprint: the sum, modulo 2^64, of every word times its index's factor.
 * A factor is odd, so no change to a single word leaves the sum as it was. Integers add in any
 * order, so every backend gives the same sum. */
#pragma once

#include "common/base/floats.h"

GW_SHARED uint64_t gw_fingerprint_term(uint32_t word, uint32_t index) {
    uint32_t mixed = index * 0x9e3779b1U;
    mixed = (mixed ^ mixed >> 15) * 0x2c1b3c6dU;
    return (uint64_t)word * ((mixed ^ mixed >> 16) | 1);
}
