/* Feeds the kernels whole blocks: a short last block, and one that lies across two pieces of a
 * message, goes through a zero-padded copy. */
#include "common/codec/codec.h"

#include <string.h>
#include <strings.h>

#include "common/base/numbers.h"
#include "common/codec/int8.h"
#include "common/codec/kernels.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "the wire and the files are little-endian");

#define LARGEST_BLOCK_BYTES (GW_BLOCK_VALUES * sizeof(float))

const char *const gw_codec_names[GW_CODEC_COUNT + 1] = {"none", "bf16", "fp16", "int8", NULL};

static const gw_codec_kernels *kernels(void) {
    return GW_ISA_SELECT(gw_codec_kernels, gw_isa_best());
}

gw_status gw_codec_from_name(const char *name, gw_codec *codec, gw_error *error) {
    for (*codec = 0; *codec < GW_CODEC_COUNT; ++*codec)
        if (strcasecmp(name, gw_codec_names[*codec]) == 0)
            return GW_OK;
    return gw_fail(error, GW_INVALID, "'%s' is not a codec: use none, bf16, fp16 or int8", name);
}

size_t gw_codec_bytes(gw_codec codec, size_t count) {
    size_t bytes = codec == GW_CODEC_INT8
                       ? count + GW_DIVIDE_UP(count, GW_BLOCK_VALUES) * GW_INT8_SCALE_BYTES
                       : count * (codec == GW_CODEC_NONE ? 4 : 2);
    return GW_ROUND_UP(bytes, 4);
}

uint64_t gw_rounding_key(uint64_t seed, uint64_t step, uint32_t slot, uint32_t tensor) {
    uint64_t step_key = gw_random(gw_random(seed, GW_RANDOM_ROUNDING), step);
    return gw_random(gw_random(step_key, slot), tensor);
}

bool gw_codec_encode(gw_codec codec, const gw_run *run, uint8_t *out) {
    if (!run->values) {
        memset(out, 0, gw_codec_bytes(codec, run->count));
        return true;
    }
    size_t blocks = run->count / GW_BLOCK_VALUES, whole = blocks * GW_BLOCK_VALUES;
    bool finite =
        kernels()->encode(codec, run->values, blocks, run->rounding_key, run->first_block, out);
    if (whole < run->count) {
        float padded[GW_BLOCK_VALUES] = {0};
        uint8_t encoded[LARGEST_BLOCK_BYTES];
        memcpy(padded, run->values + whole, (run->count - whole) * sizeof(float));
        finite &= kernels()->encode(codec, padded, 1, run->rounding_key, run->first_block + blocks,
                                    encoded);
        memcpy(out + gw_codec_bytes(codec, whole), encoded,
               gw_codec_bytes(codec, run->count - whole));
    }
    return finite;
}

/* Adds `term`, or only decodes if there is none. */
static bool apply(gw_codec codec, const uint8_t *in, size_t blocks, float *values,
                  const gw_term *term) {
    if (term)
        return kernels()->add(codec, in, blocks, values, term);
    kernels()->decode(codec, in, blocks, values);
    return true;
}

static bool apply_through_copy(gw_codec codec, gw_reader *in, float *values, size_t count,
                               const gw_term *term) {
    uint8_t encoded[LARGEST_BLOCK_BYTES] = {0};
    gw_reader_take(in, encoded, gw_codec_bytes(codec, count));
    if (count == GW_BLOCK_VALUES)
        return apply(codec, encoded, 1, values, term);
    float padded[GW_BLOCK_VALUES] = {0};
    if (term && !term->first)
        memcpy(padded, values, count * sizeof(float));
    bool finite = apply(codec, encoded, 1, padded, term);
    memcpy(values, padded, count * sizeof(float));
    return finite;
}

static bool consume(gw_codec codec, gw_reader *in, const gw_run *run, const gw_term *term) {
    size_t block_bytes = gw_codec_bytes(codec, GW_BLOCK_VALUES);
    bool finite = true;
    for (size_t done = 0; done < run->count;) {
        gw_piece piece = gw_reader_peek(in);
        size_t left = run->count - done;
        size_t blocks = GW_MIN(piece.size / block_bytes, left / GW_BLOCK_VALUES);
        if (blocks > 0) {
            finite &= apply(codec, piece.bytes, blocks, run->values + done, term);
            gw_reader_take(in, NULL, blocks * block_bytes);
            done += blocks * GW_BLOCK_VALUES;
        } else {
            size_t count = GW_MIN(left, GW_BLOCK_VALUES);
            finite &= apply_through_copy(codec, in, run->values + done, count, term);
            done += count;
        }
    }
    return finite;
}

void gw_codec_decode(gw_codec codec, gw_reader *in, const gw_run *run) {
    if (run->values && codec != GW_CODEC_NONE)
        consume(codec, in, run, NULL);
    else
        gw_reader_take(in, run->values, gw_codec_bytes(codec, run->count));
}

bool gw_codec_add(gw_codec codec, gw_reader *in, const gw_run *sum, const gw_term *term) {
    return consume(codec, in, sum, term);
}
