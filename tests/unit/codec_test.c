#include <float.h>

#include "common/base/floats.h"
#include "common/base/random.h"
#include "common/codec/kernels.h"
#include "tests/support/check.h"

enum {
    MOST = 5 * GW_BLOCK_VALUES + 77
};

static const size_t lengths[] = {1, 2, 3, 255, 256, 257, 513, MOST};

static void fill(float *values, size_t count, uint64_t seed) {
    for (size_t i = 0; i < count; i++)
        values[i] = (float)(gw_random_unit(seed, i) - 0.5) * (float)(1 + (i >> 8));
}

static gw_coding usual(gw_codec codec) {
    return gw_coding_of(codec, GW_DEFAULT_RATIO);
}

static bool round_trip(gw_codec codec, float *values, size_t count, uint64_t key, float *out) {
    uint8_t *encoded = malloc(gw_codec_bytes(usual(codec), count)); /* exact, for the sanitizers */
    bool finite = gw_codec_encode(usual(codec), &(gw_run){values, count, key}, encoded);
    gw_piece piece = {encoded, gw_codec_bytes(usual(codec), count)};
    gw_reader reader = gw_reader_of(&piece);
    gw_codec_decode(usual(codec), &reader, &(gw_run){out, count});
    assert_int_equal(reader.remaining, 0);
    free(encoded);
    return finite;
}

/* Rounds to nearest even in a format with so many significant bits, by plain arithmetic. */
static double round_like(double value, int bits, int lowest_exponent, double largest) {
    if (value == 0 || !isfinite(value))
        return value;
    int exponent = GW_MAX(ilogb(value), lowest_exponent) - (bits - 1);
    double rounded = ldexp(nearbyint(ldexp(value, -exponent)), exponent);
    return fabs(rounded) > largest ? copysign(INFINITY, value) : rounded;
}

TEST(sixteen_bit_codecs_round_to_nearest_even) {
    /* Every exponent and leading fraction, with low bits on, next to and between the ties. */
    static const uint32_t low_bits[] = {0,      1,      0xfff,  0x1000, 0x1001,
                                        0x3000, 0x7fff, 0x8000, 0x8001, 0xf000};
    for (uint32_t high = 0; high < 0x10000; high++) {
        float values[GW_COUNT(low_bits)], bf16[GW_COUNT(low_bits)], fp16[GW_COUNT(low_bits)];
        for (size_t i = 0; i < GW_COUNT(values); i++)
            values[i] = gw_bits_float(high << 16 | low_bits[i]);
        round_trip(GW_CODEC_BF16, values, GW_COUNT(values), 0, bf16);
        round_trip(GW_CODEC_FP16, values, GW_COUNT(values), 0, fp16);
        for (size_t i = 0; i < GW_COUNT(values); i++) {
            float as_bf16 = isnan(values[i]) ? NAN : (float)round_like(values[i], 8, -126, FLT_MAX);
            float as_fp16 = isnan(values[i]) ? NAN : (float)round_like(values[i], 11, -14, 65504);
            assert_int_equal(gw_float_bits(bf16[i]), gw_float_bits(as_bf16));
            assert_int_equal(gw_float_bits(fp16[i]), gw_float_bits(as_fp16));
            assert_int_equal(gw_float_bits(gw_bf16_to_float(gw_bf16_from_float(values[i]))),
                             gw_float_bits(as_bf16));
            assert_int_equal(gw_float_bits(gw_fp16_to_float(gw_fp16_from_float(values[i]))),
                             gw_float_bits(as_fp16));
        }
    }
}

TEST(int8_is_within_one_step_of_its_own_block_s_scale) {
    float values[MOST], decoded[MOST];
    fill(values, MOST, 1);
    for (size_t i = 0; i < GW_COUNT(lengths); i++) {
        assert_true(round_trip(GW_CODEC_INT8, values, lengths[i], i, decoded));
        for (size_t at = 0; at < lengths[i]; at++)
            assert_near(decoded[at], values[at], 0.5 * (double)(1 + (at >> 8)) / 127);
    }
    assert_int_equal(gw_codec_bytes(usual(GW_CODEC_INT8), 1024), 1024 + 4 * 4);
}

