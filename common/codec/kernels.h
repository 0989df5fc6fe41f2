/* The codecs' inner loops, over whole blocks. kernels.c is compiled for each instruction set. */
#pragma once

#include "common/codec/codec.h"
#include "common/simd/isa.h"

typedef struct gw_codec_kernels {
    bool (*encode)(gw_coding coding, const gw_run *run, uint8_t *out); /* but for a short block */
    void (*decode)(gw_coding coding, const uint8_t *in, size_t blocks, float *values);
    bool (*add)(gw_coding coding, const uint8_t *in, size_t blocks, float *sum,
                const gw_term *term);
} gw_codec_kernels;

GW_ISA_DECLARE(gw_codec_kernels, gw_codec_kernels);
