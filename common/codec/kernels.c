#include "common/codec/kernels.h"

#include "common/base/numbers.h"
#include "common/codec/blocks.h"
#include "common/simd/vector.h"

/* The smallest magnitudes that round to a 16-bit infinity. */
#define BF16_OVERFLOW_BITS 0x7f7f8000
#define FP16_OVERFLOW_BITS 0x477ff000

_Static_assert(GW_CODEC_COUNT == 7, "a new codec needs its branches here, and in cuda/codecs.cu");

/* Gives each dense codec a loop of its own, by passing it to an inline function as a constant. */
#define FOR_CODEC(codec, function, ...)                                                            \
    ((codec) == GW_CODEC_NONE   ? function(GW_CODEC_NONE, __VA_ARGS__)                             \
     : (codec) == GW_CODEC_BF16 ? function(GW_CODEC_BF16, __VA_ARGS__)                             \
     : (codec) == GW_CODEC_FP16 ? function(GW_CODEC_FP16, __VA_ARGS__)                             \
     : (codec) == GW_CODEC_INT4 ? function(GW_CODEC_INT4, __VA_ARGS__)                             \
     : (codec) == GW_CODEC_LOG8 ? function(GW_CODEC_LOG8, __VA_ARGS__)                             \
                                : function(GW_CODEC_INT8, __VA_ARGS__))

#define UNROLLED _Pragma("GCC unroll 16")

/* The processor's own prefetching stops at each page, and a block is read before it is worked on.
 */
#define PREFETCH_BYTES (sizeof(float) * 4 * GW_BLOCK_VALUES)

GW_INLINE void prefetch(const void *block, size_t bytes) {
    UNROLLED
    for (size_t i = 0; i < bytes; i += 64)
        /* NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie past the end, as no pointer may. */
        __builtin_prefetch((const void *)((uintptr_t)block + i + PREFETCH_BYTES));
}

GW_INLINE void prefetch_block(const float *values) {
    prefetch(values, GW_BLOCK_VALUES * sizeof *values);
}

GW_INLINE size_t block_bytes(gw_codec codec) {
    return codec == GW_CODEC_INT8 || codec == GW_CODEC_LOG8 ? GW_INT8_BLOCK_BYTES
           : codec == GW_CODEC_INT4                         ? GW_INT4_BLOCK_BYTES
                                    : GW_BLOCK_VALUES * (codec == GW_CODEC_NONE ? 4 : 2);
}

GW_INLINE gw_ints quantise(gw_floats values, float to_fixed, gw_words noise, int32_t limit) {
    gw_ints fixed = __builtin_convertvector(values * to_fixed, gw_ints);
    gw_ints rounded = (fixed + (gw_ints)noise) >> GW_FRACTION_BITS;
    return gw_max_ints(gw_min_ints(rounded, gw_splat_int(limit)), gw_splat_int(-limit));
}

GW_INLINE gw_scale store_scale(const float *values, size_t count, int32_t limit, float weight,
                               uint8_t *out) {
    gw_ints largest = {0};
    UNROLLED
    for (size_t i = 0; i < count; i += GW_LANES)
        largest = gw_max_ints(largest, gw_magnitude_bits(gw_load(values + i)));
    gw_scale scale = gw_scale_for((uint32_t)gw_max_int_lane(largest), limit, weight);
    memcpy(out, &scale.decode, GW_SCALE_BYTES);
    return scale;
}

GW_INLINE gw_words noise_of(size_t lane, uint64_t block_key) {
    gw_words noise = (gw_words)(gw_lane_numbers() + (int32_t)lane);
    GW_ROUNDING_NOISE(noise, block_key);
    return noise;
}

GW_INLINE bool encode_int8_block(const float *values, float weight, uint64_t block_key,
                                 uint8_t *out) {
    enum {
        HALF = GW_BLOCK_VALUES / 2
    };
    gw_scale scale = store_scale(values, GW_BLOCK_VALUES, GW_INT8_LIMIT, weight, out);
    out += GW_SCALE_BYTES;
    if (scale.encode == 0) {
        memset(out, 0, GW_BLOCK_VALUES);
        return scale.decode == 0;
    }
    UNROLLED
    for (size_t i = 0; i < HALF; i += GW_LANES) {
        gw_words noise = noise_of(i, block_key);
        gw_floats low = gw_load(values + i), high = gw_load(values + HALF + i);
        gw_store_int8(out + i, quantise(low, scale.encode, noise & 0xffff, GW_INT8_LIMIT));
        gw_store_int8(out + HALF + i, quantise(high, scale.encode, noise >> 16, GW_INT8_LIMIT));
    }
    return true;
}

