/* The two ends of the model, which read the tokens: the embedding and the loss. */
#include "worker/backend/cuda/common.cuh"

namespace {

/* Finding a token's rows takes time that is quadratic in the rows, so they come in slabs. */
constexpr size_t SLAB_ROWS = 8192;

template <int N> __global__ void embed(gw_embedding e) {
    uint32_t packs = e.width / N;
    BY_THREAD(item, gw_token_rows(e.tokens) * packs) {
        size_t row = item / packs, column = item % packs * N, width = e.width;
        auto x = load<float, N>(e.token_table, gw_input_token(e.tokens, row) * width + column);
        if (e.position_table)
            add_to(x, load<float, N>(e.position_table, row % e.tokens.context * width + column));
        store<float>(e.x, item * N, x);
    }
}

template <int N> __global__ void add_to_positions(gw_embedding d) {
    size_t sequence_values = static_cast<size_t>(d.tokens.context) * d.width;
    BY_THREAD(item, sequence_values / N) {
        auto sum = load<float, N>(d.position_table, item * N);
        for (uint32_t sequence = 0; sequence < d.tokens.sequences; sequence++)
            add_to(sum, load<float, N>(d.x, sequence * sequence_values + item * N));
        store<float>(d.position_table, item * N, sum);
    }
}

__global__ void list_inputs(gw_tokens tokens, uint32_t *row_tokens) {
    BY_THREAD(row, gw_token_rows(tokens)) {
        row_tokens[row] = gw_input_token(tokens, row);
    }
}

/* A bit for each of the 32 rows from `first` on that lies before `end` and has this token. */
GW_DEVICE unsigned rows_with(uint32_t token, const uint32_t *row_tokens, uint32_t first,
                             uint32_t end) {
    uint32_t row = first + threadIdx.x % WARP;
    return __ballot_sync(ALL_LANES, row < end && row_tokens[row] == token);
}

/* For the first row that has a token, one more than the last such row; and otherwise 0. */
__global__ void find_ends(const uint32_t *row_tokens, uint32_t rows, uint32_t *ends) {
    BY_WARP(row, rows) {
        uint32_t token = row_tokens[row], end = 0;
        bool has_earlier = false;
#pragma unroll 8
        for (uint32_t other = threadIdx.x % WARP; other < rows; other += WARP) {
            bool matches = row_tokens[other] == token;
            end = matches ? other + 1 : end;
            has_earlier |= matches && other < row;
        }
        end = warp_max_bits(end);
        has_earlier = __ballot_sync(ALL_LANES, has_earlier);
        if (threadIdx.x % WARP == 0)
            ends[row] = has_earlier ? 0 : end;
    }
}

/* The first row that has a token adds all that token's rows, in their order, so there are no
 * atomics. A warp takes a stripe of one row's columns. */
template <int N>
__global__ void add_to_tokens(float *table, const float *d_x, const uint32_t *row_tokens,
                              const uint32_t *ends, uint32_t rows, uint32_t width,
                              gw_pad_token pad) {
    size_t stripes = GW_DIVIDE_UP(width, WARP * N);
    BY_WARP(item, rows * stripes) {
        auto row = static_cast<uint32_t>(item / stripes);
        uint32_t token = row_tokens[row];
        size_t column = (item % stripes * WARP + threadIdx.x % WARP) * N;
        uint32_t end = ends[row];
        bool inside = column < width;
        if (end == 0 || gw_is_pad(pad, token))
            continue;
        size_t at = static_cast<size_t>(token) * width + column;
        auto sum = inside ? load<float, N>(table, at) : pack<float, N>{};
        for (uint32_t first = row; first < end; first += WARP) {
            for (unsigned found = rows_with(token, row_tokens, first, end); found && inside;
                 found &= found - 1) {
                size_t match = first + __ffs(static_cast<int>(found)) - 1;
                add_to(sum, load<float, N>(d_x, match * width + column));
            }
        }
        if (inside)
            store<float>(table, at, sum);
    }
}

/* A block takes a row, which it reads once for the softmax's terms. It reads it again for the
 * gradient from the end, which is likeliest to be in the cache still. */
template <typename T, int N>
__global__ void __launch_bounds__(1024) cross_entropy(gw_cross_entropy c, float *row_losses) {
    uint32_t first = threadIdx.x * N, step = blockDim.x * N;
    auto packs_below = [&](uint32_t end) {
        return first < end ? GW_DIVIDE_UP(end - first, step) : 0;
    };
    uint32_t real_packs = packs_below(c.vocab), packs = packs_below(c.padded_vocab);
    BY_BLOCK(row, c.rows) {
        T *logits = static_cast<T *>(c.logits) + row * c.padded_vocab;
        uint32_t target = gw_target_token(c.tokens, c.first_row + row);
        float target_logit = widen(logits[target]);
        running_softmax own;
        reading_ahead<3>(
            real_packs, [&](uint32_t p) { return load_stored<T, N>(logits, first + p * step); },
            [&](uint32_t p, pack<T, N> stored) {
                if (first + p * step + N <= c.vocab)
                    own.take(widen(stored), {}, N);
                else
                    own.take(widen(stored), {}, c.vocab - first - p * step);
            });
        own.raise_to(across_block(own.top, -INFINITY, warp_max));
        float sum = across_block(own.sum, 0.0F, warp_sum<float>), inverse = 1 / sum;
        if (threadIdx.x == 0)
            row_losses[row] = logf(sum) + (own.top - target_logit);
        auto column_of = [&](uint32_t p) { return first + (packs - 1 - p) * step; };
        reading_ahead<3>(
            c.gradient_scale != 0 ? packs : 0,
            [&](uint32_t p) { return load_stored<T, N>(logits, column_of(p)); },
            [&](uint32_t p, pack<T, N> stored) {
                uint32_t column = column_of(p);
                auto d = widen(stored);
                EACH(i, N) d.at[i] = __expf(d.at[i] - own.top) * inverse;
                if (column + N > c.vocab || target - column < N)
                    EACH(i, N)
                d.at[i] = column + i < c.vocab ? d.at[i] - (column + i == target) : 0;
                EACH(i, N) d.at[i] *= c.gradient_scale;
                store<T>(logits, column, d);
            });
    }
}

/* One block. */
__global__ void add_losses(const float *row_losses, size_t rows, double *loss_sum) {
    double sum = 0;
    BY_THREAD(row, rows) {
        sum += row_losses[row];
    }
    sum = across_block(sum, 0.0, warp_sum<double>);
    if (threadIdx.x == 0)
        *loss_sum += sum;
}

} // namespace