TEST(int8_rounding_has_no_bias_even_far_below_a_step) {
    enum {
        TRIALS = 20000
    };
    float values[256], decoded[256];
    double sums[256] = {0}, together = 0;
    for (int i = 0; i < 256; i++)
        values[i] = i == 0 ? 127 : (i % 2 ? 0.02F : -3.3F);
    for (uint64_t step = 0; step < TRIALS; step++) {
        round_trip(GW_CODEC_INT8, values, 256, gw_rounding_key(1, step, 0, 0), decoded);
        for (int i = 0; i < 256; i++)
            sums[i] += decoded[i];
        together += (decoded[2] + 3.3) * (decoded[130] + 3.3); /* these two share a random word */
    }
    for (int i = 0; i < 256; i++)
        assert_near(sums[i] / TRIALS, values[i], i % 2 ? 0.005 : 0.016); /* five deviations */
    assert_near(together / TRIALS, 0, 0.008);
}

TEST(int4_is_within_one_step_of_its_own_group_s_scale_and_has_no_bias) {
    enum {
        TRIALS = 3000
    };
    float values[MOST], decoded[MOST];
    double sums[MOST] = {0};
    for (size_t at = 0; at < MOST; at++)
        values[at] = (float)(2 * gw_random_unit(1, at) - 1) * (float)(1 + at / 64 % 5);
    for (size_t trial = 0; trial < TRIALS + GW_COUNT(lengths); trial++) {
        size_t count = trial < TRIALS ? MOST : lengths[trial - TRIALS];
        assert_true(round_trip(GW_CODEC_INT4, values, count, trial, decoded));
        for (size_t at = 0; at < count; at++) {
            assert_near(decoded[at], values[at], (double)(1 + at / 64 % 5) / 7);
            sums[at] += trial < TRIALS ? decoded[at] : 0;
        }
    }
    for (size_t at = 0; at < MOST; at++) /* five deviations, of half a step at most */
        assert_near(sums[at] / TRIALS, values[at],
                    (double)(1 + at / 64 % 5) / 14 * 5 / sqrt(TRIALS));
    assert_int_equal(8 * gw_codec_bytes(usual(GW_CODEC_INT4), 1024), 1024 * 9 / 2);
}

TEST(the_integer_codecs_write_the_bytes_that_the_protocol_s_page_says) {
    float values[64] = {[0] = 7, [1] = -2, [32] = -7, [33] = 3};
    uint8_t bytes[40] = {0};
    gw_codec_encode(usual(GW_CODEC_INT4), &(gw_run){values, 64}, bytes);
    assert_memory_equal(bytes, ((uint8_t[40]){0, 0, 0x80, 0x3f, 0x97, 0x3e}), 40);
    values[9] = -127;
    gw_codec_encode((gw_coding){GW_CODEC_TOPK, 3}, &(gw_run){values, 64}, bytes);
    assert_memory_equal(bytes, ((uint8_t[]){0, 0, 0x80, 0x3f, 0, 9, 32, 7, 0x81, 0xf9, 0, 0}), 12);
}

static void sparsify(uint32_t kept, const gw_run *run, float *decoded) {
    static uint8_t encoded[4 * MOST];
    gw_coding coding = {GW_CODEC_TOPK, kept};
    assert_true(gw_codec_encode(coding, run, encoded));
    gw_piece piece = {encoded, gw_codec_bytes(coding, run->count)};
    gw_reader reader = gw_reader_of(&piece);
    gw_codec_decode(coding, &reader, &(gw_run){decoded, run->count});
}