GW_INLINE bool encode_int4_block(const float *values, float weight, uint64_t block_key,
                                 uint8_t *out) {
    enum {
        GROUPS = GW_BLOCK_VALUES / GW_INT4_GROUP_VALUES,
        HALF = GW_INT4_GROUP_VALUES / 2
    };
    gw_scale scales[GROUPS]; /* all first, so that their divisions overlap */
    bool finite = true;
    UNROLLED
    for (size_t group = 0; group < GROUPS; group++)
        scales[group] = store_scale(values + group * GW_INT4_GROUP_VALUES, GW_INT4_GROUP_VALUES,
                                    GW_INT4_LIMIT, weight, out + group * GW_INT4_GROUP_BYTES);
    UNROLLED
    for (size_t group = 0; group < GROUPS; group++, values += GW_INT4_GROUP_VALUES) {
        uint8_t *pairs = out + group * GW_INT4_GROUP_BYTES + GW_SCALE_BYTES;
        float to_fixed = scales[group].encode;
        if (to_fixed == 0) {
            memset(pairs, 0, HALF);
            finite &= scales[group].decode == 0;
            continue;
        }
        UNROLLED
        for (size_t i = 0; i < HALF; i += GW_LANES) {
            gw_words noise = noise_of(group * HALF + i, block_key);
            gw_ints low = quantise(gw_load(values + i), to_fixed, noise & 0xffff, GW_INT4_LIMIT);
            gw_ints high =
                quantise(gw_load(values + HALF + i), to_fixed, noise >> 16, GW_INT4_LIMIT);
            gw_store_int8(pairs + i, high * 16 + (low & 15));
        }
    }
    return finite;
}

/* These loops are left to the compiler, since they run only once in a round. */
GW_INLINE bool encode_log8_block(const float *restrict values, float weight, uint64_t block_key,
                                 uint8_t *restrict out) {
    enum {
        HALF = GW_BLOCK_VALUES / 2
    };
    uint32_t bits[GW_BLOCK_VALUES], below_least = UINT32_MAX, largest = 0;
    for (size_t i = 0; i < GW_BLOCK_VALUES; i++) {
        bits[i] = gw_log8_bits(values[i], weight);
        below_least = GW_MIN(below_least, bits[i] - 1);
        largest = GW_MAX(largest, bits[i]);
    }
    uint32_t header = gw_log8_header(below_least + 1, largest, weight);
    memcpy(out, &header, GW_SCALE_BYTES);
    out += GW_SCALE_BYTES;
    for (uint32_t i = 0; i < HALF; i++) {
        uint32_t noise = i;
        GW_ROUNDING_NOISE(noise, block_key);
        out[i] = (uint8_t)gw_log8_byte(header, bits[i], noise & 0xffff);
        out[HALF + i] = (uint8_t)gw_log8_byte(header, bits[HALF + i], noise >> 16);
    }
    return header != GW_F32_NAN;
}

