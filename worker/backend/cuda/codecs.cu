/* The codecs. Compiled without contraction: these must give the CPU's bytes.
 * A warp takes a block, of which each lane has four neighbouring values in either half. */
#include "common/codec/blocks.h"
#include "worker/backend/cuda/common.cuh"

namespace {

constexpr unsigned HALF_BLOCK = GW_BLOCK_VALUES / 2;
static_assert(HALF_BLOCK == 4 * WARP, "a warp covers half a block");

GW_DEVICE bool is_whole_pack(const gw_run &run, size_t at) {
    return at + 4 <= run.count && reinterpret_cast<uintptr_t>(run.values) % 16 == 0 &&
           reinterpret_cast<uintptr_t>(run.halves) % 8 == 0;
}

/* Not CUDA's conversions, whose NaNs differ from the CPU's. */
GW_DEVICE float from_half(const gw_run &run, uint16_t half) {
    return run.type == GW_VALUE_BF16 ? gw_bf16_to_float(half) : gw_fp16_to_float(half);
}

GW_DEVICE uint16_t to_half(const gw_run &run, float value) {
    return run.type == GW_VALUE_BF16 ? gw_bf16_from_float(value) : gw_fp16_from_float(value);
}

GW_DEVICE float read_one(const gw_run &run, size_t at) {
    return run.halves ? from_half(run, run.halves[at]) : run.values[at];
}

GW_DEVICE void write_one(const gw_run &run, size_t at, float value) {
    if (run.halves)
        run.halves[at] = to_half(run, value);
    else
        run.values[at] = value;
}

/* Values beyond the run read as 0, which every codec encodes as its padding. */
GW_DEVICE pack<float, 4> read(const gw_run &run, size_t at) {
    pack<float, 4> values;
    if (!is_whole_pack(run, at)) {
        EACH(i, 4) values.at[i] = at + i < run.count ? read_one(run, at + i) : 0;
    } else if (run.halves) {
        auto stored = *reinterpret_cast<const pack<uint16_t, 4> *>(run.halves + at);
        EACH(i, 4) values.at[i] = from_half(run, stored.at[i]);
    } else {
        values = load<float, 4>(run.values, at);
    }
    return values;
}

GW_DEVICE void write(const gw_run &run, size_t at, const pack<float, 4> &values) {
    if (!is_whole_pack(run, at)) {
        EACH(i, 4) {
            if (at + i < run.count)
                write_one(run, at + i, values.at[i]);
        }
    } else if (run.halves) {
        pack<uint16_t, 4> stored;
        EACH(i, 4) stored.at[i] = to_half(run, values.at[i]);
        *reinterpret_cast<pack<uint16_t, 4> *>(run.halves + at) = stored;
    } else {
        store<float>(run.values, at, values);
    }
}

GW_DEVICE void encode_floats(const gw_run &run, uint32_t *words) {
    BY_THREAD(item, run.count) words[item] = gw_float_bits(read_one(run, item));
}

GW_DEVICE void decode_floats(const gw_run &run, const uint32_t *words) {
    BY_THREAD(item, run.count) write_one(run, item, gw_bits_float(words[item]));
}

template <gw_codec CODEC> GW_DEVICE void encode_halves(const gw_run &run, uint32_t *words) {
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

template <gw_codec CODEC> GW_DEVICE void decode_halves(const gw_run &run, const uint32_t *words) {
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

GW_DEVICE uint32_t quantise(float value, float to_fixed, uint32_t noise, int32_t limit) {
    int32_t fixed = to_fixed == 0 ? 0 : static_cast<int32_t>(value * to_fixed);
    int32_t rounded = (fixed + static_cast<int32_t>(noise)) >> GW_FRACTION_BITS;
    return static_cast<uint32_t>(GW_CLAMP(rounded, -limit, limit)) & 0xff;
}

/* A lane's eight values, and then a byte for each. */
struct halves {
    pack<float, 4> values[2];
    uint32_t bytes[2];

    __device__ uint32_t largest() const {
        uint32_t bits = 0;
        EACH(i, 8) bits = GW_MAX(bits, gw_float_bits(values[i / 4].at[i % 4]) & GW_F32_MAGNITUDE);
        return bits;
    }

    __device__ void round(gw_scale scale, int32_t limit, uint64_t block_key) {
        bytes[0] = bytes[1] = 0;
        EACH(i, 4) {
            uint32_t noise = threadIdx.x % WARP * 4 + i;
            GW_ROUNDING_NOISE(noise, block_key);
            bytes[0] |= quantise(values[0].at[i], scale.encode, noise & 0xffff, limit) << 8 * i;
            bytes[1] |= quantise(values[1].at[i], scale.encode, noise >> 16, limit) << 8 * i;
        }
    }

    /* Of int8 or log8. This lane's first value is at `at`, in a run of `count`. */
    __device__ void write_block(uint32_t *out, uint32_t header, size_t at, size_t count) const {
        uint32_t lane = threadIdx.x % WARP;
        if (lane == 0)
            out[0] = header;
        if (at < count)
            out[1 + lane] = bytes[0];
        if (at + HALF_BLOCK < count)
            out[1 + WARP + lane] = bytes[1];
    }
};

GW_DEVICE uint64_t key_of(const gw_run &run, size_t block) {
    return gw_random(run.rounding_key, run.first_block + block);
}

GW_DEVICE void encode_int8(const gw_run &run, uint32_t *words) {
    uint32_t lane = threadIdx.x % WARP;
    BY_WARP(block, GW_DIVIDE_UP(run.count, GW_BLOCK_VALUES)) {
        size_t at = block * GW_BLOCK_VALUES + lane * size_t{4};
        halves own = {{read(run, at), read(run, at + HALF_BLOCK)}};
        gw_scale scale = gw_scale_for(warp_max_bits(own.largest()), GW_INT8_LIMIT, run.weight);
        own.round(scale, GW_INT8_LIMIT, key_of(run, block));
        own.write_block(words + block * (GW_INT8_BLOCK_BYTES / 4), gw_float_bits(scale.decode), at,
                        run.count);
    }
}

GW_DEVICE void encode_log8(const gw_run &run, uint32_t *words) {
    uint32_t lane = threadIdx.x % WARP;
    BY_WARP(block, GW_DIVIDE_UP(run.count, GW_BLOCK_VALUES)) {
        size_t at = block * GW_BLOCK_VALUES + lane * size_t{4};
        halves own = {{read(run, at), read(run, at + HALF_BLOCK)}};
        uint32_t bits[8], largest = 0, negated_least = 0;
        EACH(i, 8) {
            bits[i] = gw_log8_bits(own.values[i / 4].at[i % 4], run.weight);
            largest = GW_MAX(largest, bits[i]);
            negated_least = GW_MAX(negated_least, 0 - bits[i]);
        }
        uint32_t least = 0 - warp_max_bits(negated_least);
        uint32_t header = gw_log8_header(least, warp_max_bits(largest), run.weight);
        uint64_t key = key_of(run, block);
        EACH(i, 4) {
            uint32_t noise = lane * 4 + i;
            GW_ROUNDING_NOISE(noise, key);
            own.bytes[0] |= gw_log8_byte(header, bits[i], noise & 0xffff) << 8 * i;
            own.bytes[1] |= gw_log8_byte(header, bits[4 + i], noise >> 16) << 8 * i;
        }
        own.write_block(words + block * (GW_INT8_BLOCK_BYTES / 4), header, at, run.count);
    }
}

GW_DEVICE void decode_log8(const gw_run &run, const uint32_t *words) {
    constexpr size_t BLOCK_WORDS = GW_BLOCK_VALUES / 4;
    BY_THREAD(item, GW_DIVIDE_UP(run.count, 4)) {
        const uint32_t *block = words + item / BLOCK_WORDS * (GW_INT8_BLOCK_BYTES / 4);
        pack<float, 4> values;
        EACH(i, 4) {
            uint32_t byte = block[1 + item % BLOCK_WORDS] >> 8 * i & 0xff;
            values.at[i] = gw_bits_float(byte ? GW_LOG8_LEVEL(block[0], byte) : 0);
        }
        write(run, item * 4, values);
    }
}

/* Here eight lanes take a group, and their halves are the group's. */
constexpr unsigned GROUP_LANES = GW_INT4_GROUP_VALUES / 8;

GW_DEVICE void encode_int4(const gw_run &run, uint32_t *words) {
    uint32_t lane = threadIdx.x % WARP, word = lane % GROUP_LANES;
    BY_WARP(block, GW_DIVIDE_UP(run.count, GW_BLOCK_VALUES)) {
        size_t group = block * (WARP / GROUP_LANES) + lane / GROUP_LANES;
        size_t start = group * GW_INT4_GROUP_VALUES, at = start + word * size_t{4};
        halves own = {{read(run, at), read(run, at + GW_INT4_GROUP_VALUES / 2)}};
        uint32_t largest = own.largest();
        for (unsigned distance = GROUP_LANES / 2; distance > 0; distance /= 2) {
            uint32_t other = __shfl_xor_sync(ALL_LANES, largest, distance);
            largest = GW_MAX(largest, other);
        }
        gw_scale scale = gw_scale_for(largest, GW_INT4_LIMIT, run.weight);
        own.round(scale, GW_INT4_LIMIT, key_of(run, block));
        uint32_t *out = words + group * (GW_INT4_GROUP_BYTES / 4);
        if (start < run.count && word == 0)
            out[0] = gw_float_bits(scale.decode);
        if (start < run.count)
            out[1 + word] = (own.bytes[0] & 0x0f0f0f0f) | (own.bytes[1] & 0x0f0f0f0f) << 4;
    }
}

GW_DEVICE void decode_int4(const gw_run &run, const uint32_t *words) {
    BY_THREAD(item, GW_DIVIDE_UP(run.count, 4)) {
        const uint32_t *group =
            words + item / (2 * size_t{GROUP_LANES}) * (GW_INT4_GROUP_BYTES / 4);
        uint32_t pairs = group[1 + item % GROUP_LANES] << (item / GROUP_LANES % 2 ? 0 : 4);
        pack<float, 4> values;
        EACH(i, 4)
        values.at[i] =
            static_cast<float>(static_cast<int8_t>(pairs >> 8 * i) >> 4) * gw_bits_float(group[0]);
        write(run, item * 4, values);
    }
}

GW_DEVICE gw_run with_values(gw_run run, const float *values) {
    run.values = const_cast<float *>(values);
    run.halves = nullptr;
    return run;
}

GW_DEVICE pack<float, 4> read_with_residual(const gw_run &run, size_t at) {
    pack<float, 4> sums = run.values || run.halves ? read(run, at) : pack<float, 4>{};
    if (run.residual) {
        auto residual = read(with_values(run, run.residual), at);
        EACH(i, 4) sums.at[i] += residual.at[i];
    }
    return sums;
}

GW_DEVICE uint32_t place_of(int i) {
    return static_cast<uint32_t>(i / 4) * HALF_BLOCK + threadIdx.x % WARP * 4 + i % 4;
}

/* A bit for each of this lane's values that is among the block's `kept` largest. */
GW_DEVICE uint32_t choose(const halves &own, uint32_t kept) {
    uint32_t ranks[8], least = 0;
    EACH(i, 8) ranks[i] = GW_TOPK_RANK(gw_float_bits(own.values[i / 4].at[i % 4]), place_of(i));
    for (uint32_t bit = 1U << 30, count = GW_BLOCK_VALUES; count != kept; bit /= 2) {
        count = 0;
        EACH(i, 8) count += ranks[i] >= (least | bit);
        count = warp_sum(count);
        least |= count >= kept ? bit : 0;
    }
    uint32_t chosen = 0;
    EACH(i, 8) chosen |= static_cast<uint32_t>(ranks[i] >= least) << i;
    return chosen;
}

/* Writes this lane's part of one half, whose first chosen value is the block's `first`. Returns
 * the next half's. */
GW_DEVICE uint32_t write_chosen(halves &own, int half, uint32_t chosen, uint32_t first,
                                uint32_t kept, float scale, uint8_t *places) {
    uint32_t lane = threadIdx.x % WARP, index = first, four = chosen >> 4 * half & 15;
    EACH(i, 4) {
        uint32_t votes = __ballot_sync(ALL_LANES, four >> i & 1);
        index += __popc(votes & ((1U << lane) - 1));
        first += __popc(votes);
    }
    uint32_t next_four = __shfl_xor_sync(ALL_LANES, four, 1);
    if (kept >= GW_BITMAP_BYTES && lane % 2 == 0)
        places[place_of(4 * half) / 8] = static_cast<uint8_t>(four | next_four << 4);
    EACH(i, 4) {
        if (!(four >> i & 1))
            continue;
        auto byte = static_cast<uint8_t>(own.bytes[half] >> 8 * i);
        if (kept < GW_BITMAP_BYTES)
            places[index] = static_cast<uint8_t>(place_of(4 * half + i));
        places[gw_topk_place_bytes(kept) + index++] = byte;
        own.values[half].at[i] -= static_cast<float>(static_cast<int8_t>(byte)) * scale;
    }
    return first;
}

GW_DEVICE void encode_topk(const gw_run &run, uint32_t *words, uint32_t kept) {
    uint32_t lane = threadIdx.x % WARP, bytes = gw_topk_block_bytes(kept);
    uint32_t padding_at = GW_SCALE_BYTES + gw_topk_place_bytes(kept) + kept;
    BY_WARP(block, GW_DIVIDE_UP(run.count, GW_BLOCK_VALUES)) {
        size_t at = block * GW_BLOCK_VALUES + lane * size_t{4};
        halves own = {{read_with_residual(run, at), read_with_residual(run, at + HALF_BLOCK)}};
        gw_scale scale = gw_scale_for(warp_max_bits(own.largest()), GW_INT8_LIMIT, 0);
        own.round(scale, GW_INT8_LIMIT, key_of(run, block));
        uint32_t *start = words + block * (bytes / 4), chosen = choose(own, kept), first = 0;
        auto *out = reinterpret_cast<uint8_t *>(start);
        if (lane == 0)
            *start = gw_float_bits(scale.decode);
        if (padding_at + lane < bytes)
            out[padding_at + lane] = 0;
        EACH(half, 2) {
            first =
                write_chosen(own, half, chosen, first, kept, scale.decode, out + GW_SCALE_BYTES);
            if (run.residual)
                write(with_values(run, run.next_residual), at + half * size_t{HALF_BLOCK},
                      own.values[half]);
        }
    }
}

/* The integer at `place`, or 0. Of a place that is listed twice, the last counts. */
GW_DEVICE int8_t topk_integer(const uint32_t *block, uint32_t kept, uint32_t place) {
    const auto *places = reinterpret_cast<const uint8_t *>(block + 1);
    uint32_t index = kept;
    if (kept < GW_BITMAP_BYTES) {
        for (uint32_t i = 0; i < kept; i++)
            index = places[i] == place ? i : index;
    } else if (block[1 + place / 32] >> place % 32 & 1) {
        index = __popc(block[1 + place / 32] & ((1U << place % 32) - 1));
        for (uint32_t word = 0; word < place / 32; word++)
            index += __popc(block[1 + word]);
    }
    return static_cast<int8_t>(index < kept ? places[gw_topk_place_bytes(kept) + index] : 0);
}

GW_DEVICE void decode_topk(const gw_run &run, const uint32_t *words, uint32_t kept) {
    BY_THREAD(item, run.count) {
        const uint32_t *block = words + item / GW_BLOCK_VALUES * (gw_topk_block_bytes(kept) / 4);
        int8_t integer = topk_integer(block, kept, item % GW_BLOCK_VALUES);
        write_one(run, item, static_cast<float>(integer) * gw_bits_float(block[0]));
    }
}

GW_DEVICE void decode_int8(const gw_run &run, const uint32_t *words) {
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

/* Each row of the grid takes one run. */
template <gw_codec CODEC> __global__ void encode(gw_run_batch batch) {
    gw_run run = batch.runs[blockIdx.y];
    auto *words = reinterpret_cast<uint32_t *>(batch.bytes[blockIdx.y]);
    if constexpr (CODEC == GW_CODEC_NONE)
        encode_floats(run, words);
    else if constexpr (CODEC == GW_CODEC_INT8)
        encode_int8(run, words);
    else if constexpr (CODEC == GW_CODEC_INT4)
        encode_int4(run, words);
    else if constexpr (CODEC == GW_CODEC_LOG8)
        encode_log8(run, words);
    else if constexpr (CODEC == GW_CODEC_TOPK)
        encode_topk(run, words, batch.coding.kept);
    else
        encode_halves<CODEC>(run, words);
}

template <gw_codec CODEC> __global__ void decode(gw_run_batch batch) {
    gw_run run = batch.runs[blockIdx.y];
    const auto *words = reinterpret_cast<const uint32_t *>(batch.bytes[blockIdx.y]);
    if constexpr (CODEC == GW_CODEC_NONE)
        decode_floats(run, words);
    else if constexpr (CODEC == GW_CODEC_INT8)
        decode_int8(run, words);
    else if constexpr (CODEC == GW_CODEC_INT4)
        decode_int4(run, words);
    else if constexpr (CODEC == GW_CODEC_LOG8)
        decode_log8(run, words);
    else if constexpr (CODEC == GW_CODEC_TOPK)
        decode_topk(run, words, batch.coding.kept);
    else
        decode_halves<CODEC>(run, words);
}

#define FOR_CODEC(kernel, codec)                                                                   \
    ((codec) == GW_CODEC_NONE   ? kernel<GW_CODEC_NONE>                                            \
     : (codec) == GW_CODEC_INT8 ? kernel<GW_CODEC_INT8>                                            \
     : (codec) == GW_CODEC_INT4 ? kernel<GW_CODEC_INT4>                                            \
     : (codec) == GW_CODEC_LOG8 ? kernel<GW_CODEC_LOG8>                                            \
     : (codec) == GW_CODEC_TOPK ? kernel<GW_CODEC_TOPK>                                            \
     : (codec) == GW_CODEC_BF16 ? kernel<GW_CODEC_BF16>                                            \
                                : kernel<GW_CODEC_FP16>)

/* A warp for each block of the longest run. */
geometry for_batch(const gw_run_batch &batch) {
    size_t longest = 0;
    for (uint32_t i = 0; i < batch.count; i++)
        longest = GW_MAX(longest, batch.runs[i].count);
    geometry shape = for_warps(GW_DIVIDE_UP(longest, GW_BLOCK_VALUES));
    shape.rows = batch.count;
    return shape;
}

} // namespace

/* The kernels of one file are loaded together, so one stands for all. */
cudaError_t gw_kernel_find_codecs() {
    cudaFuncAttributes attributes;
    return cudaFuncGetAttributes(&attributes, decode<GW_CODEC_NONE>);
}

cudaError_t gw_kernel_encode(gw_queue queue, const gw_run_batch *batch) {
    return launch(queue, for_batch(*batch), FOR_CODEC(encode, batch->coding.codec), *batch);
}

cudaError_t gw_kernel_decode(gw_queue queue, const gw_run_batch *batch) {
    return launch(queue, for_batch(*batch), FOR_CODEC(decode, batch->coding.codec), *batch);
}
