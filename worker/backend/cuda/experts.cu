/* The router, and rows on their way to experts and back. */
#include "worker/backend/cuda/common.cuh"
#include "worker/backend/routing.h"

namespace {

/* There are few experts, so a thread takes a row. */
__global__ void route(gw_routing r) {
    BY_THREAD(row, r.rows) {
        float *chances = r.chances + row * r.experts, top = -INFINITY, sum = 0;
        for (uint32_t expert = 0; expert < r.experts; expert++)
            top = fmaxf(top, chances[expert]);
        for (uint32_t expert = 0; expert < r.experts; expert++) {
            chances[expert] = __expf(chances[expert] - top);
            sum += chances[expert];
        }
        for (uint32_t expert = 0; expert < r.experts; expert++)
            chances[expert] /= sum;
        gw_choose_experts(&r, row);
    }
}

template <typename T> __global__ void route_backward(gw_routing r, gw_routing_gradients g) {
    BY_THREAD(row, r.rows) {
        float expected_load = gw_expected_load(&r, g.loads, row);
        for (uint32_t expert = 0; expert < r.experts; expert++)
            narrow(static_cast<T *>(g.d_logits)[row * r.experts + expert],
                   gw_logit_gradient(&r, &g, row, expert, expected_load));
    }
}

/* One block. */
__global__ void __launch_bounds__(1024)
    balance_loss(gw_routing r, const float *loads, double *total) {
    double sum = 0;
    BY_THREAD(row, r.rows) {
        sum += gw_expected_load(&r, loads, row);
    }
    sum = across_block(sum, 0.0, warp_sum<double>);
    if (threadIdx.x == 0)
        *total += sum;
}

/* A warp takes a place. */
template <typename T, int N> __global__ void dispatch(gw_mixture m, float *d_weights) {
    BY_WARP(place, m.place_count) {
        uint32_t choice = m.sources[place];
        bool is_padding = choice == GW_NO_CHOICE, has_dot = d_weights && !is_padding;
        float weight = m.weights && !is_padding ? m.weights[choice] : 1, dot = 0;
        size_t from = static_cast<size_t>(choice / m.chosen) * m.width, to = place * m.width;
        for (uint32_t column = threadIdx.x % WARP * N; column < m.width; column += WARP * N) {
            auto values = is_padding ? pack<float, N>{} : load<T, N>(m.unsorted, from + column);
            auto held = has_dot ? load<T, N>(m.sorted, to + column) : pack<float, N>{};
            EACH(i, N) {
                dot += values.at[i] * held.at[i];
                values.at[i] *= weight;
            }
            store<T>(m.sorted, to + column, values);
        }
        if (!has_dot)
            continue;
        dot = warp_sum(dot);
        if (threadIdx.x % WARP == 0)
            d_weights[choice] = dot;
    }
}

template <typename T, int N> __global__ void combine(gw_mixture m, bool accumulate) {
    BY_THREAD(item, static_cast<size_t>(m.rows) * m.width / N) {
        size_t row = item * N / m.width, column = item * N % m.width;
        auto sum = accumulate ? load<T, N>(m.unsorted, item * N) : pack<float, N>{};
        for (size_t choice = row * m.chosen; choice < (row + 1) * m.chosen; choice++) {
            auto values =
                load<T, N>(m.sorted, static_cast<size_t>(m.places[choice]) * m.width + column);
            float weight = m.weights ? m.weights[choice] : 1;
            EACH(i, N) sum.at[i] += values.at[i] * weight;
        }
        store<T>(m.unsorted, item * N, sum);
    }
}

} // namespace

cudaError_t gw_kernel_route(gw_queue queue, gw_routing r) {
    return launch(queue, for_threads(r.rows), route, r);
}

cudaError_t gw_kernel_route_backward(gw_queue queue, gw_routing r, gw_routing_gradients gradients) {
    return launch(queue, for_threads(r.rows),
                  queue.half ? route_backward<bf16> : route_backward<float>, r, gradients);
}

cudaError_t gw_kernel_balance_loss(gw_queue queue, gw_routing r, const float *loads, double *sum) {
    return launch(queue, {1, 1024, WARP * sizeof(double)}, balance_loss, r, loads, sum);
}

cudaError_t gw_kernel_dispatch(gw_queue queue, gw_mixture m, float *d_weights) {
    return launch(queue, for_warps(m.place_count), INSTANCE(dispatch, queue, m.width), m,
                  d_weights);
}

cudaError_t gw_kernel_combine(gw_queue queue, gw_mixture m, bool accumulate) {
    return launch(queue, for_threads(static_cast<size_t>(m.rows) * m.width / pack_size(m.width)),
                  INSTANCE(combine, queue, m.width), m, accumulate);
}
