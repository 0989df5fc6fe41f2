/* Dropout outside attention. */
#include "worker/backend/cuda/common.cuh"

namespace {

/* Drops from N values in place, and returns them. */
template <typename T, int N>
GW_DEVICE pack<float, N> drop_pack(const gw_drop &d, uint32_t row, uint32_t column) {
    size_t at = static_cast<size_t>(row) * d.width + column;
    uint64_t mask = gw_dropout_mask(&d.dropout, row / d.context, 0);
    auto values = load<T, N>(d.values, at);
    if (d.bias && !d.backward)
        add_to(values, load<float, N>(d.bias, column));
    EACH(i, N) values.at[i] *= gw_dropout_factor(&d.dropout, mask, row % d.context, column + i);
    store<T>(d.values, at, values);
    return values;
}

template <typename T, int N> __global__ void drop(gw_drop d, size_t rows) {
    uint32_t packs = d.width / N;
    BY_THREAD(item, rows * packs) {
        drop_pack<T, N>(d, static_cast<uint32_t>(item / packs),
                        static_cast<uint32_t>(item % packs) * N);
    }
}

/* A thread goes down one pack of columns within a band, and adds them up for the bias. */
template <typename T, int N>
__global__ void drop_and_sum(gw_drop d, size_t rows, float *band_sums) {
    uint32_t packs = d.width / N;
    BY_THREAD(item, gw_band_count(rows) * packs) {
        auto first = static_cast<uint32_t>(item / packs * GW_BAND_ROWS);
        uint32_t column = static_cast<uint32_t>(item % packs) * N;
        pack<float, N> sum = {};
        for (uint32_t row = first; row < GW_MIN(first + GW_BAND_ROWS, rows); row++)
            add_to(sum, drop_pack<T, N>(d, row, column));
        store<float>(band_sums, item * N, sum);
    }
}

} // namespace

cudaError_t gw_kernel_drop(gw_queue queue, gw_drop d, float *band_sums) {
    size_t rows = static_cast<size_t>(d.sequences) * d.context,
           packs = d.width / pack_size(d.width);
    queue.half = queue.half && !d.is_float;
    if (band_sums)
        return launch(queue, for_threads(gw_band_count(rows) * packs),
                      INSTANCE(drop_and_sum, queue, d.width), d, rows, band_sums);
    return launch(queue, for_threads(rows * packs), INSTANCE(drop, queue, d.width), d, rows);
}
