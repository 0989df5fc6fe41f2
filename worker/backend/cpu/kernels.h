/* The CPU backend's inner loops, each over one row or run. kernels.c is compiled for each
 * instruction set. `half` says that activations are bf16. */
#pragma once

#include "common/simd/isa.h"
#include "worker/backend/operations.h"

#define GW_ORDERED_COLUMNS 32

typedef struct gw_cpu_kernels {
    /* out = in + bias, where `bias` may be NULL. */
    void (*widen)(float *out, const void *in, const float *bias, size_t count, bool half);
    void (*narrow)(void *out, const float *in, size_t count, bool half);
    void (*add)(float *sum, const float *term, size_t count);

    /* The backward ones add the row's share of the parameters' gradients to `sums`: for the norm,
     * [3, width] in the order of gw_norm_gradients. */
    void (*drop)(const gw_drop *drop, size_t row, float *sums, bool half);
    void (*norm)(const gw_norm *norm, size_t row, bool half);
    void (*norm_backward)(const gw_norm *norm, const gw_norm_gradients *gradients, size_t row,
                          float *sums, bool half);
    void (*gelu)(const gw_gelu *gelu, size_t row, bool half);
    void (*gelu_backward)(const gw_gelu *gelu, void *d_out, size_t row, float *sums, bool half);
    void (*swiglu)(const gw_swiglu *swiglu, size_t row, bool half);
    void (*swiglu_backward)(const gw_swiglu *swiglu, const void *d_out, size_t row, bool half);
    void (*norm_heads)(const gw_attention *attention, const gw_head_norm *norm, size_t row,
                       bool half);
    void (*norm_heads_backward)(const gw_attention *attention, const gw_head_norm *norm, size_t row,
                                float *sums, bool half);
    void (*rotate)(const gw_attention *attention, const gw_rotation *rotation, size_t row,
                   float *sums, bool half);
    void (*dispatch)(const gw_mixture *mixture, float *d_weights, size_t place, bool half);
    void (*combine)(const gw_mixture *mixture, bool accumulate, size_t row, bool half);
    float (*cross_entropy)(const gw_cross_entropy *loss, size_t row, uint32_t target, bool half);

    /* In place, over the first `visible` of `count` values; the rest become 0. */
    void (*softmax)(float *scores, size_t visible, size_t count, float scale);
    void (*softmax_backward)(float *d_weights, const float *weights, size_t count, float scale);
    void (*drop_weights)(float *weights, size_t count, const gw_dropout *dropout, uint64_t mask,
                         uint32_t query, uint32_t first_key);

    double (*square_sum)(const float *tile, size_t count);
    void (*adamw)(const gw_adamw *step, size_t first, size_t count, float clip_factor);
    void (*blend)(const gw_blend *blend, size_t first, size_t count, float x_factor);
    /* GW_ORDERED_COLUMNS of the result, or those that are left. */
    void (*ordered_columns)(const gw_matmul *product, size_t first_column);
    uint64_t (*fingerprint)(const uint8_t *words, size_t count, uint32_t first_index);
} gw_cpu_kernels;

GW_ISA_DECLARE(gw_cpu_kernels, gw_cpu_kernels);

/* Folds GW_NORM_LANES sums into one, in the order that optimizer.h fixes. */
double gw_fold_lanes(double *lanes);
