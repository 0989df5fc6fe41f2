#include "common/codec/kernels.h"

#include "common/codec/int8.h"
#include "common/simd/vector.h"

/* The smallest magnitudes that round to a 16-bit infinity. */
#define BF16_OVERFLOW_BITS 0x7f7f8000
#define FP16_OVERFLOW_BITS 0x477ff000

/* Gives each codec a loop of its own, by passing it to an inline function as a constant. */
#define FOR_CODEC(codec, function, ...)                                                            \
    ((codec) == GW_CODEC_NONE   ? function(GW_CODEC_NONE, __VA_ARGS__)                             \
     : (codec) == GW_CODEC_BF16 ? function(GW_CODEC_BF16, __VA_ARGS__)                             \
     : (codec) == GW_CODEC_FP16 ? function(GW_CODEC_FP16, __VA_ARGS__)                             \
                                : function(GW_CODEC_INT8, __VA_ARGS__))

GW_INLINE size_t block_bytes(gw_codec codec) {
    return codec == GW_CODEC_INT8 ? GW_INT8_BLOCK_BYTES
                                  : GW_BLOCK_VALUES * (codec == GW_CODEC_NONE ? 4 : 2);
}

GW_INLINE gw_ints quantise(gw_floats values, float to_fixed, gw_words noise) {
    gw_ints fixed = __builtin_convertvector(values * to_fixed, gw_ints);
    gw_ints rounded = (fixed + (gw_ints)noise) >> GW_INT8_FRACTION_BITS;
    return gw_max_ints(gw_min_ints(rounded, gw_splat_int(GW_INT8_LIMIT)),
                       gw_splat_int(-GW_INT8_LIMIT));
}

GW_INLINE bool encode_int8_block(const float *values, uint64_t block_key, uint8_t *out) {
    enum {
        HALF = GW_BLOCK_VALUES / 2
    };
    gw_ints largest = {0};
    for (int i = 0; i < GW_BLOCK_VALUES; i += GW_LANES)
        largest = gw_max_ints(largest, gw_magnitude_bits(gw_load(values + i)));
    gw_int8_scale scale = gw_int8_scale_for((uint32_t)gw_max_int_lane(largest));
    memcpy(out, &scale.decode, GW_INT8_SCALE_BYTES);
    out += GW_INT8_SCALE_BYTES;
    if (scale.encode == 0) {
        memset(out, 0, GW_BLOCK_VALUES);
        return scale.decode == 0;
    }
    for (int i = 0; i < HALF; i += GW_LANES) {
        gw_words noise = (gw_words)(gw_lane_numbers() + i);
        GW_INT8_NOISE(noise, block_key);
        gw_store_int8(out + i, quantise(gw_load(values + i), scale.encode, noise & 0xffff));
        gw_store_int8(out + HALF + i,
                      quantise(gw_load(values + HALF + i), scale.encode, noise >> 16));
    }
    return true;
}

GW_INLINE bool encode_as(gw_codec codec, const float *values, size_t blocks, uint64_t rounding_key,
                         uint64_t first_block, uint8_t *out) {
    if (codec == GW_CODEC_INT8) {
        bool finite = true;
        for (size_t block = 0; block < blocks; block++)
            finite &= encode_int8_block(values + block * GW_BLOCK_VALUES,
                                        gw_random(rounding_key, first_block + block),
                                        out + block * GW_INT8_BLOCK_BYTES);
        return finite;
    }
    gw_ints largest = {0};
    for (size_t i = 0; i < blocks * GW_BLOCK_VALUES; i += GW_LANES) {
        gw_floats vector = gw_load(values + i);
        largest = gw_max_ints(largest, gw_magnitude_bits(vector));
        if (codec == GW_CODEC_NONE)
            gw_store(out + 4 * i, vector);
        else if (codec == GW_CODEC_BF16)
            gw_store_bf16(out + 2 * i, vector);
        else
            gw_store_fp16(out + 2 * i, vector);
    }
    int32_t overflow = codec == GW_CODEC_NONE   ? (int32_t)GW_F32_INFINITY
                       : codec == GW_CODEC_BF16 ? BF16_OVERFLOW_BITS
                                                : FP16_OVERFLOW_BITS;
    return gw_max_int_lane(largest) < overflow;
}

GW_INLINE float block_scale(gw_codec codec, const uint8_t *block) {
    float scale = 1;
    if (codec == GW_CODEC_INT8)
        memcpy(&scale, block, sizeof scale);
    return scale;
}

GW_INLINE gw_floats decode_vector(gw_codec codec, const uint8_t *block, float scale, size_t i) {
    return codec == GW_CODEC_NONE   ? gw_load(block + 4 * i)
           : codec == GW_CODEC_BF16 ? gw_load_bf16(block + 2 * i)
           : codec == GW_CODEC_FP16 ? gw_load_fp16(block + 2 * i)
                                    : gw_load_int8(block + GW_INT8_SCALE_BYTES + i) * scale;
}

GW_INLINE void decode_as(gw_codec codec, const uint8_t *in, size_t blocks, float *values) {
    for (; blocks > 0; blocks--, in += block_bytes(codec), values += GW_BLOCK_VALUES) {
        float scale = block_scale(codec, in);
        for (size_t i = 0; i < GW_BLOCK_VALUES; i += GW_LANES)
            gw_store(values + i, decode_vector(codec, in, scale, i));
    }
}

GW_INLINE bool add_as(gw_codec codec, const uint8_t *in, size_t blocks, float *sum, gw_term term) {
    gw_ints largest = {0};
    for (; blocks > 0; blocks--, in += block_bytes(codec), sum += GW_BLOCK_VALUES) {
        float scale = block_scale(codec, in);
        for (size_t i = 0; i < GW_BLOCK_VALUES; i += GW_LANES) {
            gw_floats total = term.first ? (gw_floats){0} : gw_load(sum + i);
            total += decode_vector(codec, in, scale, i) * term.weight;
            if (term.divisor != 1)
                total /= term.divisor;
            largest = gw_max_ints(largest, gw_magnitude_bits(total));
            gw_store(sum + i, total);
        }
    }
    return gw_max_int_lane(largest) < (int32_t)GW_F32_INFINITY;
}

static bool encode(gw_codec codec, const float *values, size_t blocks, uint64_t rounding_key,
                   uint64_t first_block, uint8_t *out) {
    return FOR_CODEC(codec, encode_as, values, blocks, rounding_key, first_block, out);
}

static void decode(gw_codec codec, const uint8_t *in, size_t blocks, float *values) {
    FOR_CODEC(codec, decode_as, in, blocks, values);
}

static bool add(gw_codec codec, const uint8_t *in, size_t blocks, float *sum, const gw_term *term) {
    return FOR_CODEC(codec, add_as, in, blocks, sum, *term);
}

const gw_codec_kernels GW_ISA_NAME(gw_codec_kernels) = {encode, decode, add};