TEST(topk_keeps_the_largest_of_each_block_and_of_equal_ones_the_first) {
    static const uint32_t counts[] = {1, 3, 26, 31, 32, 104, 255, 256};
    float values[MOST], decoded[MOST];
    for (size_t at = 0; at < MOST; at++) /* many ties, and none so small that it rounds to 0 */
        values[at] = (float)(2 + gw_random(5, at) % 40) * (at % 3 ? 1.0F : -1.0F);
    for (size_t i = 0; i < GW_COUNT(counts); i++) {
        sparsify(counts[i], &(gw_run){values, MOST}, decoded);
        for (size_t at = 0; at < MOST; at++) {
            size_t ahead = 0, first = at - at % 256;
            for (size_t other = first; other < GW_MIN(first + 256, MOST); other++)
                ahead += fabsf(values[other]) > fabsf(values[at]) ||
                         (fabsf(values[other]) == fabsf(values[at]) && other < at);
            assert_near(decoded[at], ahead < counts[i] ? values[at] : 0,
                        ahead < counts[i] ? 41.0 / 127 : 0);
        }
    }
}

TEST(with_its_residual_topk_loses_nothing_in_the_end) {
    float values[MOST], decoded[MOST], residuals[2][MOST] = {0};
    double owed[MOST] = {0};
    for (uint64_t step = 0; step < 200; step++) { /* the last hundred push nothing */
        fill(values, MOST, step);
        sparsify(26,
                 &(gw_run){step < 100 ? values : NULL, MOST, step, 0, residuals[step % 2],
                           residuals[1 - step % 2]},
                 decoded);
        for (size_t at = 0; at < MOST; at++)
            owed[at] += (step < 100 ? values[at] : 0) - (double)decoded[at];
    }
    for (size_t at = 0; at < MOST; at++)
        assert_near(owed[at], 0, 1e-4);
}

TEST(topk_s_mean_is_the_union_until_int8_is_no_larger) {
    assert_int_equal(usual(GW_CODEC_TOPK).kept, 26);
    assert_int_equal(gw_codec_bytes(usual(GW_CODEC_TOPK), 256), 4 + 26 + 26);
    assert_int_equal(gw_codec_bytes(gw_coding_of_mean(usual(GW_CODEC_TOPK), 8), 256), 4 + 32 + 208);
    assert_int_equal(gw_coding_of_mean(usual(GW_CODEC_TOPK), 9).codec, GW_CODEC_INT8);
}

TEST(rounding_keys_differ_in_each_of_their_parts) {
    uint64_t keys[] = {gw_rounding_key(0, 0, 0, 0), gw_rounding_key(1, 0, 0, 0),
                       gw_rounding_key(0, 1, 0, 0), gw_rounding_key(0, 0, 1, 0),
                       gw_rounding_key(0, 0, 0, 1), gw_rounding_key(0, 0, GW_RESULT_SLOT, 0)};
    for (size_t i = 0; i < GW_COUNT(keys); i++)
        for (size_t j = 0; j < i; j++)
            assert_int_not_equal(keys[i], keys[j]);
}

/* Two neighbouring levels differ by a share of at most `spacing`. */
static void assert_log8_keeps(int octaves, float weight, double spacing) {
    enum {
        DRAWS = 2000
    };
    float values[GW_BLOCK_VALUES + 9], decoded[GW_COUNT(values)];
    double sums[GW_COUNT(values)] = {0};
    uint8_t encoded[2 * GW_BLOCK_VALUES];
    for (size_t i = 0; i < GW_COUNT(values); i++)
        values[i] = i % 7 ? (float)exp2(100 - octaves * gw_random_unit(1, i)) : 0;
    for (uint64_t key = 0; key < DRAWS; key++) {
        gw_run run = {values, GW_COUNT(values), key, .weight = weight};
        gw_piece piece = {encoded, gw_codec_bytes(usual(GW_CODEC_LOG8), run.count)};
        gw_reader reader = gw_reader_of(&piece);
        assert_true(gw_codec_encode(usual(GW_CODEC_LOG8), &run, encoded));
        gw_codec_decode(usual(GW_CODEC_LOG8), &reader, &(gw_run){decoded, run.count});
        for (size_t i = 0; i < run.count; i++) {
            double expected = (double)values[i] * (weight > 0 ? weight : 1);
            assert_near(decoded[i], expected, spacing * expected);
            assert_true((decoded[i] > 0) == (values[i] > 0));
            sums[i] += expected > 0 ? decoded[i] / expected - 1 : 0;
        }
    }
    for (size_t i = 0; i < GW_COUNT(values); i++) /* five deviations of an unbiased rounding */
        assert_near(sums[i] / DRAWS, 0, 2.5 * spacing / sqrt(DRAWS));
}

