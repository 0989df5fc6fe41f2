/* The arithmetic of the int8 codec that the CPU and the GPU share.
 *
 * A block is an fp32 scale and up to 256 signed bytes. A value becomes a fixed-point number with
 * 16 bits below the byte; adding 16 random bits and dropping them rounds it without bias. */
#pragma once

#include "common/base/floats.h"
#include "common/base/random.h"

#define GW_INT8_SCALE_BYTES 4
#define GW_INT8_BLOCK_BYTES (GW_INT8_SCALE_BYTES + 256)
#define GW_INT8_LIMIT 127

#define GW_INT8_FRACTION_BITS 16

typedef struct gw_int8_scale {
    float decode; /* stored with the block; NaN if it holds a non-finite value */
    float encode; /* to fixed point; 0 if every byte is to be 0 */
} gw_int8_scale;

/* Outside 2^-100 to 2^127 one of the two factors, or a decoded value, could overflow. */
GW_SHARED gw_int8_scale gw_int8_scale_for(uint32_t largest_magnitude_bits) {
    gw_int8_scale scale = {0, 0};
    float largest = gw_bits_float(largest_magnitude_bits);
    if (largest_magnitude_bits >= (127U + 127U) << 23) {
        scale.decode = gw_bits_float(GW_F32_NAN);
    } else if (largest_magnitude_bits >= (127U - 100U) << 23) {
        scale.decode = largest / GW_INT8_LIMIT;
        scale.encode = (float)(GW_INT8_LIMIT << GW_INT8_FRACTION_BITS) / largest;
    }
    return scale;
}

/* Turns `word`, a scalar or a vector that holds lanes 0 to 127, into 32 random bits for each. The
 * low half rounds the block's value at that lane, and the high half the one 128 further on.
 * `block_key` is gw_random(rounding key, block). */
#define GW_INT8_NOISE(word, block_key)                                                             \
    do {                                                                                           \
        (word) = (word)*0x9e3779b9U + (uint32_t)(block_key);                                       \
        (word) = ((word) ^ (word) >> 16) * 0x7feb352dU;                                            \
        (word) ^= (uint32_t)((block_key) >> 32);                                                   \
        (word) = ((word) ^ (word) >> 15) * 0x846ca68bU;                                            \
        (word) ^= (word) >> 16;                                                                    \
    } while (0)
