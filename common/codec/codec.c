/* Feeds the kernels whole blocks of fp32: a short last block, and one that lies across two pieces
 * of a message, goes through a zero-padded copy. 16-bit values pass through a tile on the stack. */
#include "common/codec/codec.h"

#include <string.h>
#include <strings.h>

#include "common/base/numbers.h"
#include "common/codec/blocks.h"
#include "common/codec/kernels.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "the wire and the files are little-endian");

#define LARGEST_BLOCK_BYTES (GW_BLOCK_VALUES * sizeof(float))

/* Few enough to stay in the first cache. */
#define TILE_VALUES ((size_t)4 * GW_BLOCK_VALUES)

#define JOB_CODEC_NAMES "none", "bf16", "fp16", "int8", "int4", "topk"

const char *const gw_codec_names[GW_CODEC_COUNT] = {JOB_CODEC_NAMES, "log8"};
const char *const gw_job_codec_names[GW_JOB_CODEC_COUNT + 1] = {JOB_CODEC_NAMES, NULL};

static const gw_codec_kernels *kernels(void) {
    return GW_ISA_SELECT(gw_codec_kernels, gw_isa_best());
}

gw_status gw_codec_from_name(const char *name, gw_codec *codec, gw_error *error) {
    for (*codec = 0; *codec < GW_JOB_CODEC_COUNT; ++*codec)
        if (strcasecmp(name, gw_codec_names[*codec]) == 0)
            return GW_OK;
    return gw_fail(error, GW_INVALID,
                   "'%s' is not a codec: use none, bf16, fp16, int8, int4 or topk", name);
}

gw_coding gw_coding_of(gw_codec codec, double ratio) {
    double kept = GW_CLAMP(ratio * GW_BLOCK_VALUES + 0.5, 1, GW_BLOCK_VALUES);
    return (gw_coding){codec, codec == GW_CODEC_TOPK ? (uint32_t)kept : 0};
}

gw_coding gw_coding_of_mean(gw_coding coding, uint32_t slots) {
    coding.kept *= slots;
    if (coding.codec == GW_CODEC_TOPK && gw_topk_block_bytes(coding.kept) >= GW_INT8_BLOCK_BYTES)
        return (gw_coding){GW_CODEC_INT8};
    return coding;
}

size_t gw_codec_bytes(gw_coding coding, size_t count) {
    size_t blocks = GW_DIVIDE_UP(count, GW_BLOCK_VALUES);
    switch (coding.codec) {
    case GW_CODEC_NONE:
        return 4 * count;
    case GW_CODEC_INT8:
    case GW_CODEC_LOG8:
        return GW_ROUND_UP(count, 4) + blocks * GW_SCALE_BYTES;
    case GW_CODEC_INT4:
        return GW_DIVIDE_UP(count, GW_INT4_GROUP_VALUES) * GW_INT4_GROUP_BYTES;
    case GW_CODEC_TOPK:
        return blocks * gw_topk_block_bytes(coding.kept);
    case GW_CODEC_BF16:
    case GW_CODEC_FP16:
    case GW_CODEC_COUNT:
        break;
    }
    return GW_ROUND_UP(2 * count, 4);
}

uint64_t gw_rounding_key(uint64_t seed, uint64_t step, uint32_t slot, uint32_t tensor) {
    uint64_t step_key = gw_random(gw_random(seed, GW_RANDOM_ROUNDING), step);
    return gw_random(gw_random(step_key, slot), tensor);
}

static bool encode_short_block(gw_coding coding, const gw_run *run, size_t start, uint8_t *out) {
    float values[GW_BLOCK_VALUES] = {0}, residual[GW_BLOCK_VALUES] = {0};
    uint8_t encoded[LARGEST_BLOCK_BYTES];
    size_t bytes = (run->count - start) * sizeof(float);
    gw_run padded = {values, GW_BLOCK_VALUES, run->rounding_key,
                     run->first_block + start / GW_BLOCK_VALUES, .weight = run->weight};
    if (run->values)
        memcpy(values, run->values + start, bytes);
    if (run->residual)
        padded.residual = padded.next_residual = memcpy(residual, run->residual + start, bytes);
    bool finite = kernels()->encode(coding, &padded, encoded);
    if (run->residual)
        memcpy(run->next_residual + start, residual, bytes);
    memcpy(out, encoded, gw_codec_bytes(coding, run->count - start));
    return finite;
}

