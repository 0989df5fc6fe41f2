/* CUDA C++ for an ordinary compiler: a kernel is a function, and each of its threads a fiber.
 * Test code only. */
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <tuple>
#include <utility>

#include <cuda_runtime_api.h>

#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
    unsigned x, y;
    dim3(unsigned size = 1, unsigned rows = 1) : x(size), y(rows) {
    }
};

struct alignas(16) double2 {
    double x, y;
};

/* Only one kernel runs at a time, so these can be plain globals. */
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    size_t dynamicSmemBytes;
    cudaStream_t stream;
};

cudaError_t emulated_launch(const cudaLaunchConfig_t &config, size_t shared_limit_bytes,
                            std::function<void()> thread);

/* How much shared memory a kernel may have: 48 KiB unless it has asked for more. */
size_t &emulated_shared_limit(void (*kernel)());

/* Fails if GRADWIRE_EMULATION_NO_KERNELS is a part of that source file's name. */
cudaError_t emulated_find_kernels(const char *file);

struct cudaFuncAttributes {};

template <typename Kernel>
static cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, Kernel *kernel) {
    return emulated_find_kernels(__BASE_FILE__);
}

enum cudaFuncAttribute {
    cudaFuncAttributeMaxDynamicSharedMemorySize = 8
};

template <typename Kernel>
static cudaError_t cudaFuncSetAttribute(Kernel *kernel, cudaFuncAttribute attribute, int bytes) {
    emulated_shared_limit(reinterpret_cast<void (*)()>(kernel)) = static_cast<size_t>(bytes);
    return cudaSuccess;
}

template <typename... Parameters, typename... Arguments>
static cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config,
                                      void (*kernel)(Parameters...), Arguments... arguments) {
    static_assert((sizeof(Parameters) + ... + 0) <= 4096,
                  "a kernel's parameters take 4 KiB at most");
    if (cudaError_t code = emulated_find_kernels(__BASE_FILE__))
        return code;
    return emulated_launch(
        *config, emulated_shared_limit(reinterpret_cast<void (*)()>(kernel)),
        [kernel, copies = std::tuple<Parameters...>(arguments...)] { std::apply(kernel, copies); });
}

void __syncthreads();

/* Waits for the whole warp, and returns the 32 words that its lanes brought. */
const uint64_t *emulated_warp_exchange(unsigned mask, uint64_t word);

inline void __syncwarp() {
    emulated_warp_exchange(0xffffffffU, 0);
}

/* PTX's cp.async, cp.async.wait_all, ldmatrix.x4 and mma.m16n8k16. */
void copy_async(void *to, const void *from, bool exist);
void await_copies();
void emulated_ldmatrix(const void *row, bool transposed, uint32_t *matrices);
void emulated_mma(float *c, const uint32_t *a, uint32_t b0, uint32_t b1);

template <typename T> T __shfl_xor_sync(unsigned mask, T value, unsigned distance) {
    uint64_t word = 0;
    std::memcpy(&word, &value, sizeof value);
    std::memcpy(&value, &emulated_warp_exchange(mask, word)[threadIdx.x % 32 ^ distance],
                sizeof value);
    return value;
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
    const uint64_t *votes = emulated_warp_exchange(mask, vote);
    unsigned bits = 0;
    for (unsigned lane = 0; lane < 32; lane++)
        bits |= static_cast<unsigned>(votes[lane]) << lane;
    return bits;
}

/* A fiber yields only at a barrier. */
inline unsigned long long atomicAdd(unsigned long long *sum, unsigned long long term) {
    return std::exchange(*sum, *sum + term);
}

inline int __popc(unsigned bits) {
    return __builtin_popcount(bits);
}

inline int __ffs(int bits) {
    return __builtin_ffs(bits);
}

#define __expf(x) std::exp(static_cast<float>(x))

inline float __fdividef(float a, float b) {
    return a / b;
}