TEST(log8_keeps_small_values_beside_large_ones_and_rounds_without_bias) {
    assert_log8_keeps(1, 0, 1.0 / 128);
    assert_log8_keeps(1, 3840, 1.0 / 16);
    assert_log8_keeps(30, 0, 1.0 / 8);
    assert_log8_keeps(225, 7, 1);
    assert_int_equal(gw_codec_bytes(usual(GW_CODEC_LOG8), 1024), 1024 + 4 * 4);
}

TEST(log8_takes_a_negative_value_for_one_that_is_not_finite) {
    float values[] = {1, -0.0F, 2}, decoded[3];
    assert_true(round_trip(GW_CODEC_LOG8, values, 3, 0, decoded));
    assert_true(decoded[0] == 1 && decoded[1] == 0 && decoded[2] == 2);
    values[1] = -1e-30F;
    assert_false(round_trip(GW_CODEC_LOG8, values, 3, 0, decoded));
    assert_true(isnan(decoded[1]));
}

TEST(a_tensor_cut_at_a_block_encodes_to_the_same_bytes) {
    float values[MOST];
    uint8_t whole[4 * MOST], parts[4 * MOST];
    fill(values, MOST, 2);
    for (gw_codec codec = 0; codec < GW_JOB_CODEC_COUNT; codec++) {
        gw_codec_encode(usual(codec), &(gw_run){values, MOST, 5, 0}, whole);
        gw_codec_encode(usual(codec), &(gw_run){values, 512, 5, 0}, parts);
        gw_codec_encode(usual(codec), &(gw_run){values + 512, MOST - 512, 5, 2},
                        parts + gw_codec_bytes(usual(codec), 512));
        assert_memory_equal(whole, parts, gw_codec_bytes(usual(codec), MOST));
    }
}

TEST(adding_from_pieces_of_any_size_equals_decoding_and_then_adding) {
    static const size_t piece_sizes[] = {1, 7, 259, 1031};
    float values[MOST], decoded[MOST], before[MOST], sum[MOST];
    uint8_t encoded[4 * MOST];
    gw_piece pieces[4 * MOST];
    fill(values, MOST, 3);
    fill(before, MOST, 4);
    for (size_t trial = 0; trial < GW_JOB_CODEC_COUNT * GW_COUNT(piece_sizes); trial++) {
        gw_codec codec = (gw_codec)(trial % GW_JOB_CODEC_COUNT);
        size_t bytes = gw_codec_bytes(usual(codec), MOST),
               each = piece_sizes[trial / GW_JOB_CODEC_COUNT];
        round_trip(codec, values, MOST, 9, decoded);
        gw_codec_encode(usual(codec), &(gw_run){values, MOST, 9}, encoded);
        for (size_t at = 0; at < bytes; at += each)
            pieces[at / each] = (gw_piece){encoded + at, GW_MIN(each, bytes - at)};
        memcpy(sum, before, sizeof sum);
        assert_true(gw_codec_add(usual(codec), &(gw_reader){pieces, 0, bytes}, &(gw_run){sum, MOST},
                                 &(gw_term){.weight = 3, .divisor = 7}));
        for (size_t i = 0; i < MOST; i++)
            assert_near(sum[i], (before[i] + 3 * decoded[i]) / 7, 0);
    }
}

