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

/* log8 has the blocks of int8. It rounds a value's bits, which are a logarithm that is straight
 * between powers of two, to one of 255 evenly spaced levels. The byte 0 stands for 0. A block's
 * header is the bits of its lowest level, and in the lowest five of those the spacing's exponent.
 */
#define GW_LOG8_SHIFT_MASK 31U

/* A slot's levels are coarser than a mean's, so that the sum of several packs into fewer bits. */
#define GW_LOG8_SLOT_SHIFT 19U

/* A value's bits, which for a negative one count as a NaN's. */
GW_SHARED uint32_t gw_log8_bits(float value, float weight) {
    uint32_t bits = gw_float_bits(value * (weight == 0 ? 1 : weight));
    return bits > 0x80000000U ? GW_F32_NAN : bits & GW_F32_MAGNITUDE;
}

/* `least` is of the values that are not 0. Returns the finest spacing that reaches both. */
GW_SHARED uint32_t gw_log8_header(uint32_t least, uint32_t largest, float weight) {
    if (largest == 0 || largest >= (127U + 127U) << 23)
        return largest == 0 ? 0 : GW_F32_NAN;
    uint32_t shift = weight == 0 ? GW_FRACTION_BITS : GW_LOG8_SLOT_SHIFT;
    while (((largest - 1) >> shift) + 1 - (least >> shift) > 254)
        shift++;
    return least >> shift << shift | shift;
}

/* Every byte of a block that is not finite is 1, which decodes as the header's NaN. */
GW_SHARED uint32_t gw_log8_byte(uint32_t header, uint32_t bits, uint32_t noise) {
    uint32_t shift = header & GW_LOG8_SHIFT_MASK;
    if (header == GW_F32_NAN || bits == 0)
        return header == GW_F32_NAN;
    return 1 + ((bits - (header - shift) + (noise << (shift - GW_FRACTION_BITS))) >> shift);
}

/* The bits that a byte other than 0 stands for. `byte` may be a scalar or a vector. */
#define GW_LOG8_LEVEL(header, byte)                                                                \
    (((header) & ~GW_LOG8_SHIFT_MASK) + (((byte)-1) << ((header)&GW_LOG8_SHIFT_MASK)))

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
