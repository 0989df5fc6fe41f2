/* The codecs' inner loops, over whole blocks of fp32. kernels.c is compiled for each instruction
 * set. */
#pragma once

#include "common/codec/codec.h"
#include "common/simd/isa.h"

typedef struct gw_codec_kernels {
    bool (*encode)(gw_coding coding, const gw_run *run, uint8_t *out); /* but for a short block */
    void (*decode)(gw_coding coding, const uint8_t *in, size_t blocks, float *values);
    bool (*add)(gw_coding coding, const uint8_t *in, size_t blocks, float *sum,
                const gw_term *term);

    /* Between a 16-bit type and fp32, for any count. */
    void (*widen)(gw_value_type type, const uint16_t *halves, size_t count, float *values);
    void (*narrow)(gw_value_type type, const float *values, size_t count, uint16_t *halves);
} gw_codec_kernels;

GW_ISA_DECLARE(gw_codec_kernels, gw_codec_kernels);
