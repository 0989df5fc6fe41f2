/* The norm, the activations, and sums over rows. */
#include "worker/backend/cuda/common.cuh"

namespace {

constexpr unsigned BAND_GROUPS = 16;

/* A block takes 32 columns. Each of its warps adds every 16th band, and the first adds those up. */
__global__ void add_bands(const float *band_sums, size_t bands, gw_totals totals) {
    float *group_sums = shared<float>();
    size_t stripes = GW_DIVIDE_UP(totals.width, WARP);
    unsigned lane = threadIdx.x % WARP, group = threadIdx.x / WARP;
    BY_BLOCK(item, totals.count * stripes) {
        size_t which = item / stripes, column = item % stripes * WARP + lane;
        float *total = which == 0 ? totals.each[0] : which == 1 ? totals.each[1] : totals.each[2];
        float sum = 0;
        for (size_t band = group; band < bands && column < totals.width; band += BAND_GROUPS)
            sum += band_sums[(band * totals.count + which) * totals.width + column];
        group_sums[threadIdx.x] = sum;
        __syncthreads();
        if (group == 0 && column < totals.width && total) {
            for (unsigned other = 1; other < BAND_GROUPS; other++)
                sum += group_sums[other * WARP + lane];
            total[column] += sum;
        }
        __syncthreads();
    }
}

template <typename T, int N>
GW_DEVICE pack<float, N> add_branch(const gw_norm &n, size_t row, uint32_t column) {
    auto x = load<float, N>(n.residual, row * n.width + column);
    if (n.branch) {
        auto branch = load<T, N>(n.branch, row * n.width + column);
        if (n.branch_bias)
            add_to(branch, load<float, N>(n.branch_bias, column));
        add_to(x, branch);
    }
    return x;
}

/* A warp takes a row. Each lane holds its first packs in registers, and reads any more again. */
template <typename T, int N, uint32_t HELD = 4> __global__ void norm(gw_norm n) {
    constexpr uint32_t STEP = WARP * N;
    uint32_t first = threadIdx.x % WARP * N;
    BY_WARP(row, n.rows) {
        pack<float, N> held[HELD] = {};
        EACH(p, int{HELD}) {
            if (first + p * STEP < n.width)
                held[p] = add_branch<T, N>(n, row, first + p * STEP);
        }
        auto each_pack = [&](auto visit) {
            EACH(p, int{HELD}) {
                if (first + p * STEP < n.width)
                    visit(held[p], first + p * STEP);
            }
            for (uint32_t column = first + HELD * STEP; column < n.width; column += STEP)
                visit(add_branch<T, N>(n, row, column), column);
        };
        float sum = 0, squares = 0;
        each_pack([&](pack<float, N> x, uint32_t) { EACH(i, N) sum += x.at[i]; });
        float mean = n.is_rms ? 0 : warp_sum(sum) / static_cast<float>(n.width);
        each_pack([&](pack<float, N> x, uint32_t) {
            EACH(i, N) squares += (x.at[i] - mean) * (x.at[i] - mean);
        });
        float inverse = 1 / sqrtf(warp_sum(squares) / static_cast<float>(n.width) + n.epsilon);
        each_pack([&](pack<float, N> x, uint32_t column) {
            auto gain = load<float, N>(n.gain, column);
            auto bias = n.is_rms ? pack<float, N>{} : load<float, N>(n.bias, column);
            if (n.branch)
                store<float>(n.x, row * n.width + column, x);
            EACH(i, N) x.at[i] = (x.at[i] - mean) * inverse * gain.at[i] + bias.at[i];
            store<T>(n.out, row * n.width + column, x);
        });
        if (first == 0) {
            n.moments[2 * row] = mean;
            n.moments[2 * row + 1] = inverse;
        }
    }
}

struct row_facts {
    float mean, inverse, mean_sum, mean_dot;
};

template <typename T, int N>
__device__ row_facts study_row(const gw_norm &n, const void *d_out_rows, size_t row) {
    float mean = n.moments[2 * row], inverse = n.moments[2 * row + 1], sum = 0, dot = 0;
#pragma unroll 3
    for (uint32_t column = threadIdx.x % WARP * N; column < n.width; column += WARP * N) {
        auto d_out = load<T, N>(d_out_rows, row * n.width + column);
        auto x = load<float, N>(n.x, row * n.width + column), gain = load<float, N>(n.gain, column);
        EACH(i, N) {
            sum += d_out.at[i] * gain.at[i];
            dot += d_out.at[i] * gain.at[i] * (x.at[i] - mean);
        }
    }
    float share = 1 / static_cast<float>(n.width);
    return {mean, inverse, n.is_rms ? 0 : warp_sum(sum) * share, warp_sum(dot) * inverse * share};
}

constexpr unsigned STUDIED_ROWS = BLOCK_THREADS / WARP;

/* Goes down one pack of columns of the studied rows, and carries their sums on. */
template <typename T, int N>
GW_DEVICE void norm_columns(const gw_norm &n, const gw_norm_gradients &g, const row_facts *facts,
                            size_t first, uint32_t column, pack<float, N> (&sums)[3]) {
    struct inputs {
        pack<T, N> d_out;
        pack<float, N> x, d_x;
    };
    auto at = [&](uint32_t row) { return (first + row) * n.width + column; };
    auto read = [&](uint32_t row) {
        return inputs{load_stored<T, N>(g.d_out, at(row)), load<float, N>(n.x, at(row)),
                      g.accumulate ? load<float, N>(g.d_x, at(row)) : pack<float, N>{}};
    };
    pack<float, N> gain = load<float, N>(n.gain, column);
    reading_ahead<2>(GW_MIN(n.rows - first, STUDIED_ROWS), read, [&](uint32_t row, inputs own) {
        row_facts f = facts[row];
        pack<float, N> d_out = widen(own.d_out), d_x = own.d_x;
        EACH(i, N) {
            float unit = (own.x.at[i] - f.mean) * f.inverse;
            d_x.at[i] += (d_out.at[i] * gain.at[i] - f.mean_sum - unit * f.mean_dot) * f.inverse;
            sums[0].at[i] += d_out.at[i] * unit;
        }
        add_to(sums[1], d_out);
        add_to(sums[2], d_x);
        store<float>(g.d_x, at(row), d_x);
        if (g.d_branch)
            store<T>(g.d_branch, at(row), d_x);
    });
}

/* A block takes a band: first its warps go along a row each, and then its threads down the columns,
 * while those rows are still in the cache. */
template <typename T, int N>
__global__ void __launch_bounds__(BLOCK_THREADS, 4)
    norm_backward(gw_norm n, gw_norm_gradients g, float *band_sums) {
    row_facts *facts = shared<row_facts>();
    BY_BLOCK(band, gw_band_count(n.rows)) {
        size_t start = band * GW_BAND_ROWS, end = GW_MIN(start + GW_BAND_ROWS, n.rows);
        for (size_t first = start; first < end; first += STUDIED_ROWS) {
            if (first + threadIdx.x / WARP < end) {
                row_facts studied = study_row<T, N>(n, g.d_out, first + threadIdx.x / WARP);
                if (threadIdx.x % WARP == 0)
                    facts[threadIdx.x / WARP] = studied;
            }
            __syncthreads();
            for (uint32_t column = threadIdx.x * N; column < n.width; column += blockDim.x * N) {
                auto at = [&](int total) { return (band * 3 + total) * n.width + column; };
                pack<float, N> sums[3] = {};
                if (first > start)
                    EACH(i, 3) sums[i] = load<float, N>(band_sums, at(i));
                norm_columns<T>(n, g, facts, first, column, sums);
                EACH(i, 3) store<float>(band_sums, at(i), sums[i]);
            }
            __syncthreads();
        }
    }
}

GW_DEVICE float sigmoid(float x) {
    return __fdividef(1, 1 + __expf(fminf(-x, 80)));
}

GW_DEVICE float gelu_gate(float x) {
    return sigmoid(x * (GW_GELU_LINEAR + GW_GELU_CUBIC * x * x));
}

template <typename T, int N> __global__ void gelu(gw_gelu g) {
    BY_THREAD(item, static_cast<size_t>(g.rows) * g.width / N) {
        auto x = load<T, N>(g.in, item * N);
        add_to(x, load<float, N>(g.bias, item % (g.width / N) * N));
        EACH(i, N) x.at[i] *= gelu_gate(x.at[i]);
        store<T>(g.out, item * N, x);
    }
}

/* A thread goes down one pack of columns within a band. */
template <typename T, int N>
__global__ void gelu_backward(gw_gelu g, void *d_out, float *band_sums) {
    uint32_t packs = g.width / N;
    BY_THREAD(item, gw_band_count(g.rows) * packs) {
        size_t first = item / packs * GW_BAND_ROWS, column = item % packs * N;
        pack<float, N> bias = load<float, N>(g.bias, column), sum = {};
        auto at = [&](uint32_t row) { return (first + row) * g.width + column; };
        struct inputs {
            pack<T, N> in, d;
        };
        auto read = [&](uint32_t row) {
            return inputs{load_stored<T, N>(g.in, at(row)), load_stored<T, N>(d_out, at(row))};
        };
        reading_ahead<4>(GW_MIN(g.rows - first, GW_BAND_ROWS), read, [&](uint32_t row, inputs own) {
            auto in = widen(own.in), d = widen(own.d);
            EACH(i, N) {
                float x = in.at[i] + bias.at[i], gate = gelu_gate(x);
                d.at[i] *=
                    gate + x * (GW_GELU_LINEAR + 3 * GW_GELU_CUBIC * x * x) * gate * (1 - gate);
            }
            add_to(sum, d);
            store<T>(d_out, at(row), d);
        });
        store<float>(band_sums, item * N, sum);
    }
}

/* Where the gate is for the output at `index`. */
GW_DEVICE size_t gate_index(const gw_swiglu &s, size_t index) {
    return index + index / s.width * s.width;
}

template <typename T, int N> __global__ void swiglu(gw_swiglu s) {
    BY_THREAD(item, static_cast<size_t>(s.rows) * s.width / N) {
        size_t at = gate_index(s, item * N);
        auto gate = load<T, N>(s.in, at), up = load<T, N>(s.in, at + s.width);
        EACH(i, N) up.at[i] *= gate.at[i] * sigmoid(gate.at[i]);
        store<T>(s.out, item * N, up);
    }
}

template <typename T, int N> __global__ void swiglu_backward(gw_swiglu s, const void *d_out) {
    BY_THREAD(item, static_cast<size_t>(s.rows) * s.width / N) {
        size_t at = gate_index(s, item * N);
        auto gate = load<T, N>(s.in, at), up = load<T, N>(s.in, at + s.width);
        auto d_gate = load<T, N>(d_out, item * N), d_up = d_gate;
        EACH(i, N) {
            float open = sigmoid(gate.at[i]);
            d_gate.at[i] *= up.at[i] * open * (1 + gate.at[i] * (1 - open));
            d_up.at[i] *= gate.at[i] * open;
        }
        store<T>(s.in, at, d_gate);
        store<T>(s.in, at + s.width, d_up);
    }
}

} // namespace

