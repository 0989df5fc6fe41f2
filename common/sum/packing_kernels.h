/* The inner loops of packing.c, over one block. They are compiled for each instruction set. */
#pragma once

#include "common/codec/codec.h"
#include "common/simd/isa.h"

enum {
    GW_PACKED_ROW_VALUES = 8,
    GW_PACKED_GROUP_ROWS = 8, /* these share an exponent */
    GW_PACKED_WIDEST = 24,    /* of an integer, in bits; anything wider travels as fp32 */
    GW_PACKED_AS_FLOATS = 32
};

typedef struct gw_packed_header {
    uint8_t width;
    uint8_t exponents[GW_BLOCK_VALUES / GW_PACKED_GROUP_ROWS / GW_PACKED_ROW_VALUES];
} gw_packed_header;

static inline size_t gw_packed_body_bytes(uint32_t width, size_t rows) {
    return (rows * width + 31) / 32 * GW_PACKED_ROW_VALUES * sizeof(uint32_t);
}

typedef struct gw_packing_kernels {
    /* Reads a whole block, and writes its first `rows`. */
    gw_packed_header (*pack)(const float *values, size_t rows, uint8_t *body);
    bool (*add)(gw_packed_header header, const uint8_t *body, size_t rows, float *sum,
                const gw_term *term);
} gw_packing_kernels;

GW_ISA_DECLARE(gw_packing_kernels, gw_packing_kernels);
