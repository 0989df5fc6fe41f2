/* The operations over all parameters. Compiled without contraction, to give the CPU's bits. */
#include "worker/backend/cuda/common.cuh"
#include "worker/backend/fingerprint.h"
#include "worker/backend/optimizer.h"

namespace {

static_assert(GW_NORM_LANES == 4 * WARP, "a thread holds four neighbouring lanes of the norm");

/* The order of optimizer.h: lanes 64 to 4 apart are in other threads, and the rest in this one. */
GW_DEVICE double fold(pack<double, 4> lanes) {
    EACH(i, 4) lanes.at[i] = warp_sum(lanes.at[i]);
    return (lanes.at[0] + lanes.at[2]) + (lanes.at[1] + lanes.at[3]);
}

__global__ void square_tiles(const float *values, size_t count, double *tile_sums) {
    BY_WARP(tile, GW_DIVIDE_UP(count, GW_NORM_TILE)) {
        size_t first = tile * GW_NORM_TILE + threadIdx.x % WARP * size_t{4};
        pack<double, 4> lanes = {};
        for (size_t at = first; at < GW_MIN((tile + 1) * GW_NORM_TILE, count);
             at += GW_NORM_LANES) {
            auto value = load<float, 4>(values, at);
            EACH(i, 4) lanes.at[i] += static_cast<double>(value.at[i]) * value.at[i];
        }
        double sum = fold(lanes);
        if (threadIdx.x % WARP == 0)
            tile_sums[tile] = sum;
    }
}

/* One warp. */
__global__ void add_tiles(const double *tile_sums, size_t tiles, double *total) {
    pack<double, 4> lanes = {};
    for (size_t at = threadIdx.x * size_t{4}; at < tiles; at += GW_NORM_LANES)
        EACH(i, 4) lanes.at[i] += at + i < tiles ? tile_sums[at + i] : 0;
    double sum = fold(lanes);
    if (threadIdx.x == 0)
        *total = sum;
}

GW_DEVICE void store_exact_bf16(uint16_t *out, const pack<float, 4> &values) {
    pack<uint16_t, 4> halves;
    EACH(i, 4) halves.at[i] = gw_bf16_from_float(values.at[i]);
    *reinterpret_cast<pack<uint16_t, 4> *>(out) = halves;
}

__global__ void adamw(gw_adamw step) {
    float clip_factor = gw_clip_factor(step.scalars.clip, *step.square_sum);
    BY_THREAD(item, step.count / 4) {
        size_t at = item * 4;
        auto weight = load<float, 4>(step.weights, at),
             gradient = load<float, 4>(step.gradients, at);
        auto first = load<float, 4>(step.first_moments, at);
        auto second = load<float, 4>(step.second_moments, at);
        EACH(i, 4) {
            float clipped = gradient.at[i] * clip_factor;
            GW_ADAMW_UPDATE(weight.at[i], first.at[i], second.at[i], clipped, step.scalars, sqrtf);
        }
        store<float>(step.weights, at, weight);
        store<float>(step.first_moments, at, first);
        store<float>(step.second_moments, at, second);
        if (step.bf16_weights)
            store_exact_bf16(step.bf16_weights + at, weight);
    }
}

__global__ void round_to_bf16(const float *values, size_t count, uint16_t *out) {
    BY_THREAD(item, count / 4) {
        store_exact_bf16(out + item * 4, load<float, 4>(values, item * 4));
    }
}

__global__ void round_unaligned_to_bf16(const float *values, size_t count, uint16_t *out) {
    BY_THREAD(item, count) {
        out[item] = gw_bf16_from_float(values[item]);
    }
}

__global__ void blend(gw_blend terms) {
    float x_factor = gw_blend_factor(&terms);
    BY_THREAD(item, terms.count) {
        float sum = terms.x[item] * x_factor;
        if (terms.y)
            sum += terms.y[item] * terms.b;
        terms.out[item] = sum;
        if (terms.bf16_out)
            terms.bf16_out[item] = gw_bf16_from_float(sum);
    }
}

using total = unsigned long long; /* as atomicAdd takes it */

__global__ void fingerprint(const uint32_t *words, size_t count, uint32_t first_index, total *sum) {
    total own = 0;
    BY_THREAD(item, count / 4) {
        auto four = reinterpret_cast<const pack<uint32_t, 4> *>(words)[item];
        uint32_t index = first_index + static_cast<uint32_t>(item * 4);
        EACH(i, 4) own += gw_fingerprint_term(four.at[i], index + static_cast<uint32_t>(i));
    }
    BY_THREAD(item, count % 4) {
        size_t at = count - 1 - item;
        own += gw_fingerprint_term(words[at], first_index + static_cast<uint32_t>(at));
    }
    own = across_block(own, total{0}, [](total value) { return warp_sum(value); });
    if (threadIdx.x == 0)
        atomicAdd(sum, own);
}

} // namespace

cudaError_t gw_kernel_square_sum(gw_queue queue, const float *values, size_t count,
                                 double *tile_sums, double *sum) {
    size_t tiles = GW_DIVIDE_UP(count, GW_NORM_TILE);
    CUDA_TRY(launch(queue, for_warps(tiles), square_tiles, values, count, tile_sums));
    return launch(queue, {1, WARP, 0}, add_tiles, tile_sums, tiles, sum);
}

cudaError_t gw_kernel_adamw(gw_queue queue, gw_adamw step) {
    return launch(queue, for_threads(step.count / 4), adamw, step);
}

cudaError_t gw_kernel_round_to_bf16(gw_queue queue, const float *values, size_t count,
                                    uint16_t *out) {
    if (count % 4 != 0 || reinterpret_cast<uintptr_t>(values) % 16 != 0 ||
        reinterpret_cast<uintptr_t>(out) % 8 != 0)
        return launch(queue, for_threads(count), round_unaligned_to_bf16, values, count, out);
    return launch(queue, for_threads(count / 4), round_to_bf16, values, count, out);
}

cudaError_t gw_kernel_blend(gw_queue queue, gw_blend terms) {
    return launch(queue, for_threads(terms.count), blend, terms);
}

cudaError_t gw_kernel_fingerprint(gw_queue queue, const void *words, size_t count,
                                  size_t first_index, uint64_t *sum) {
    geometry shape = for_threads(count / 4);
    shape.shared_bytes = BLOCK_THREADS / WARP * sizeof(total);
    return launch(queue, shape, fingerprint, static_cast<const uint32_t *>(words), count,
                  static_cast<uint32_t>(first_index), reinterpret_cast<total *>(sum));
}