cudaError_t gw_kernel_add_bands(gw_queue queue, const float *band_sums, size_t bands,
                                gw_totals totals) {
    constexpr unsigned threads = BAND_GROUPS * WARP;
    size_t stripes = GW_DIVIDE_UP(totals.width, WARP);
    return launch(queue, {totals.count * stripes, threads, threads * sizeof(float)}, add_bands,
                  band_sums, bands, totals);
}

cudaError_t gw_kernel_norm(gw_queue queue, gw_norm n) {
    bool is_wide = queue.half && n.width % 8 == 0 && n.width > 1024;
    return launch(queue, for_warps(n.rows),
                  is_wide ? norm<bf16, 8, 8> : INSTANCE(norm, queue, n.width), n);
}

/* Packs of 4, since the threads of a band would be too few with 8. */
cudaError_t gw_kernel_norm_backward(gw_queue queue, gw_norm n, gw_norm_gradients gradients,
                                    float *band_sums) {
    return launch(queue, {gw_band_count(n.rows), BLOCK_THREADS, STUDIED_ROWS * sizeof(row_facts)},
                  INSTANCE_OF(norm_backward, queue, n.width, 4), n, gradients, band_sums);
}

cudaError_t gw_kernel_gelu(gw_queue queue, gw_gelu g) {
    return launch(queue, for_threads(static_cast<size_t>(g.rows) * g.width / pack_size(g.width)),
                  INSTANCE(gelu, queue, g.width), g);
}

cudaError_t gw_kernel_gelu_backward(gw_queue queue, gw_gelu g, void *d_out, float *band_sums) {
    return launch(queue, for_threads(gw_band_count(g.rows) * g.width / pack_size(g.width)),
                  INSTANCE(gelu_backward, queue, g.width), g, d_out, band_sums);
}

cudaError_t gw_kernel_swiglu(gw_queue queue, gw_swiglu s) {
    return launch(queue, for_threads(static_cast<size_t>(s.rows) * s.width / pack_size(s.width)),
                  INSTANCE(swiglu, queue, s.width), s);
}

cudaError_t gw_kernel_swiglu_backward(gw_queue queue, gw_swiglu s, const void *d_out) {
    return launch(queue, for_threads(static_cast<size_t>(s.rows) * s.width / pack_size(s.width)),
                  INSTANCE(swiglu_backward, queue, s.width), s, d_out);
}
