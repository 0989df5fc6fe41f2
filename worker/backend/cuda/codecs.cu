/* The codecs. Compiled without contraction: these must give the CPU's bytes.
 * A warp takes a block, of which each lane has four neighbouring values in either half. */
#include "common/codec/int8.h"
#include "worker/backend/cuda/common.cuh"

namespace {

constexpr unsigned HALF_BLOCK = GW_BLOCK_VALUES / 2;
static_assert(HALF_BLOCK == 4 * WARP, "a warp covers half a block");

GW_DEVICE bool is_whole_pack(const gw_run &run, size_t at) {
    return at + 4 <= run.count && reinterpret_cast<uintptr_t>(run.values) % 16 == 0;
}

/* Values beyond the run read as 0, which every codec encodes as its padding. */
GW_DEVICE pack<float, 4> read(const gw_run &run, size_t at) {
    if (is_whole_pack(run, at))
        return load<float, 4>(run.values, at);
    pack<float, 4> values;
    EACH(i, 4) values.at[i] = at + i < run.count ? run.values[at + i] : 0;
    return values;
}

GW_DEVICE void write(const gw_run &run, size_t at, const pack<float, 4> &values) {
    if (is_whole_pack(run, at)) {
        store<float>(run.values, at, values);
        return;
    }
    EACH(i, 4) {
        if (at + i < run.count)
            run.values[at + i] = values.at[i];
    }
}

template <gw_codec CODEC> __global__ void encode_halves(gw_run run, uint32_t *words) {
    BY_THREAD(item, GW_DIVIDE_UP(run.count, 4)) {
        auto values = read(run, item * 4);
        uint32_t halves[4];
        EACH(i, 4)
        halves[i] = CODEC == GW_CODEC_BF16 ? gw_bf16_from_float(values.at[i])
                                           : gw_fp16_from_float(values.at[i]);
        words[2 * item] = halves[0] | halves[1] << 16;
        if (item * 4 + 2 < run.count)
            words[2 * item + 1] = halves[2] | halves[3] << 16;
    }
}

template <gw_codec CODEC> __global__ void decode_halves(const uint32_t *words, gw_run run) {
    BY_THREAD(item, GW_DIVIDE_UP(run.count, 4)) {
        uint32_t pairs[2] = {words[2 * item], item * 4 + 2 < run.count ? words[2 * item + 1] : 0};
        pack<float, 4> values;
        EACH(i, 4) {
            auto half = static_cast<uint16_t>(pairs[i / 2] >> (i % 2 * 16));
            values.at[i] = CODEC == GW_CODEC_BF16 ? gw_bf16_to_float(half) : gw_fp16_to_float(half);
        }
        write(run, item * 4, values);
    }
}

GW_DEVICE uint32_t quantise(float value, float to_fixed, uint32_t noise) {
    int32_t fixed = to_fixed == 0 ? 0 : static_cast<int32_t>(value * to_fixed);
    int32_t rounded = (fixed + static_cast<int32_t>(noise)) >> GW_INT8_FRACTION_BITS;
    return static_cast<uint32_t>(GW_CLAMP(rounded, -GW_INT8_LIMIT, GW_INT8_LIMIT)) & 0xff;
}

__global__ void encode_int8(gw_run run, uint32_t *words) {
    uint32_t lane = threadIdx.x % WARP;
    BY_WARP(block, GW_DIVIDE_UP(run.count, GW_BLOCK_VALUES)) {
        size_t at = block * GW_BLOCK_VALUES + lane * size_t{4};
        auto low = read(run, at), high = read(run, at + HALF_BLOCK);
        uint32_t largest = 0;
        EACH(i, 4) {
            largest = GW_MAX(largest, gw_float_bits(low.at[i]) & GW_F32_MAGNITUDE);
            largest = GW_MAX(largest, gw_float_bits(high.at[i]) & GW_F32_MAGNITUDE);
        }
        gw_int8_scale scale = gw_int8_scale_for(__reduce_max_sync(ALL_LANES, largest));
        uint64_t block_key = gw_random(run.rounding_key, run.first_block + block);
        uint32_t low_bytes = 0, high_bytes = 0, *out = words + block * (GW_INT8_BLOCK_BYTES / 4);
        EACH(i, 4) {
            uint32_t noise = lane * 4 + i;
            GW_INT8_NOISE(noise, block_key);
            low_bytes |= quantise(low.at[i], scale.encode, noise & 0xffff) << 8 * i;
            high_bytes |= quantise(high.at[i], scale.encode, noise >> 16) << 8 * i;
        }
        if (lane == 0)
            out[0] = gw_float_bits(scale.decode);
        if (at < run.count)
            out[1 + lane] = low_bytes;
        if (at + HALF_BLOCK < run.count)
            out[1 + WARP + lane] = high_bytes;
    }
}

__global__ void decode_int8(const uint32_t *words, gw_run run) {
    constexpr size_t BLOCK_WORDS = GW_BLOCK_VALUES / 4;
    BY_THREAD(item, GW_DIVIDE_UP(run.count, 4)) {
        const uint32_t *block = words + item / BLOCK_WORDS * (GW_INT8_BLOCK_BYTES / 4);
        uint32_t bytes = block[1 + item % BLOCK_WORDS];
        pack<float, 4> values;
        EACH(i, 4)
        values.at[i] =
            static_cast<float>(static_cast<int8_t>(bytes >> 8 * i)) * gw_bits_float(block[0]);
        write(run, item * 4, values);
    }
}

} // namespace

cudaError_t gw_kernel_encode(gw_queue queue, gw_codec codec, gw_run run, uint8_t *bytes) {
    auto *words = reinterpret_cast<uint32_t *>(bytes);
    if (codec == GW_CODEC_INT8)
        return launch(queue, for_warps(GW_DIVIDE_UP(run.count, GW_BLOCK_VALUES)), encode_int8, run,
                      words);
    return launch(queue, for_threads(GW_DIVIDE_UP(run.count, 4)),
                  codec == GW_CODEC_BF16 ? encode_halves<GW_CODEC_BF16>
                                         : encode_halves<GW_CODEC_FP16>,
                  run, words);
}

cudaError_t gw_kernel_decode(gw_queue queue, gw_codec codec, const uint8_t *bytes, gw_run run) {
    auto kernel = codec == GW_CODEC_INT8   ? decode_int8
                  : codec == GW_CODEC_BF16 ? decode_halves<GW_CODEC_BF16>
                                           : decode_halves<GW_CODEC_FP16>;
    return launch(queue, for_threads(GW_DIVIDE_UP(run.count, 4)), kernel,
                  reinterpret_cast<const uint32_t *>(bytes), run);
}
