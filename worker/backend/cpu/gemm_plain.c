/* Slow, and only for checking another backend on a machine that has no oneDNN. */
#include "worker/backend/cpu/gemm.h"

gw_status gw_gemm_engine_create(gw_gemm_engine **engine, gw_error *error) {
    *engine = NULL;
    return GW_OK;
}

void gw_gemm_engine_destroy(gw_gemm_engine *engine) {
}

bool gw_gemm_fp32(const gw_gemm *gemm) {
    const gw_matmul *p = &gemm->product;
    const float *a = p->a, *b = p->b;
    size_t b_step = p->b_transposed ? gemm->b_stride : 1;
    for (size_t row = 0; row < p->m; row++) {
        float *c = (float *)p->c + row * gemm->c_stride;
        for (size_t column = 0; column < p->n && !p->accumulate; column++)
            c[column] = 0;
        for (size_t i = 0; i < p->k; i++) {
            float factor = a[p->a_transposed ? i * gemm->a_stride + row : row * gemm->a_stride + i];
            const float *b_row = b + (p->b_transposed ? i : i * gemm->b_stride);
            for (size_t column = 0; column < p->n; column++)
                c[column] += factor * b_row[column * b_step];
        }
    }
    return true;
}

bool gw_gemm_bf16(gw_gemm_engine *engine, const gw_gemm *gemm) {
    return false;
}
