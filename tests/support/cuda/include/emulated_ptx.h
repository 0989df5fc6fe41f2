/* The functions of the backend's ptx.cuh, emulated on the host. Test code only. */
#pragma once

inline words load_matrices(const void *row) {
    words matrices;
    emulated_ldmatrix(row, false, matrices.at);
    return matrices;
}

inline words load_transposed_matrices(const void *row) {
    words matrices;
    emulated_ldmatrix(row, true, matrices.at);
    return matrices;
}

inline void multiply_fragments(pack<float, 4> &c, const words &a, uint32_t b0, uint32_t b1) {
    emulated_mma(c.at, a.at, b0, b1);
}

inline uint32_t round_pair(float first, float second) {
    return gw_bf16_from_float(first) | static_cast<uint32_t>(gw_bf16_from_float(second)) << 16;
}

inline float power_of_two(float exponent) {
    return std::exp2(exponent);
}
