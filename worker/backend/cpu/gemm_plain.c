/* Slow, and only for checking another backend on a machine that has no oneDNN. */
#include <string.h>

#include "worker/backend/cpu/gemm.h"

gw_status gw_gemm_engine_create(gw_gemm_engine **engine, gw_error *error) {
    *engine = NULL;
    return GW_OK;
}

void gw_gemm_engine_destroy(gw_gemm_engine *engine) {
}

#define STRIPE 256U

/* Each row of `b` is gathered once for a stripe of columns, so that the inner loop is dense. */
static void multiply_stripe(const gw_gemm *gemm, size_t first, size_t count) {
    const gw_matmul *p = &gemm->product;
    const float *a = p->a, *b = p->b;
    float *c = (float *)p->c + first, b_row[STRIPE];
    for (size_t row = 0; row < p->m && !p->accumulate; row++)
        memset(c + row * gemm->c_stride, 0, count * sizeof *c);
    for (size_t i = 0; i < p->k; i++) {
        for (size_t column = first; column < first + count; column++)
            b_row[column - first] =
                b[p->b_transposed ? column * gemm->b_stride + i : i * gemm->b_stride + column];
        for (size_t row = 0; row < p->m; row++) {
            float factor = a[p->a_transposed ? i * gemm->a_stride + row : row * gemm->a_stride + i];
            float *c_row = c + row * gemm->c_stride;
#pragma omp simd
            for (size_t column = 0; column < count; column++)
                c_row[column] += factor * b_row[column];
        }
    }
}

bool gw_gemm_fp32(const gw_gemm *gemm) {
    for (size_t first = 0; first < gemm->product.n; first += STRIPE)
        multiply_stripe(gemm, first, GW_MIN(gemm->product.n - first, STRIPE));
    return true;
}

bool gw_gemm_bf16(gw_gemm_engine *engine, const gw_gemm *gemm) {
    return false;
}
