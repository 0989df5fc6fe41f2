/* What the kernels share: wide accesses, reductions in a fixed order, and launching.
 *
 * A kernel's result never depends on its grid: work is cut into items by its sizes alone, and
 * however many blocks there are stride over them. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include "common/base/floats.h"
#include "worker/backend/cuda/kernels.h"

#define GW_DEVICE static __device__ __forceinline__

constexpr unsigned WARP = 32, ALL_LANES = 0xffffffffU;

using bf16 = __nv_bfloat16;

/* The block's shared memory, of the size that its launch asked for. */
extern __shared__ double2 gw_shared_memory[];

template <typename T> GW_DEVICE T *shared() {
    return reinterpret_cast<T *>(gw_shared_memory);
}

/* N neighbouring values, which move in accesses of up to 16 bytes. */
template <typename T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) pack {
    T at[N];
};

#define EACH(i, N) _Pragma("unroll") for (int i = 0; i < (N); i++)

GW_DEVICE float widen(float value) {
    return value;
}

GW_DEVICE float widen(bf16 value) {
    return __bfloat162float(value);
}

GW_DEVICE void narrow(float &to, float value) {
    to = value;
}

GW_DEVICE void narrow(bf16 &to, float value) {
    to = __float2bfloat16_rn(value);
}

template <typename T, int N> GW_DEVICE pack<float, N> widen(pack<T, N> stored) {
    pack<float, N> wide;
    EACH(i, N) wide.at[i] = widen(stored.at[i]);
    return wide;
}

/* `index` counts values of type T, and is a multiple of N. */
template <typename T, int N> GW_DEVICE pack<T, N> load_stored(const void *values, size_t index) {
    return *reinterpret_cast<const pack<T, N> *>(static_cast<const T *>(values) + index);
}

template <typename T, int N> GW_DEVICE pack<float, N> load(const void *values, size_t index) {
    return widen(load_stored<T, N>(values, index));
}

template <typename T, int N>
GW_DEVICE void store(void *values, size_t index, const pack<float, N> &wide) {
    pack<T, N> stored;
    EACH(i, N) narrow(stored.at[i], wide.at[i]);
    *reinterpret_cast<pack<T, N> *>(static_cast<T *>(values) + index) = stored;
}

template <int N> GW_DEVICE void add_to(pack<float, N> &sum, const pack<float, N> &term) {
    EACH(i, N) sum.at[i] += term.at[i];
}

