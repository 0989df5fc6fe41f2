/* The one definition of the 16-bit formats: round to nearest even, denormals kept, every NaN made
 * the positive quiet one. Vector and GPU code must give these bits. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "common/base/numbers.h"

#define GW_F32_MAGNITUDE 0x7fffffffU
#define GW_F32_INFINITY 0x7f800000U
#define GW_F32_NAN 0x7fc00000U
#define GW_BF16_NAN 0x7fc0U
#define GW_FP16_NAN 0x7e00U

GW_SHARED uint32_t gw_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

GW_SHARED float gw_bits_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

GW_SHARED uint16_t gw_bf16_from_float(float value) {
    uint32_t bits = gw_float_bits(value);
    if ((bits & GW_F32_MAGNITUDE) > GW_F32_INFINITY)
        return GW_BF16_NAN;
    return (uint16_t)((bits + 0x7fffU + (bits >> 16 & 1)) >> 16);
}

GW_SHARED float gw_bf16_to_float(uint16_t half) {
    return gw_bits_float((uint32_t)half << 16);
}

GW_SHARED uint16_t gw_fp16_from_float(float value) {
    uint32_t magnitude = gw_float_bits(value) & GW_F32_MAGNITUDE;
    uint32_t sign = gw_float_bits(value) >> 16 & 0x8000U;
    if (magnitude > GW_F32_INFINITY)
        return GW_FP16_NAN;
    if (magnitude >= 0x477ff000U) /* 65520 rounds to infinity */
        return (uint16_t)(sign | 0x7c00U);
    if (magnitude < 0x38800000U) /* a denormal: floats near 0.5 have its spacing, 2^-24 */
        return (uint16_t)(sign | (gw_float_bits(gw_bits_float(magnitude) + 0.5F) & 0x7ffU));
    uint32_t rebased = magnitude - ((127U - 15U) << 23);
    return (uint16_t)(sign | (rebased + 0xfffU + (rebased >> 13 & 1)) >> 13);
}

GW_SHARED float gw_fp16_to_float(uint16_t half) {
    uint32_t magnitude = half & 0x7fffU, sign = (half & 0x8000U) << 16;
    if (magnitude > 0x7c00U) /* a NaN is made quiet, as the hardware does */
        return gw_bits_float(sign | GW_F32_NAN | magnitude << 13);
    if (magnitude == 0x7c00U)
        return gw_bits_float(sign | GW_F32_INFINITY);
    if (magnitude < 0x400U)
        return gw_bits_float(sign | gw_float_bits((float)magnitude / 16777216.0F));
    return gw_bits_float(sign | ((magnitude << 13) + ((127U - 15U) << 23)));
}
