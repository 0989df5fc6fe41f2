/* Turns runs of values into wire bytes and back, with the same bytes on every processor.
 * Stateless, so safe on any thread. docs/protocol.md defines the formats. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/base/error.h"
#include "common/base/reader.h"

/* The numbers are the protocol's. */
typedef enum gw_codec {
    GW_CODEC_NONE,
    GW_CODEC_BF16,
    GW_CODEC_FP16,
    GW_CODEC_INT8,
    GW_CODEC_INT4,
    GW_CODEC_TOPK,
    GW_CODEC_LOG8, /* for magnitudes; a job has one of those before it */
    GW_CODEC_COUNT
} gw_codec;

#define GW_JOB_CODEC_COUNT GW_CODEC_LOG8

extern const char *const gw_codec_names[GW_CODEC_COUNT];
extern const char *const gw_job_codec_names[GW_JOB_CODEC_COUNT + 1]; /* ends with NULL */

gw_status gw_codec_from_name(const char *name, gw_codec *codec, gw_error *error);

/* A tensor is cut only at multiples of this, so cuts never split a block of any codec. */
#define GW_BLOCK_VALUES 256

/* A codec with its setting. */
typedef struct gw_coding {
    gw_codec codec;
    uint32_t kept; /* topk's: values of each block, from 1 to all */
} gw_coding;

#define GW_DEFAULT_RATIO 0.1
#define GW_LEAST_RATIO 0.002 /* one value of a block */

/* `ratio` is the share of values that topk keeps. The other codecs ignore it. */
gw_coding gw_coding_of(gw_codec codec, double ratio);

/* How the mean of that many slots travels back. It differs only for topk: the mean has at most the
 * union of the slots' values, and is int8 if that is no larger. */
gw_coding gw_coding_of_mean(gw_coding coding, uint32_t slots);

/* How a job sends magnitudes, such as Adam's second moments. The integer codecs and fp16 would
 * round the small ones to 0. */
static inline gw_coding gw_coding_of_magnitudes(gw_coding coding) {
    return (gw_coding){coding.codec == GW_CODEC_NONE ? GW_CODEC_NONE : GW_CODEC_LOG8};
}

/* Whether a slot's weight is folded into its values; see gw_run. */
static inline bool gw_codec_folds_weight(gw_codec codec) {
    return codec == GW_CODEC_INT8 || codec == GW_CODEC_INT4 || codec == GW_CODEC_LOG8;
}

/* The encoded size of a run of `count` values, padded to a multiple of 4 bytes. */
size_t gw_codec_bytes(gw_coding coding, size_t count);

/* Stands where a slot would, in the key that rounds a server's result. */
#define GW_RESULT_SLOT UINT32_MAX

/* The key for stochastic rounding of one tensor. */
uint64_t gw_rounding_key(uint64_t seed, uint64_t step, uint32_t slot, uint32_t tensor);

/* How values lie in memory. The codecs compute in fp32: 16-bit values are widened as they are read,
 * and rounded to nearest even as they are written, so the wire does not show the type. */
typedef enum gw_value_type {
    GW_VALUE_FP32,
    GW_VALUE_BF16,
    GW_VALUE_FP16
} gw_value_type;

/* A run of one tensor's values. One without memory reads as zeros, and discards what is written. */
typedef struct gw_run {
    float *values; /* NULL if they are not fp32 */
    size_t count;
    uint64_t rounding_key;
    uint64_t first_block; /* of the run, within its tensor */

    /* For topk's error feedback, or both NULL: the first is added to the values, and the second
     * gets what the encoding leaves of that sum. */
    const float *residual;
    float *next_residual;

    /* Unless 0, int8, int4 and log8 encode the values times this, which is 1 or more. Their scales
     * are then powers of two, so that a sum of several such runs is made of small integers too. */
    float weight;

    uint16_t *halves; /* in place of `values`, if `type` has 16 bits */
    gw_value_type type;
} gw_run;

/* Points the run at the values from `offset` on, of a tensor that lies at `memory` or is NULL. */
static inline void gw_run_set_memory(gw_run *run, void *memory, gw_value_type type, size_t offset) {
    run->values = memory && type == GW_VALUE_FP32 ? (float *)memory + offset : NULL;
    run->halves = memory && type != GW_VALUE_FP32 ? (uint16_t *)memory + offset : NULL;
    run->type = type;
}

static inline bool gw_run_has_memory(const gw_run *run) {
    return run->values || run->halves;
}

/* Writes gw_codec_bytes to `out`. Returns false if decoding them gives a non-finite value. */
bool gw_codec_encode(gw_coding coding, const gw_run *run, uint8_t *out);

/* Consumes gw_codec_bytes. */
void gw_codec_decode(gw_coding coding, gw_reader *in, const gw_run *run);

/* One term of a weighted mean: sum = (sum + weight * decoded) / divisor. */
typedef struct gw_term {
    float weight;
    float divisor; /* 1 for all but the last term */
    bool first;    /* the sum is +0, whatever its memory holds */
} gw_term;

/* Decodes and adds to an fp32 sum in one pass. Returns false if it now holds a non-finite value. */
bool gw_codec_add(gw_coding coding, gw_reader *in, const gw_run *sum, const gw_term *term);
