/* What attention needs besides its matrix products. */
#include "worker/backend/cuda/common.cuh"

namespace {

GW_DEVICE size_t row_count(const gw_head_shape &s) {
    return static_cast<size_t>(s.sequences) * s.context;
}

/* Where a row begins in one head's matrix. `slice` counts heads through all the parts. */
GW_DEVICE size_t head_row(const gw_head_shape &s, uint32_t row, uint32_t slice) {
    size_t matrix =
        (static_cast<size_t>(slice / s.heads) * s.sequences + row / s.context) * s.heads +
        slice % s.heads;
    return (matrix * s.context + row % s.context) * s.padded_width;
}

/* Of the model's rows. */
GW_SHARED uint32_t row_width(const gw_head_shape &s) {
    return (s.heads + (s.parts - 1) * s.kv_heads) * s.head_width;
}

/* How many slices the model's slice `own` is repeated as. */
GW_DEVICE uint32_t repeats(const gw_head_shape &s, uint32_t own) {
    return own < s.heads ? 1 : s.heads / s.kv_heads;
}

template <typename T, int N>
__global__ void split_heads(gw_head_shape s, const void *rows, const float *bias, void *heads) {
    uint32_t slices = s.parts * s.heads, packs = s.padded_width / N, row_packs = slices * packs;
    BY_THREAD(item, row_count(s) * row_packs) {
        auto row = static_cast<uint32_t>(item / row_packs);
        auto within_row = static_cast<uint32_t>(item % row_packs);
        uint32_t slice = within_row / packs, within = within_row % packs * N;
        uint32_t own = slice < s.heads ? slice : s.heads + (slice - s.heads) / repeats(s, slice);
        uint32_t column = own * s.head_width + within;
        pack<float, N> values = {};
        if (within < s.head_width) {
            values = load<T, N>(rows, static_cast<size_t>(row) * row_width(s) + column);
            if (bias)
                add_to(values, load<float, N>(bias, column));
        }
        store<T>(heads, head_row(s, row, slice) + within, values);
    }
}

template <typename T, int N>
__global__ void merge_heads(gw_head_shape s, const void *heads, void *rows) {
    uint32_t packs = s.parts * s.heads * s.head_width / N;
    BY_THREAD(item, row_count(s) * packs) {
        auto row = static_cast<uint32_t>(item / packs),
             column = static_cast<uint32_t>(item % packs * N);
        store<T>(
            rows, item * N,
            load<T, N>(heads, head_row(s, row, column / s.head_width) + column % s.head_width));
    }
}

/* A thread goes down one pack of columns within a band, and adds them up for the bias. */
template <typename T, int N>
__global__ void merge_gradients(gw_head_shape s, const float *__restrict__ heads, void *rows,
                                float *band_sums) {
    uint32_t width = row_width(s), packs = width / N;
    BY_THREAD(item, gw_band_count(row_count(s)) * packs) {
        auto first = static_cast<uint32_t>(item / packs * GW_BAND_ROWS);
        auto column = static_cast<uint32_t>(item % packs * N);
        uint32_t own = column / s.head_width, within = column % s.head_width;
        uint32_t slice = own < s.heads ? own : s.heads + (own - s.heads) * repeats(s, own);
        pack<float, N> sum = {};
        for (uint32_t row = first; row < GW_MIN(first + GW_BAND_ROWS, row_count(s)); row++) {
            auto d = load<float, N>(heads, head_row(s, row, slice) + within);
            for (uint32_t other = 1; other < repeats(s, own); other++)
                add_to(d, load<float, N>(heads, head_row(s, row, slice + other) + within));
            add_to(sum, d);
            store<T>(rows, static_cast<size_t>(row) * width + column, d);
        }
        if (band_sums)
            store<float>(band_sums, item * N, sum);
    }
}

template <typename T, int N>
GW_DEVICE pack<float, N> load_scores(const gw_score_tile &t, size_t start, uint32_t key,
                                     uint32_t oldest) {
    auto scores = load<T, N>(t.scores, start + key);
    EACH(i, N) scores.at[i] = key + i < oldest ? -INFINITY : scores.at[i] * t.scale;
    return scores;
}

template <int N>
GW_DEVICE pack<float, N> after_dropout(const gw_score_tile &t, uint64_t mask, uint32_t query,
                                       uint32_t key, pack<float, N> values) {
    if (t.dropout.threshold)
        EACH(i, N)
    values.at[i] *= gw_dropout_factor(&t.dropout, mask, t.first_key + query, t.first_key + key + i);
    return values;
}

GW_DEVICE uint64_t mask_of(const gw_score_tile &t, size_t matrix) {
    return t.dropout.threshold
               ? gw_dropout_mask(&t.dropout, static_cast<uint32_t>(matrix / t.heads),
                                 static_cast<uint32_t>(matrix % t.heads))
               : 0;
}

/* A warp takes a row. What a query may not see has no effect, and becomes 0. */
template <typename T, bool BACKWARD> __global__ void softmax(gw_score_tile t) {
    constexpr int N = 16 / sizeof(T);
    uint32_t first = threadIdx.x % WARP * N;
    BY_WARP(row, t.matrices * t.queries) {
        size_t start = row * t.stride;
        uint32_t visible = t.first_query + static_cast<uint32_t>(row % t.queries) + 1;
        uint32_t oldest = gw_oldest_key(visible - 1, t.window);
        uint64_t mask = mask_of(t, row / t.queries);
        auto load_gradients = [&](uint32_t key) {
            return BACKWARD ? after_dropout(t, mask, visible - 1, key,
                                            load<T, N>(t.d_weights, start + key))
                            : pack<float, N>{};
        };
        running_softmax own;
        for (uint32_t key = oldest / N * N + first; key < visible; key += WARP * N)
            own.take(load_scores<T, N>(t, start, key, oldest), load_gradients(key), visible - key);
        own.raise_to(warp_max(own.top));
        float inverse = 1 / warp_sum(own.sum), dot = BACKWARD ? warp_sum(own.dot) * inverse : 0;
        for (uint32_t key = first; key < t.stride; key += WARP * N) {
            pack<float, N> weights = {}, d = {};
            if (key < visible && key + N > oldest) {
                weights = load_scores<T, N>(t, start, key, oldest);
                d = load_gradients(key);
            }
            EACH(i, N) {
                bool seen = key + i < visible && key + i >= oldest;
                weights.at[i] = seen ? __expf(weights.at[i] - own.top) * inverse : 0;
                d.at[i] = seen ? (d.at[i] - dot) * weights.at[i] * t.scale : 0;
            }
            store<T>(t.scores, start + key, after_dropout(t, mask, visible - 1, key, weights));
            if (BACKWARD)
                store<T>(t.d_weights, start + key, d);
        }
    }
}

size_t packs_across(gw_head_shape s, uint32_t head_width) {
    return static_cast<size_t>(s.parts) * s.heads * head_width / pack_size(s.head_width);
}

} // namespace

