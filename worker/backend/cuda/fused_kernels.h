/* Fused attention's kernels, as C sees them. They take bf16 heads whose width is a multiple of 8.
 */
#pragma once

#include "worker/backend/cuda/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

#define GW_FUSED_WIDEST_HEAD 128

/* The context, in whole blocks of queries. */
GW_SHARED size_t gw_noted_rows(const gw_attention *a) {
    return GW_ROUND_UP((size_t)a->context, 128);
}

size_t gw_fused_band_count(const gw_attention *attention);

/* The last three are scratch memory. */
typedef struct gw_fused_gradients {
    const void *d_out;
    void *d_qkv;
    float *notes;         /* [sequences, heads, noted rows, 2] */
    void *biased_queries; /* as large as `out`, if there is a bias */
    float *band_sums;     /* [bands, qkv width], for the bias's gradient; may be NULL */
} gw_fused_gradients;

cudaError_t gw_kernel_add_qkv_bias(gw_queue queue, gw_attention attention, void *sums);

/* With dropout, these take no bias. */
cudaError_t gw_kernel_fused_attention(gw_queue queue, gw_attention attention);
cudaError_t gw_kernel_fused_attention_backward(gw_queue queue, gw_attention attention,
                                               gw_fused_gradients gradients);

#ifdef __cplusplus
}
#endif