static bool encode_floats(gw_coding coding, const gw_run *run, uint8_t *out) {
    if (!run->values && !run->residual) {
        memset(out, 0, gw_codec_bytes(coding, run->count));
        return true;
    }
    size_t whole = run->count - run->count % GW_BLOCK_VALUES;
    bool finite = kernels()->encode(coding, run, out);
    if (whole < run->count)
        finite &= encode_short_block(coding, run, whole, out + gw_codec_bytes(coding, whole));
    return finite;
}

/* The part of a 16-bit run that begins at `start`, as a run of fp32 values in `tile`. */
static gw_run tile_of(const gw_run *run, size_t start, float *tile) {
    gw_run part = *run;
    gw_run_set_memory(&part, tile, GW_VALUE_FP32, 0);
    part.count = GW_MIN(run->count - start, TILE_VALUES);
    part.first_block += start / GW_BLOCK_VALUES;
    if (run->residual) {
        part.residual += start;
        part.next_residual += start;
    }
    return part;
}

static bool encode_halves(gw_coding coding, const gw_run *run, uint8_t *out) {
    _Alignas(64) float tile[TILE_VALUES];
    size_t tile_bytes = gw_codec_bytes(coding, TILE_VALUES);
    bool finite = true;
    for (size_t start = 0; start < run->count; start += TILE_VALUES) {
        gw_run part = tile_of(run, start, tile);
        kernels()->widen(run->type, run->halves + start, part.count, tile);
        finite &= encode_floats(coding, &part, out + start / TILE_VALUES * tile_bytes);
    }
    return finite;
}

bool gw_codec_encode(gw_coding coding, const gw_run *run, uint8_t *out) {
    return run->halves ? encode_halves(coding, run, out) : encode_floats(coding, run, out);
}

/* Adds `term`, or only decodes if there is none. */
static bool apply(gw_coding coding, const uint8_t *in, size_t blocks, float *values,
                  const gw_term *term) {
    if (term)
        return kernels()->add(coding, in, blocks, values, term);
    kernels()->decode(coding, in, blocks, values);
    return true;
}

static bool apply_through_copy(gw_coding coding, gw_reader *in, float *values, size_t count,
                               const gw_term *term) {
    uint8_t encoded[LARGEST_BLOCK_BYTES] = {0};
    gw_reader_take(in, encoded, gw_codec_bytes(coding, count));
    if (count == GW_BLOCK_VALUES)
        return apply(coding, encoded, 1, values, term);
    float padded[GW_BLOCK_VALUES] = {0};
    if (term && !term->first)
        memcpy(padded, values, count * sizeof(float));
    bool finite = apply(coding, encoded, 1, padded, term);
    memcpy(values, padded, count * sizeof(float));
    return finite;
}

static bool consume(gw_coding coding, gw_reader *in, const gw_run *run, const gw_term *term) {
    size_t block_bytes = gw_codec_bytes(coding, GW_BLOCK_VALUES);
    bool finite = true;
    for (size_t done = 0; done < run->count;) {
        gw_piece piece = gw_reader_peek(in);
        size_t left = run->count - done;
        size_t blocks = GW_MIN(piece.size / block_bytes, left / GW_BLOCK_VALUES);
        if (blocks > 0) {
            finite &= apply(coding, piece.bytes, blocks, run->values + done, term);
            gw_reader_take(in, NULL, blocks * block_bytes);
            done += blocks * GW_BLOCK_VALUES;
        } else {
            size_t count = GW_MIN(left, GW_BLOCK_VALUES);
            finite &= apply_through_copy(coding, in, run->values + done, count, term);
            done += count;
        }
    }
    return finite;
}

static void decode_floats(gw_coding coding, gw_reader *in, const gw_run *run) {
    if (run->values && coding.codec != GW_CODEC_NONE)
        consume(coding, in, run, NULL);
    else
        gw_reader_take(in, run->values, gw_codec_bytes(coding, run->count));
}

static void decode_halves(gw_coding coding, gw_reader *in, const gw_run *run) {
    _Alignas(64) float tile[TILE_VALUES];
    for (size_t start = 0; start < run->count; start += TILE_VALUES) {
        gw_run part = tile_of(run, start, tile);
        decode_floats(coding, in, &part);
        kernels()->narrow(run->type, tile, part.count, run->halves + start);
    }
}

void gw_codec_decode(gw_coding coding, gw_reader *in, const gw_run *run) {
    if (run->halves)
        decode_halves(coding, in, run);
    else
        decode_floats(coding, in, run);
}

bool gw_codec_add(gw_coding coding, gw_reader *in, const gw_run *sum, const gw_term *term) {
    GW_ASSERT(!sum->halves);
    return consume(coding, in, sum, term);
}
