/* The CUDA kernels, as C sees them. Each function queues its kernels and returns at once. */
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "common/codec/codec.h"
#include "worker/backend/operations.h"

typedef struct gw_queue {
    cudaStream_t stream;
    uint32_t block_limit; /* a grid of this size fills the GPU, and strides over larger work */
    bool half;            /* activations are bf16 */
} gw_queue;

/* A sum over rows is taken within each band of rows, and then over the bands in a fixed order, so
 * that no atomics are needed. `band_sums` is [bands, totals, width]. */
#define GW_BAND_ROWS 32

GW_SHARED size_t gw_band_count(size_t rows) {
    return GW_DIVIDE_UP(rows, GW_BAND_ROWS);
}

typedef struct gw_totals {
    float *each[3]; /* added to, unless NULL */
    uint32_t count, width;
} gw_totals;

cudaError_t gw_kernel_add_bands(gw_queue queue, const float *band_sums, size_t bands,
                                gw_totals totals);

cudaError_t gw_kernel_embed(gw_queue queue, gw_embedding embedding);
/* `row_tokens` has two words for each row. */
cudaError_t gw_kernel_embed_backward(gw_queue queue, gw_embedding gradients, uint32_t *row_tokens);
cudaError_t gw_kernel_drop(gw_queue queue, gw_drop drop, float *band_sums); /* which may be NULL */
cudaError_t gw_kernel_norm(gw_queue queue, gw_norm norm);
cudaError_t gw_kernel_norm_backward(gw_queue queue, gw_norm norm, gw_norm_gradients gradients,
                                    float *band_sums);
cudaError_t gw_kernel_gelu(gw_queue queue, gw_gelu gelu);
cudaError_t gw_kernel_gelu_backward(gw_queue queue, gw_gelu gelu, void *d_out, float *band_sums);
cudaError_t gw_kernel_swiglu(gw_queue queue, gw_swiglu swiglu);
cudaError_t gw_kernel_swiglu_backward(gw_queue queue, gw_swiglu swiglu, const void *d_out);
cudaError_t gw_kernel_cross_entropy(gw_queue queue, gw_cross_entropy loss, float *row_losses);

cudaError_t gw_kernel_route(gw_queue queue, gw_routing routing);
cudaError_t gw_kernel_route_backward(gw_queue queue, gw_routing routing,
                                     gw_routing_gradients gradients);
cudaError_t gw_kernel_balance_loss(gw_queue queue, gw_routing routing, const float *loads,
                                   double *sum);
cudaError_t gw_kernel_dispatch(gw_queue queue, gw_mixture mixture, float *d_weights);
cudaError_t gw_kernel_combine(gw_queue queue, gw_mixture mixture, bool accumulate);

/* `band_sums` is NULL, unless the gradient of a bias is wanted. */
cudaError_t gw_kernel_rotate(gw_queue queue, gw_attention attention, gw_rotation rotation,
                             float *band_sums);

/* `facts` is scratch for two values of each normalised head in each row. `band_sums` has the gains'
 * gradients for each such head apart. */
cudaError_t gw_kernel_norm_heads(gw_queue queue, gw_attention attention, gw_head_norm norm);
cudaError_t gw_kernel_norm_heads_backward(gw_queue queue, gw_attention attention, gw_head_norm norm,
                                          float *facts, float *band_sums);

/* cuBLAS wants each head's matrix at a fixed distance from the next. So attention moves between
 * [sequences, context, parts, heads, head_width], which is how the model has it, and
 * [parts, sequences, heads, context, padded_width], where the padding is 0. In the
 * model the second and third parts have only `kv_heads`: splitting repeats those, and merging adds
 * their gradients. */
typedef struct gw_head_shape {
    uint32_t sequences, context, parts, heads, kv_heads, head_width, padded_width;
} gw_head_shape;

/* `bias` and `band_sums` may be NULL. */
cudaError_t gw_kernel_split_heads(gw_queue queue, gw_head_shape shape, const void *rows,
                                  const float *bias, void *heads);
cudaError_t gw_kernel_merge_heads(gw_queue queue, gw_head_shape shape, const void *heads,
                                  void *rows);
cudaError_t gw_kernel_merge_gradients(gw_queue queue, gw_head_shape shape, const float *heads,
                                      void *rows, float *band_sums);

/* A tile of each head's scores: [matrices, queries, stride]. Query q sees the keys of its window,
 * up to first_query + q. */
typedef struct gw_score_tile {
    size_t matrices;
    uint32_t first_query, queries, stride; /* the stride is a multiple of 8 */
    float scale;
    void *scores;    /* become the softmax's weights */
    void *d_weights; /* unless NULL, become the scores' gradient */
    uint32_t window;

    /* Its masks need each matrix's head, and the positions before the tile's key 0. */
    gw_dropout dropout;
    uint32_t heads, first_key;
} gw_score_tile;

cudaError_t gw_kernel_softmax(gw_queue queue, gw_score_tile tile);

/* Attention over a cache, before and after the softmax of the tile's scores, which are fp32. */
cudaError_t gw_kernel_score_cache(gw_queue queue, gw_attention attention, gw_kv_cache cache,
                                  gw_score_tile tile);
cudaError_t gw_kernel_read_cache(gw_queue queue, gw_attention attention, gw_kv_cache cache,
                                 gw_score_tile tile);

/* These give the CPU's bits. */
cudaError_t gw_kernel_square_sum(gw_queue queue, const float *values, size_t count,
                                 double *tile_sums, double *sum);
cudaError_t gw_kernel_adamw(gw_queue queue, gw_adamw step);
cudaError_t gw_kernel_round_to_bf16(gw_queue queue, const float *values, size_t count,
                                    uint16_t *out);
cudaError_t gw_kernel_blend(gw_queue queue, gw_blend terms);
cudaError_t gw_kernel_ordered_matmul(gw_queue queue, gw_matmul product);
cudaError_t gw_kernel_fingerprint(gw_queue queue, const void *words, size_t count,
                                  size_t first_index, uint64_t *sum);

/* Fails if the codecs' kernels cannot run on the current GPU. */
cudaError_t gw_kernel_find_codecs(void);

/* Runs for one launch, which may have to wait for a gap between the backward pass's kernels. Their
 * bytes are aligned to 4, and their values only to their own size. */
#define GW_BATCH_RUNS 32

typedef struct gw_run_batch {
    gw_coding coding;
    uint32_t count;
    gw_run runs[GW_BATCH_RUNS];
    uint8_t *bytes[GW_BATCH_RUNS];
} gw_run_batch;

cudaError_t gw_kernel_encode(gw_queue queue, const gw_run_batch *batch);
cudaError_t gw_kernel_decode(gw_queue queue, const gw_run_batch *batch);

#ifdef __cplusplus
}
#endif