GW_INLINE bool encode_floats(gw_codec codec, const float *values, size_t count, uint8_t *out) {
    gw_ints largest = {0};
    for (size_t i = 0; i < count; i += GW_LANES) {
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

GW_INLINE bool encode_as(gw_codec codec, const gw_run *run, uint8_t *out) {
    size_t blocks = run->count / GW_BLOCK_VALUES;
    if (!gw_codec_folds_weight(codec))
        return encode_floats(codec, run->values, blocks * GW_BLOCK_VALUES, out);
    bool finite = true;
    for (size_t block = 0; block < blocks; block++, out += block_bytes(codec)) {
        const float *values = run->values + block * GW_BLOCK_VALUES;
        uint64_t key = gw_random(run->rounding_key, run->first_block + block);
        prefetch_block(values);
        finite &= codec == GW_CODEC_INT8   ? encode_int8_block(values, run->weight, key, out)
                  : codec == GW_CODEC_LOG8 ? encode_log8_block(values, run->weight, key, out)
                                           : encode_int4_block(values, run->weight, key, out);
    }
    return finite;
}

GW_INLINE float scale_at(const uint8_t *bytes) {
    float scale;
    memcpy(&scale, bytes, sizeof scale);
    return scale;
}

GW_INLINE gw_floats decode_int4(const uint8_t *block, size_t i) {
    const uint8_t *group = block + i / GW_INT4_GROUP_VALUES * GW_INT4_GROUP_BYTES;
    gw_bytes bytes;
    memcpy(&bytes, group + GW_SCALE_BYTES + i % (GW_INT4_GROUP_VALUES / 2), sizeof bytes);
    gw_ints pairs = gw_widen_bytes(bytes);
    bool is_low = i % GW_INT4_GROUP_VALUES < GW_INT4_GROUP_VALUES / 2;
    gw_ints integers = is_low ? (gw_ints)((gw_words)pairs << 28) >> 28 : pairs >> 4;
    return __builtin_convertvector(integers, gw_floats) * scale_at(group);
}

GW_INLINE gw_floats decode_log8(const uint8_t *block, size_t i) {
    uint32_t header;
    gw_bytes stored;
    memcpy(&header, block, sizeof header);
    memcpy(&stored, block + GW_SCALE_BYTES + i, sizeof stored);
    gw_words bytes = (gw_words)gw_widen_bytes(stored) & 0xff;
    return (gw_floats)(GW_LOG8_LEVEL(header, bytes) & (gw_words)(bytes != 0));
}

GW_INLINE gw_floats decode_vector(gw_codec codec, const uint8_t *restrict block, size_t i) {
    return codec == GW_CODEC_NONE   ? gw_load(block + 4 * i)
           : codec == GW_CODEC_BF16 ? gw_load_bf16(block + 2 * i)
           : codec == GW_CODEC_FP16 ? gw_load_fp16(block + 2 * i)
           : codec == GW_CODEC_INT4 ? decode_int4(block, i)
           : codec == GW_CODEC_LOG8 ? decode_log8(block, i)
                                    : gw_load_int8(block + GW_SCALE_BYTES + i) * scale_at(block);
}

GW_INLINE void decode_as(gw_codec codec, const uint8_t *restrict in, size_t blocks,
                         float *restrict values) {
    for (; blocks > 0; blocks--, in += block_bytes(codec), values += GW_BLOCK_VALUES) {
        prefetch_block(values);
        UNROLLED
        for (size_t i = 0; i < GW_BLOCK_VALUES; i += GW_LANES)
            gw_store(values + i, decode_vector(codec, in, i));
    }
}

GW_INLINE bool add_as(gw_codec codec, const uint8_t *restrict in, size_t blocks,
                      float *restrict sum, gw_term term) {
    gw_ints largest = {0};
    /* A product is much faster, and has the same bits if the divisor is a power of two. */
    bool has_inverse = (gw_float_bits(term.divisor) << 9) == 0;
    float inverse = 1 / term.divisor;
    for (; blocks > 0; blocks--, in += block_bytes(codec), sum += GW_BLOCK_VALUES) {
        UNROLLED
        for (size_t i = 0; i < GW_BLOCK_VALUES; i += GW_LANES) {
            gw_floats total = term.first ? (gw_floats){0} : gw_load(sum + i);
            total += decode_vector(codec, in, i) * term.weight;
            if (term.divisor != 1)
                total = has_inverse ? total * inverse : total / term.divisor;
            largest = gw_max_ints(largest, gw_magnitude_bits(total));
            gw_store(sum + i, total);
        }
    }
    return gw_max_int_lane(largest) < (int32_t)GW_F32_INFINITY;
}

/* ---- topk, by way of an int8 block ---- */

enum {
    VECTORS = GW_BLOCK_VALUES / GW_LANES,
    BITMAP_WORDS = GW_BITMAP_BYTES / sizeof(uint64_t)
};

GW_INLINE uint32_t count_from(const gw_ints *ranks, int32_t least) {
    gw_ints negated = {0};
    UNROLLED
    for (size_t i = 0; i < VECTORS; i++)
        negated += ranks[i] >= least;
    return (uint32_t)-gw_sum_lanes(__builtin_convertvector(negated, gw_floats));
}

/* Bisects for a rank that just `kept` reach. That is nearly always within three octaves of the top.
 */
GW_INLINE void choose(const float *values, uint32_t kept, uint64_t *bitmap) {
    gw_ints ranks[VECTORS], top = {0};
    UNROLLED
    for (size_t i = 0; i < VECTORS; i++) {
        gw_ints bits = (gw_ints)gw_load(values + i * GW_LANES);
        ranks[i] = GW_TOPK_RANK(bits, gw_lane_numbers() + (int32_t)(i * GW_LANES));
        top = gw_max_ints(top, ranks[i]);
    }
    uint32_t low = 0, high = (uint32_t)gw_max_int_lane(top) + 1, reach = 3U << 23;
    uint32_t least = high > reach ? high - reach : 0;
    for (uint32_t count; (count = count_from(ranks, (int32_t)least)) != kept;) {
        low = count > kept ? least : low;
        high = count > kept ? high : least;
        least = low + (high - low) / 2;
    }
    UNROLLED
    for (size_t i = 0; i < VECTORS; i++)
        bitmap[i * GW_LANES / 64] |= (uint64_t)gw_mask_bits(ranks[i] >= (int32_t)least)
                                     << i * GW_LANES % 64;
}

/* Leaves in `values` what it did not send. */
GW_INLINE bool encode_topk_block(float *values, uint32_t kept, uint64_t block_key, uint8_t *out) {
    uint8_t dense[GW_INT8_BLOCK_BYTES], *places = out + GW_SCALE_BYTES;
    uint8_t *integers = places + gw_topk_place_bytes(kept);
    uint64_t bitmap[BITMAP_WORDS] = {0};
    bool finite = encode_int8_block(values, 0, block_key, dense);
    choose(values, kept, bitmap);
    memset(out + gw_topk_block_bytes(kept) - 4, 0, 4);
    memcpy(out, dense, GW_SCALE_BYTES);
    if (kept >= GW_BITMAP_BYTES)
        memcpy(places, bitmap, sizeof bitmap);
    float scale = scale_at(dense);
    for (size_t word = 0; word < BITMAP_WORDS; word++) {
        for (uint64_t bits = bitmap[word]; bits; bits &= bits - 1) {
            size_t place = 64 * word + (size_t)__builtin_ctzll(bits);
            if (kept < GW_BITMAP_BYTES)
                *places++ = (uint8_t)place;
            values[place] -= (float)(int8_t)(*integers++ = dense[GW_SCALE_BYTES + place]) * scale;
        }
    }
    return finite;
}

static bool encode_topk(uint32_t kept, const gw_run *run, uint8_t *out) {
    bool finite = true;
    for (size_t at = 0; at + GW_BLOCK_VALUES <= run->count; at += GW_BLOCK_VALUES) {
        float scratch[GW_BLOCK_VALUES], *sums = run->residual ? run->next_residual + at : scratch;
        for (size_t i = 0; i < GW_BLOCK_VALUES; i += GW_LANES) {
            gw_floats sum = run->values ? gw_load(run->values + at + i) : (gw_floats){0};
            gw_store(sums + i, run->residual ? sum + gw_load(run->residual + at + i) : sum);
        }
        uint64_t key = gw_random(run->rounding_key, run->first_block + at / GW_BLOCK_VALUES);
        finite &= encode_topk_block(sums, kept, key, out);
        out += gw_topk_block_bytes(kept);
    }
    return finite;
}

/* A bitmap with too many places has its last ones ignored. */
GW_INLINE void expand(const uint8_t *block, uint32_t kept, uint8_t *dense) {
    const uint8_t *places = block + GW_SCALE_BYTES;
    const uint8_t *integers = places + gw_topk_place_bytes(kept), *end = integers + kept;
    memcpy(dense, block, GW_SCALE_BYTES);
    dense = memset(dense + GW_SCALE_BYTES, 0, GW_BLOCK_VALUES);
    while (kept < GW_BITMAP_BYTES && integers < end)
        dense[*places++] = *integers++;
    for (size_t word = 0; word < BITMAP_WORDS && integers < end; word++) {
        uint64_t bits;
        memcpy(&bits, places + word * sizeof bits, sizeof bits);
        for (; bits && integers < end; bits &= bits - 1)
            dense[64 * word + (size_t)__builtin_ctzll(bits)] = *integers++;
    }
}

/* Adds `term`, or only decodes if there is none. Several blocks are expanded before the first is
 * read, which would otherwise wait for its single bytes to be stored. */
static bool apply_topk(uint32_t kept, const uint8_t *in, size_t blocks, float *values,
                       const gw_term *term) {
    uint8_t dense[8][GW_INT8_BLOCK_BYTES];
    bool finite = true;
    for (size_t count; blocks > 0; blocks -= count, values += count * GW_BLOCK_VALUES) {
        count = GW_MIN(blocks, GW_COUNT(dense));
        for (size_t i = 0; i < count; i++, in += gw_topk_block_bytes(kept))
            expand(in, kept, dense[i]);
        if (term)
            finite &= add_as(GW_CODEC_INT8, (const uint8_t *)dense, count, values, *term);
        else
            decode_as(GW_CODEC_INT8, (const uint8_t *)dense, count, values);
    }
    return finite;
}

static bool encode(gw_coding coding, const gw_run *run, uint8_t *out) {
    if (coding.codec == GW_CODEC_TOPK)
        return encode_topk(coding.kept, run, out);
    return FOR_CODEC(coding.codec, encode_as, run, out);
}

static void decode(gw_coding coding, const uint8_t *in, size_t blocks, float *values) {
    if (coding.codec == GW_CODEC_TOPK)
        apply_topk(coding.kept, in, blocks, values, NULL);
    else
        FOR_CODEC(coding.codec, decode_as, in, blocks, values);
}

static bool add(gw_coding coding, const uint8_t *in, size_t blocks, float *sum,
                const gw_term *term) {
    if (coding.codec == GW_CODEC_TOPK)
        return apply_topk(coding.kept, in, blocks, sum, term);
    return FOR_CODEC(coding.codec, add_as, in, blocks, sum, *term);
}

/* ---- 16-bit values in memory ---- */

GW_INLINE void widen_as(bool is_bf16, const uint16_t *restrict halves, size_t count,
                        float *restrict values) {
    size_t at = 0;
    for (; at + GW_BLOCK_VALUES <= count; at += GW_BLOCK_VALUES) {
        prefetch(halves + at, GW_BLOCK_VALUES * sizeof *halves);
        UNROLLED
        for (size_t i = 0; i < GW_BLOCK_VALUES; i += GW_LANES)
            gw_store(values + at + i,
                     is_bf16 ? gw_load_bf16(halves + at + i) : gw_load_fp16(halves + at + i));
    }
    for (; at < count; at++)
        values[at] = is_bf16 ? gw_bf16_to_float(halves[at]) : gw_fp16_to_float(halves[at]);
}

GW_INLINE void narrow_as(bool is_bf16, const float *restrict values, size_t count,
                         uint16_t *restrict halves) {
    size_t at = 0;
    for (; at + GW_BLOCK_VALUES <= count; at += GW_BLOCK_VALUES) {
        prefetch(halves + at, GW_BLOCK_VALUES * sizeof *halves);
        UNROLLED
        for (size_t i = 0; i < GW_BLOCK_VALUES; i += GW_LANES)
            if (is_bf16)
                gw_store_bf16(halves + at + i, gw_load(values + at + i));
            else
                gw_store_fp16(halves + at + i, gw_load(values + at + i));
    }
    for (; at < count; at++)
        halves[at] = is_bf16 ? gw_bf16_from_float(values[at]) : gw_fp16_from_float(values[at]);
}

static void widen(gw_value_type type, const uint16_t *halves, size_t count, float *values) {
    if (type == GW_VALUE_BF16)
        widen_as(true, halves, count, values);
    else
        widen_as(false, halves, count, values);
}

static void narrow(gw_value_type type, const float *values, size_t count, uint16_t *halves) {
    if (type == GW_VALUE_BF16)
        narrow_as(true, values, count, halves);
    else
        narrow_as(false, values, count, halves);
}

const gw_codec_kernels GW_ISA_NAME(gw_codec_kernels) = {encode, decode, add, widen, narrow};
