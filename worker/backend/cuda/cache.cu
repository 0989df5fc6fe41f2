/* Attention for the few rows that continue a sequence, over its cached keys and values. */
#include "worker/backend/cuda/common.cuh"

namespace {

template <typename T, int N>
GW_DEVICE pack<float, N> load_qkv(const gw_attention &a, size_t row, size_t column) {
    auto values = load<T, N>(a.qkv, row * gw_qkv_width(&a) + column);
    if (a.bias)
        add_to(values, load<float, N>(a.bias, column));
    return values;
}

/* `kv_slice` counts heads through the keys and the values. */
GW_DEVICE size_t cached_row(const gw_attention &a, const gw_kv_cache &cache, size_t kv_slice,
                            size_t position) {
    return (kv_slice * cache.positions + position) * a.head_width;
}

template <typename T, int N> __global__ void append(gw_attention a, gw_kv_cache cache) {
    size_t width = size_t{2} * a.kv_heads * a.head_width;
    BY_THREAD(item, a.context * width / N) {
        size_t row = item * N / width, column = item * N % width;
        store<float>(cache.values,
                     cached_row(a, cache, column / a.head_width, cache.known + row) +
                         column % a.head_width,
                     load_qkv<T, N>(a, row, static_cast<size_t>(a.heads) * a.head_width + column));
    }
}

/* A thread takes one query and one key. */
template <typename T, int N>
__global__ void score(gw_attention a, gw_kv_cache cache, gw_score_tile t) {
    BY_THREAD(item, t.matrices * t.queries * t.stride) {
        size_t key = item % t.stride, row = item / t.stride % t.queries;
        size_t head = item / t.stride / t.queries;
        size_t start = cached_row(a, cache, head / (a.heads / a.kv_heads), key);
        uint32_t query = cache.known + static_cast<uint32_t>(row);
        bool is_seen = key <= query && key >= gw_oldest_key(query, a.window);
        float dot = 0;
        for (uint32_t at = 0; at < a.head_width && is_seen; at += N) {
            auto q = load_qkv<T, N>(a, row, head * a.head_width + at);
            auto k = load<float, N>(cache.values, start + at);
            EACH(i, N) dot += q.at[i] * k.at[i];
        }
        static_cast<float *>(t.scores)[item] = dot;
    }
}

/* A thread takes one value of the output. */
template <typename T> __global__ void weigh(gw_attention a, gw_kv_cache cache, gw_score_tile t) {
    BY_THREAD(item, static_cast<size_t>(a.context) * a.heads * a.head_width) {
        size_t head = item / a.head_width % a.heads, row = item / a.head_width / a.heads;
        const float *weights = static_cast<float *>(t.scores) + (head * t.queries + row) * t.stride;
        const float *values = cache.values + item % a.head_width +
                              cached_row(a, cache, a.kv_heads + head / (a.heads / a.kv_heads), 0);
        uint32_t query = cache.known + static_cast<uint32_t>(row);
        float sum = 0;
        for (size_t key = gw_oldest_key(query, a.window); key <= query; key++)
            sum += weights[key] * values[key * a.head_width];
        narrow(static_cast<T *>(a.out)[item], sum);
    }
}

} // namespace

cudaError_t gw_kernel_score_cache(gw_queue queue, gw_attention a, gw_kv_cache cache,
                                  gw_score_tile tile) {
    size_t added = size_t{2} * a.kv_heads * a.head_width * a.context;
    CUDA_TRY(launch(queue, for_threads(added / pack_size(a.head_width)),
                    INSTANCE(append, queue, a.head_width), a, cache));
    return launch(queue, for_threads(tile.matrices * tile.queries * tile.stride),
                  INSTANCE(score, queue, a.head_width), a, cache, tile);
}

cudaError_t gw_kernel_read_cache(gw_queue queue, gw_attention a, gw_kv_cache cache,
                                 gw_score_tile tile) {
    return launch(queue, for_threads(static_cast<size_t>(a.context) * a.heads * a.head_width),
                  queue.half ? weigh<bf16> : weigh<float>, a, cache, tile);
}
