/* The instructions of Ampere and later that CUDA C++ has no functions for. The PTX manual says
 * which lane holds which value, under "Matrix Fragments for mma.m16n8k16". */
#pragma once

#include "worker/backend/cuda/common.cuh"

/* Eight bf16 values, two in a word with the first in its low half. */
using words = pack<uint32_t, 4>;

#ifndef __CUDACC__
#include <emulated_ptx.h>
#else

/* Turing gets the module for the sake of the codecs, and never runs these. */
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define PTX(...) __trap()
#else
#define PTX(...) asm volatile(__VA_ARGS__)
#endif

GW_DEVICE uint32_t shared_address(const void *memory) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(memory));
}

/* Begins to copy 16 bytes into shared memory, or zeros unless they `exist`. */
GW_DEVICE void copy_async(void *to, const void *from, bool exist) {
    PTX("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
        "r"(exist ? 16 : 0)
        : "memory");
}

/* Waits for this thread's copies. */
GW_DEVICE void await_copies() {
    PTX("cp.async.wait_all;" ::: "memory");
}

/* Four matrices of 8 by 8 values from shared memory. Each lane names one of their 32 rows. */
GW_DEVICE words load_matrices(const void *row) {
    words m = {};
    PTX("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
        : "=r"(m.at[0]), "=r"(m.at[1]), "=r"(m.at[2]), "=r"(m.at[3])
        : "r"(shared_address(row))
        : "memory");
    return m;
}

GW_DEVICE words load_transposed_matrices(const void *row) {
    words m = {};
    PTX("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
        : "=r"(m.at[0]), "=r"(m.at[1]), "=r"(m.at[2]), "=r"(m.at[3])
        : "r"(shared_address(row))
        : "memory");
    return m;
}

/* c[16, 8] += a[16, 16] * b[16, 8] */
GW_DEVICE void multiply_fragments(pack<float, 4> &c, const words &a, uint32_t b0, uint32_t b1) {
    PTX("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c.at[0]), "+f"(c.at[1]), "+f"(c.at[2]), "+f"(c.at[3])
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1));
}

GW_DEVICE uint32_t round_pair(float first, float second) {
    __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return *reinterpret_cast<uint32_t *>(&pair);
}

/* Without the extra instructions that exp2f spends on results below 2^-126. */
GW_DEVICE float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

#endif