cudaError_t gw_kernel_embed(gw_queue queue, gw_embedding e) {
    unsigned n = e.width % 4 == 0 ? 4 : 1;
    return launch(queue, for_threads(gw_token_rows(e.tokens) * e.width / n),
                  n == 4 ? embed<4> : embed<1>, e);
}

cudaError_t gw_kernel_embed_backward(gw_queue queue, gw_embedding d, uint32_t *row_tokens) {
    unsigned n = d.width % 4 == 0 ? 4 : 1;
    size_t rows = gw_token_rows(d.tokens);
    CUDA_TRY(launch(queue, for_threads(rows), list_inputs, d.tokens, row_tokens));
    for (size_t first = 0; first < rows; first += SLAB_ROWS) {
        auto slab = static_cast<uint32_t>(GW_MIN(SLAB_ROWS, rows - first));
        uint32_t *ends = row_tokens + rows;
        CUDA_TRY(launch(queue, for_warps(slab), find_ends, row_tokens + first, slab, ends));
        CUDA_TRY(launch(queue, for_warps(size_t{slab} * GW_DIVIDE_UP(d.width, WARP * n)),
                        n == 4 ? add_to_tokens<4> : add_to_tokens<1>, d.token_table,
                        d.x + first * d.width, row_tokens + first, ends, slab, d.width, d.pad));
    }
    if (!d.position_table)
        return cudaSuccess;
    return launch(queue, for_threads(static_cast<size_t>(d.tokens.context) * d.width / n),
                  n == 4 ? add_to_positions<4> : add_to_positions<1>, d);
}

cudaError_t gw_kernel_cross_entropy(gw_queue queue, gw_cross_entropy c, float *row_losses) {
    size_t rows = c.rows;
    unsigned threads = GW_MIN(GW_ROUND_UP(c.padded_vocab / pack_size(c.padded_vocab), WARP), 1024);
    CUDA_TRY(launch(queue, {rows, threads, WARP * sizeof(float)},
                    INSTANCE(cross_entropy, queue, c.padded_vocab), c, row_losses));
    return launch(queue, {1, 1024, WARP * sizeof(double)}, add_losses, row_losses, rows,
                  c.loss_sum);
}
