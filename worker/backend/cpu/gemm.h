/* Matrix products on one thread: through oneDNN (gemm_onednn.c), or where a build lacks that,
 * through plain loops (gemm_plain.c). */
#pragma once

#include "common/base/error.h"
#include "worker/backend/operations.h"

/* A product of parts of larger matrices. Strides are in values. */
typedef struct gw_gemm {
    gw_matmul product;
    size_t a_stride, b_stride, c_stride;
} gw_gemm;

/* Each thread needs its own. */
typedef struct gw_gemm_engine gw_gemm_engine;

gw_status gw_gemm_engine_create(gw_gemm_engine **engine, gw_error *error);
void gw_gemm_engine_destroy(gw_gemm_engine *engine);

/* Returns false if it ran out of memory. */
bool gw_gemm_fp32(const gw_gemm *gemm);

/* Returns false, having done nothing, if this processor or build has no bf16 products. */
bool gw_gemm_bf16(gw_gemm_engine *engine, const gw_gemm *gemm);
