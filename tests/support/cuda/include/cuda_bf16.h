/* CUDA's bf16, emulated on the host. Test code only. */
#pragma once

#include "common/base/floats.h"

struct __nv_bfloat16 {
    uint16_t bits;
};

inline float __bfloat162float(__nv_bfloat16 value) {
    return gw_bf16_to_float(value.bits);
}

inline __nv_bfloat16 __float2bfloat16_rn(float value) {
    return {gw_bf16_from_float(value)};
}