/* Every lane gets the result. */
template <typename T> GW_DEVICE T warp_sum(T value) {
    for (unsigned distance = WARP / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

GW_DEVICE float warp_max(float value) {
    for (unsigned distance = WARP / 2; distance > 0; distance /= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

GW_DEVICE uint32_t warp_max_bits(uint32_t value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    return __reduce_max_sync(ALL_LANES, value);
#else /* Turing lacks that instruction */
    for (unsigned distance = WARP / 2; distance > 0; distance /= 2) {
        uint32_t other = __shfl_xor_sync(ALL_LANES, value, distance);
        value = other > value ? other : value;
    }
    return value;
#endif
}

/* Every thread gets the result. Takes one T of shared memory for each warp. */
template <typename T, typename Reduce>
GW_DEVICE T across_block(T value, T neutral, Reduce across_warp) {
    T *of_warps = shared<T>();
    unsigned lane = threadIdx.x % WARP;
    value = across_warp(value);
    if (lane == 0)
        of_warps[threadIdx.x / WARP] = value;
    __syncthreads();
    value = across_warp(lane < blockDim.x / WARP ? of_warps[lane] : neutral);
    __syncthreads(); /* before the memory is written again */
    return value;
}

GW_DEVICE size_t grid_thread() {
    return static_cast<size_t>(blockIdx.x) * blockDim.x + threadIdx.x;
}

GW_DEVICE size_t grid_threads() {
    return static_cast<size_t>(gridDim.x) * blockDim.x;
}

/* Loops that give each of `count` items to one thread, warp or block of the grid. */
#define BY_THREAD(item, count)                                                                     \
    for (size_t item = grid_thread(); item < (count); item += grid_threads())
#define BY_WARP(item, count)                                                                       \
    for (size_t item = grid_thread() / WARP; item < (count); item += grid_threads() / WARP)
#define BY_BLOCK(item, count) for (size_t item = blockIdx.x; item < (count); item += gridDim.x)

/* Calls use(i, read(i)) for each i below `count`, but reads ahead, so that several loads are under
 * way at once. The compiler cannot do that where `use` writes to the same tensor. */
template <int AHEAD, typename Read, typename Use>
GW_DEVICE void reading_ahead(uint32_t count, Read read, Use use) {
    uint32_t next = 0;
    for (; next + AHEAD <= count; next += AHEAD) {
        decltype(read(0)) values[AHEAD];
        EACH(i, AHEAD) values[i] = read(next + i);
        EACH(i, AHEAD) use(next + i, values[i]);
    }
    for (; next < count; next++)
        use(next, read(next));
}

constexpr unsigned BLOCK_THREADS = 256;
constexpr size_t USUAL_SHARED_BYTES = 48 * GW_KIB; /* a kernel must ask for more */

struct geometry {
    size_t blocks;
    unsigned threads;
    size_t shared_bytes;
    unsigned rows = 1; /* of such blocks */
};

static inline geometry for_threads(size_t count) {
    return {GW_DIVIDE_UP(count, BLOCK_THREADS), BLOCK_THREADS, 0};
}

static inline geometry for_warps(size_t count) {
    return for_threads(count * WARP);
}

template <typename... Parameters, typename... Arguments>
static cudaError_t launch(gw_queue queue, geometry shape, void (*kernel)(Parameters...),
                          Arguments... arguments) {
    cudaLaunchConfig_t config = {};
    config.gridDim =
        dim3(static_cast<unsigned>(GW_CLAMP(shape.blocks, 1, queue.block_limit)), shape.rows);
    config.blockDim = dim3(shape.threads);
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = queue.stream;
    if (shape.shared_bytes > USUAL_SHARED_BYTES) /* if this fails, so does the launch */
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(shape.shared_bytes));
    return cudaLaunchKernelEx(&config, kernel, arguments...);
}

#define CUDA_TRY(call)                                                                             \
    do {                                                                                           \
        cudaError_t tried = (call);                                                                \
        if (tried != cudaSuccess)                                                                  \
            return tried;                                                                          \
    } while (0)

/* Rows of `width` values move in packs of this size. */
static inline unsigned pack_size(size_t width) {
    return width % 8 == 0 ? 8 : 1;
}

/* The instance of kernel<T, N> for the queue's precision; with packs of 1 unless N divides `width`.
 */
#define INSTANCE_OF(kernel, queue, width, N)                                                       \
    ((width) % (N) == 0 ? ((queue).half ? kernel<bf16, N> : kernel<float, N>)                      \
                        : ((queue).half ? kernel<bf16, 1> : kernel<float, 1>))
#define INSTANCE(kernel, queue, width) INSTANCE_OF(kernel, queue, width, 8)

/* A softmax's running state: the largest score so far, and sums that are relative to it. */
struct running_softmax {
    float top = -INFINITY, sum = 0, dot = 0;

    __device__ void raise_to(float new_top) {
        float factor = top == new_top ? 1 : __expf(top - new_top);
        sum *= factor;
        dot *= factor;
        top = new_top;
    }

    /* Only the first `count` scores exist, and at least one does. */
    template <int N>
    __device__ void take(const pack<float, N> &scores, const pack<float, N> &factors,
                         uint32_t count) {
        float new_top = top;
        EACH(i, N)
        new_top = static_cast<uint32_t>(i) < count ? fmaxf(new_top, scores.at[i]) : new_top;
        raise_to(new_top);
        EACH(i, N) {
            if (static_cast<uint32_t>(i) < count) {
                float weight = __expf(scores.at[i] - top);
                sum += weight;
                dot += weight * factors.at[i];
            }
        }
    }
};
