/* A row is 8 values on every processor, since the bytes depend on that. */
#include "common/sum/packing_kernels.h"

#include "common/base/numbers.h"
#include "common/simd/vector.h"

typedef float row_floats __attribute__((vector_size(4 * GW_PACKED_ROW_VALUES)));
typedef int32_t row_ints __attribute__((vector_size(4 * GW_PACKED_ROW_VALUES)));
typedef uint32_t row_words __attribute__((vector_size(4 * GW_PACKED_ROW_VALUES)));

enum {
    GROUP_VALUES = GW_PACKED_GROUP_ROWS * GW_PACKED_ROW_VALUES,
    GROUPS = GW_BLOCK_VALUES / GROUP_VALUES,
    MANTISSA_BITS = 23,
    HIGHEST_EXPONENT = 253 /* so that the unit's inverse is a normal number too */
};

/* Returns the width that a group needs. Its unit is the lowest bit that any of its values has. */
GW_INLINE uint32_t measure_group(const float *values, uint8_t *exponent) {
    gw_ints largest = {0}, negated_unit = gw_splat_int(-INT32_MAX);
    for (size_t i = 0; i < GROUP_VALUES; i += GW_LANES) {
        gw_ints bits = gw_magnitude_bits(gw_load(values + i));
        gw_ints rest = bits & (bits - 1) & ((bits & ((1 << MANTISSA_BITS) - 1)) != 0);
        gw_ints unit = gw_magnitude_bits((gw_floats)bits - (gw_floats)rest);
        negated_unit = gw_max_ints(negated_unit, -(unit | ((bits == 0) & INT32_MAX)));
        largest = gw_max_ints(largest, bits);
    }
    int32_t top = gw_max_int_lane(largest), bottom = -gw_max_int_lane(negated_unit);
    if (top == 0) {
        *exponent = 127;
        return 0;
    }
    *exponent = (uint8_t)(bottom >> MANTISSA_BITS);
    if (top >= (int32_t)GW_F32_INFINITY || *exponent == 0 || *exponent > HIGHEST_EXPONENT)
        return GW_PACKED_AS_FLOATS;
    return (uint32_t)(top >> MANTISSA_BITS) - *exponent + 2;
}

static gw_packed_header pack(const float *values, size_t rows, uint8_t *body) {
    gw_packed_header header;
    uint32_t width = 0;
    for (size_t group = 0; group < GROUPS; group++) {
        uint32_t needed = measure_group(values + group * GROUP_VALUES, &header.exponents[group]);
        width = GW_MAX(width, needed);
    }
    if (width > GW_PACKED_WIDEST) {
        memcpy(body, values, rows * sizeof(row_floats));
        return (gw_packed_header){GW_PACKED_AS_FLOATS};
    }
    header.width = (uint8_t)width;
    row_words pending = {0};
    uint32_t filled = 0, mask = (1U << width) - 1;
    for (size_t row = 0; row < rows; row++) {
        row_floats floats;
        memcpy(&floats, values + row * GW_PACKED_ROW_VALUES, sizeof floats);
        floats *= gw_bits_float((2 * 127U - header.exponents[row / GW_PACKED_GROUP_ROWS])
                                << MANTISSA_BITS);
        row_words integers = (row_words) __builtin_convertvector(floats, row_ints) & mask;
        pending |= integers << filled;
        if ((filled += width) >= 32) {
            memcpy(body, &pending, sizeof pending);
            body += sizeof pending;
            filled -= 32;
            pending = integers >> (width - filled);
        }
    }
    if (filled > 0)
        memcpy(body, &pending, sizeof pending);
    return header;
}

static bool add(gw_packed_header header, const uint8_t *body, size_t rows, float *sum,
                const gw_term *given) {
    gw_term term = *given;
    uint32_t width = header.width, left = 0; /* bits in `pending` */
    row_words pending = {0};
    row_ints is_non_finite = {0};
    for (size_t row = 0; row < rows; row++, sum += GW_PACKED_ROW_VALUES) {
        row_words bits = pending;
        if (left < width) {
            memcpy(&pending, body, sizeof pending);
            body += sizeof pending;
            bits |= pending << left;
            pending = pending >> 1 >> (width - left - 1);
            left += 32 - width;
        } else {
            pending >>= width;
            left -= width;
        }
        row_floats value = (row_floats)bits, total = {0};
        if (width > 0 && width < GW_PACKED_AS_FLOATS)
            value = __builtin_convertvector((row_ints)(bits << (32 - width)) >> (32 - width),
                                            row_floats) *
                    gw_bits_float((uint32_t)header.exponents[row / GW_PACKED_GROUP_ROWS]
                                  << MANTISSA_BITS);
        if (!term.first)
            memcpy(&total, sum, sizeof total);
        total += value;
        if (term.divisor != 1)
            total /= term.divisor;
        is_non_finite |= ((row_ints)total & (int32_t)GW_F32_INFINITY) == (int32_t)GW_F32_INFINITY;
        memcpy(sum, &total, sizeof total);
    }
    uint64_t lanes[sizeof is_non_finite / sizeof(uint64_t)];
    memcpy(lanes, &is_non_finite, sizeof lanes);
    return (lanes[0] | lanes[1] | lanes[2] | lanes[3]) == 0;
}

const gw_packing_kernels GW_ISA_NAME(gw_packing_kernels) = {pack, add};