cudaError_t gw_kernel_split_heads(gw_queue queue, gw_head_shape s, const void *rows,
                                  const float *bias, void *heads) {
    return launch(queue, for_threads(packs_across(s, s.padded_width) * s.sequences * s.context),
                  INSTANCE(split_heads, queue, s.head_width), s, rows, bias, heads);
}

cudaError_t gw_kernel_merge_heads(gw_queue queue, gw_head_shape s, const void *heads, void *rows) {
    return launch(queue, for_threads(packs_across(s, s.head_width) * s.sequences * s.context),
                  INSTANCE(merge_heads, queue, s.head_width), s, heads, rows);
}

cudaError_t gw_kernel_merge_gradients(gw_queue queue, gw_head_shape s, const float *heads,
                                      void *rows, float *band_sums) {
    size_t bands = gw_band_count(static_cast<size_t>(s.sequences) * s.context);
    return launch(queue, for_threads(row_width(s) / pack_size(s.head_width) * bands),
                  INSTANCE(merge_gradients, queue, s.head_width), s, heads, rows, band_sums);
}

cudaError_t gw_kernel_softmax(gw_queue queue, gw_score_tile tile) {
    auto forward = queue.half ? softmax<bf16, false> : softmax<float, false>;
    auto backward = queue.half ? softmax<bf16, true> : softmax<float, true>;
    return launch(queue, for_warps(tile.matrices * tile.queries),
                  tile.d_weights ? backward : forward, tile);
}
