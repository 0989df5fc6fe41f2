/* A matrix product with the CPU's bits. Compiled without contraction. A block takes a tile of the
 * result, and each of its threads a square of that. */
#include "worker/backend/cuda/common.cuh"

namespace {

constexpr unsigned SQUARE = 4, ACROSS = 16, TILE = SQUARE * ACROSS, DEPTH = 16;
static_assert(ACROSS * ACROSS == BLOCK_THREADS, "the threads' squares fill a tile");

/* Copies [DEPTH, TILE] values of an operand whose other side has `size`. Those beyond it are 0, and
 * change no sum. */
GW_DEVICE void stage(float *tile, const float *values, bool depth_is_major, size_t size,
                     size_t first, size_t depth, size_t first_depth) {
    for (unsigned at = threadIdx.x; at < DEPTH * TILE; at += BLOCK_THREADS) {
        unsigned down = depth_is_major ? at / TILE : at % DEPTH;
        unsigned along = depth_is_major ? at % TILE : at / DEPTH;
        size_t k = first_depth + down, i = first + along;
        bool exists = k < depth && i < size;
        tile[down * TILE + along] =
            exists ? values[depth_is_major ? k * size + i : i * depth + k] : 0;
    }
}

__global__ void ordered_matmul(gw_matmul p) {
    float *a = shared<float>(), *b = a + size_t{DEPTH} * TILE;
    size_t tiles_across = GW_DIVIDE_UP(p.n, TILE);
    size_t own_row = threadIdx.x / ACROSS * size_t{SQUARE},
           own_column = threadIdx.x % ACROSS * size_t{SQUARE};
    BY_BLOCK(tile, GW_DIVIDE_UP(p.m, TILE) * tiles_across) {
        size_t row = tile / tiles_across * TILE, column = tile % tiles_across * TILE;
        pack<float, SQUARE> sums[SQUARE] = {};
        for (size_t depth = 0; depth < p.k; depth += DEPTH) {
            stage(a, static_cast<const float *>(p.a), p.a_transposed, p.m, row, p.k, depth);
            stage(b, static_cast<const float *>(p.b), !p.b_transposed, p.n, column, p.k, depth);
            __syncthreads();
            for (size_t k = 0; k < DEPTH; k++) {
                auto left = load<float, SQUARE>(a, k * TILE + own_row);
                auto right = load<float, SQUARE>(b, k * TILE + own_column);
                EACH(i, 4) EACH(j, 4) sums[i].at[j] += left.at[i] * right.at[j];
            }
            __syncthreads();
        }
        EACH(i, 4) EACH(j, 4) {
            size_t m = row + own_row + i, n = column + own_column + j;
            if (m < p.m && n < p.n)
                static_cast<float *>(p.c)[m * p.n + n] = sums[i].at[j];
        }
    }
}

} // namespace

cudaError_t gw_kernel_ordered_matmul(gw_queue queue, gw_matmul product) {
    size_t tiles = size_t{GW_DIVIDE_UP(product.m, TILE)} * GW_DIVIDE_UP(product.n, TILE);
    return launch(queue, {tiles, BLOCK_THREADS, sizeof(float) * 2 * DEPTH * TILE}, ordered_matmul,
                  product);
}