TEST(non_finite_values_are_reported_wherever_they_arise) {
    float values[MOST] = {0}, decoded[MOST];
    for (gw_codec codec = 0; codec < GW_CODEC_COUNT; codec++) {
        static const float poisons[] = {NAN, INFINITY, -INFINITY};
        for (size_t i = 0; i < GW_COUNT(poisons); i++) {
            values[MOST - 1] = poisons[i];
            assert_false(round_trip(codec, values, MOST, 0, decoded));
            assert_true(!isfinite(decoded[MOST - 1]));
        }
        values[MOST - 1] = 70000;
        assert_int_equal(round_trip(codec, values, MOST, 0, decoded), codec != GW_CODEC_FP16);
        values[MOST - 1] = FLT_MAX;
        bool finite = round_trip(codec, values, MOST, 0, decoded);
        assert_true(finite == !!isfinite(decoded[MOST - 1]));
    }
    gw_piece overflowing = {(const uint8_t *)values, sizeof values};
    gw_reader reader = gw_reader_of(&overflowing);
    assert_false(gw_codec_add(usual(GW_CODEC_NONE), &reader, &(gw_run){decoded, MOST},
                              &(gw_term){2, 1, true}));
}

TEST(int8_turns_a_vanishing_block_into_zeros) {
    float values[2] = {1e-38F, -1e-44F}, decoded[2];
    assert_true(round_trip(GW_CODEC_INT8, values, 2, 0, decoded));
    assert_true(decoded[0] == 0 && decoded[1] == 0);
}

/* What 16 bits stand for, by plain arithmetic. */
static float value_of(gw_value_type type, uint16_t half) {
    int fraction_bits = type == GW_VALUE_BF16 ? 7 : 10, bias = type == GW_VALUE_BF16 ? 127 : 15;
    int exponent = (half & 0x7fff) >> fraction_bits, fraction = half & ((1 << fraction_bits) - 1);
    double magnitude = exponent == 2 * bias + 1
                           ? (fraction ? NAN : INFINITY)
                           : ldexp(fraction + (exponent ? 1 << fraction_bits : 0),
                                   GW_MAX(exponent, 1) - bias - fraction_bits);
    return (float)(half >> 15 ? -magnitude : magnitude);
}

TEST(a_sixteen_bit_run_encodes_to_the_bytes_of_its_values_in_fp32) {
    enum {
        COUNT = 0x10000 + 77
    };
    static uint16_t halves[COUNT];
    static float values[COUNT], residual[COUNT], left[2][COUNT];
    static uint8_t encoded[2][4 * COUNT];
    fill(residual, COUNT, 1);
    for (gw_value_type type = GW_VALUE_BF16; type <= GW_VALUE_FP16; type++) {
        for (size_t i = 0; i < COUNT;
             i++) { /* every number, and no NaN, whose bits are arbitrary */
            halves[i] = isnan(value_of(type, (uint16_t)i)) ? 1 : (uint16_t)i;
            values[i] = value_of(type, halves[i]);
        }
        for (int trial = 0; trial < 2 * GW_JOB_CODEC_COUNT; trial++) { /* 0x4001 are all finite */
            gw_coding coding = usual((gw_codec)(trial / 2));
            gw_run wide = {values, trial % 2 ? COUNT : 0x4001, 5, 3, residual, left[0], 9};
            gw_run narrow = {NULL, wide.count, 5, 3, residual, left[1], 9, halves, type};
            assert_int_equal(gw_codec_encode(coding, &wide, encoded[0]), trial % 2 == 0);
            assert_int_equal(gw_codec_encode(coding, &narrow, encoded[1]), trial % 2 == 0);
            assert_memory_equal(encoded[0], encoded[1], sizeof encoded[0]);
            assert_memory_equal(left[0], left[1], sizeof left[0]);
        }
    }
}

