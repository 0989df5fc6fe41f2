/* Small integer helpers. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* For a function that GPU kernels call too. */
#ifdef __CUDACC__
#define GW_SHARED static inline __host__ __device__
#else
#define GW_SHARED static inline
#endif

#define GW_KIB ((uint64_t)1 << 10)
#define GW_MIB ((uint64_t)1 << 20)
#define GW_GIB ((uint64_t)1 << 30)

#define GW_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define GW_MIN(a, b) ((a) < (b) ? (a) : (b))
#define GW_MAX(a, b) ((a) > (b) ? (a) : (b))
#define GW_CLAMP(x, low, high) GW_MIN(GW_MAX(x, low), high)
#define GW_DIVIDE_UP(x, unit) (((x) + (unit)-1) / (unit))
#define GW_ROUND_UP(x, unit) (GW_DIVIDE_UP(x, unit) * (unit))
