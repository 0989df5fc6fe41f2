/* The blocks of the integer codecs, and the arithmetic that the CPU and the GPU share.
 * docs/protocol.md defines their bytes.
 *
 * A value becomes a fixed-point number with 16 bits below the integer; adding 16 random bits and
 * dropping them rounds it without bias. */
#pragma once

#include "common/base/floats.h"
#include "common/base/random.h"

#define GW_SCALE_BYTES 4
#define GW_FRACTION_BITS 16

#define GW_INT8_BLOCK_BYTES (GW_SCALE_BYTES + 256)
#define GW_INT8_LIMIT 127

/* int4 cuts a block into four groups, each with a scale. */
#define GW_INT4_GROUP_VALUES 64
#define GW_INT4_GROUP_BYTES (GW_SCALE_BYTES + GW_INT4_GROUP_VALUES / 2)
#define GW_INT4_BLOCK_BYTES (4 * GW_INT4_GROUP_BYTES)
#define GW_INT4_LIMIT 7

/* topk sends some of an int8 block's bytes. Their places are a list, or a bitmap if that is no
 * longer. */
#define GW_BITMAP_BYTES 32

GW_SHARED uint32_t gw_topk_place_bytes(uint32_t kept) {
    return kept < GW_BITMAP_BYTES ? kept : GW_BITMAP_BYTES;
}

GW_SHARED uint32_t gw_topk_block_bytes(uint32_t kept) {
    return (GW_SCALE_BYTES + gw_topk_place_bytes(kept) + kept + 3) / 4 * 4;
}

/* What topk ranks a value by, from its bits. No two of a block are equal: the first wins a tie. */
#define GW_TOPK_RANK(bits, place) (((bits)&0x7fffff00) | (255 - (place)))

typedef struct gw_scale {
    float decode; /* stored with the block; NaN if it holds a non-finite value */
    float encode; /* to fixed point; 0 if every integer is to be 0 */
} gw_scale;

/* Outside 2^-100 to 2^127 one of the two factors, or a decoded value, could overflow. `weight` is
 * as in gw_run. */
GW_SHARED gw_scale gw_scale_for(uint32_t largest_magnitude_bits, int32_t limit, float weight) {
    gw_scale scale = {0, 0};
    float largest = gw_bits_float(largest_magnitude_bits) * (weight == 0 ? 1 : weight);
    if ((gw_float_bits(largest) & GW_F32_MAGNITUDE) >= (127U + 127U) << 23) {
        scale.decode = gw_bits_float(GW_F32_NAN);
    } else if (largest_magnitude_bits >= (127U - 100U) << 23 && weight == 0) {
        scale.decode = largest / (float)limit;
        scale.encode = (float)(limit << GW_FRACTION_BITS) / largest;
    } else if (largest_magnitude_bits >= (127U - 100U) << 23) {
        uint32_t exponent = (gw_float_bits(largest / (float)limit) + (1U << 23) - 1) >> 23;
        scale.decode = gw_bits_float(exponent << 23);
        scale.encode = weight * gw_bits_float((2 * 127U + GW_FRACTION_BITS - exponent) << 23);
    }
    return scale;
}

/* Turns `word`, a scalar or a vector that holds lanes 0 to 127, into 32 random bits for each.
 * `block_key` is gw_random(rounding key, block). In int8 the low half rounds the block's value at
 * that lane, and the high half the one 128 further on. In int4 each group has 32 lanes, and the
 * high half rounds the value 32 further on. */
#define GW_ROUNDING_NOISE(word, block_key)                                                         \
    do {                                                                                           \
        (word) = (word)*0x9e3779b9U + (uint32_t)(block_key);                                       \
        (word) = ((word) ^ (word) >> 16) * 0x7feb352dU;                                            \
        (word) ^= (uint32_t)((block_key) >> 32);                                                   \
        (word) = ((word) ^ (word) >> 15) * 0x846ca68bU;                                            \
        (word) ^= (word) >> 16;                                                                    \
    } while (0)