TEST(a_sixteen_bit_run_gets_what_is_decoded_rounded_to_nearest_even) {
    float values[MOST], decoded[MOST];
    uint8_t encoded[4 * MOST];
    for (size_t i = 0; i < MOST; i++) /* with ties, from fp16's denormals to beyond its range */
        values[i] = ldexpf((float)(gw_random(2, i) % 8192) - 4096, (int)(i / 32) - 34);
    for (int trial = 0; trial < 2 * GW_JOB_CODEC_COUNT; trial++) {
        gw_codec codec = (gw_codec)(trial / 2);
        gw_value_type type = trial % 2 ? GW_VALUE_BF16 : GW_VALUE_FP16;
        uint16_t halves[MOST + 1] = {[MOST] = 0x5555};
        size_t bytes = gw_codec_bytes(usual(codec), MOST);
        gw_piece pieces[] = {{encoded, 101}, {encoded + 101, bytes - 101}};
        round_trip(codec, values, MOST, 9, decoded);
        gw_codec_encode(usual(codec), &(gw_run){values, MOST, 9}, encoded);
        gw_codec_decode(usual(codec), &(gw_reader){pieces, 0, bytes},
                        &(gw_run){.count = MOST, .halves = halves, type});
        for (size_t i = 0; i < MOST; i++) {
            double expected = type == GW_VALUE_BF16 ? round_like(decoded[i], 8, -126, FLT_MAX)
                                                    : round_like(decoded[i], 11, -14, 65504);
            assert_int_equal(gw_float_bits(value_of(type, halves[i])),
                             gw_float_bits((float)expected));
        }
        assert_int_equal(halves[MOST], 0x5555);
    }
}

typedef struct products {
    uint8_t encoded[4 * 1024];
    float decoded[1024], sum[1024], widened[1024];
    uint16_t narrowed[1024];
    bool finite[2];
} products;

static void run_kernels(gw_isa isa, gw_codec codec, float *values, products *out) {
    const gw_codec_kernels *kernels = GW_ISA_SELECT(gw_codec_kernels, isa);
    memset(out, 0, sizeof *out);
    fill(out->sum, 1024, 6);
    out->finite[0] = kernels->encode(usual(codec), &(gw_run){values, 1024, 77, 3}, out->encoded);
    kernels->decode(usual(codec), out->encoded, 4, out->decoded);
    out->finite[1] =
        kernels->add(usual(codec), out->encoded, 4, out->sum, &(gw_term){192, 768, false});
    gw_value_type type = codec % 2 ? GW_VALUE_BF16 : GW_VALUE_FP16;
    kernels->narrow(type, values, 1001, out->narrowed);
    kernels->widen(type, (const uint16_t *)out->encoded, 1001, out->widened);
}

TEST(every_instruction_set_gives_the_same_bytes) {
    if (gw_isa_best() == GW_ISA_PORTABLE) {
        print_message("skipped: this processor has neither AVX2 nor AVX-512\n");
        skip();
    }
    static products portable, other;
    for (uint64_t seed = 0; seed < 2000; seed++) {
        float values[1024];
        for (size_t i = 0; i < 1024; i++) /* any bits at all, or ordinary values at any scale */
            values[i] = seed % 4 == 0 ? gw_bits_float((uint32_t)gw_random(seed, i))
                                      : ldexpf((float)gw_random_unit(seed, i) - 0.5F,
                                               (int)(seed % 277) - 148);
        for (gw_codec codec = 0; codec < GW_CODEC_COUNT; codec++) {
            for (size_t i = 0; codec == GW_CODEC_LOG8 && i < 1000; i++)
                values[i] = fabsf(values[i]);
            run_kernels(GW_ISA_PORTABLE, codec, values, &portable);
            for (gw_isa isa = GW_ISA_AVX2; isa <= gw_isa_best(); isa++) {
                run_kernels(isa, codec, values, &other);
                assert_memory_equal(&other, &portable, sizeof other);
            }
        }
    }
}
