/* A partial sum of int8, int4 or log8 slots, without loss and in few bytes. Their scales are
 * powers of two, so each block of the sum is a power of two times small integers. Stateless, so
 * safe on any thread. docs/protocol.md defines the bytes. */
#pragma once

#include "common/codec/codec.h"

/* The most that gw_sum_pack writes for that many values, in that many runs. */
size_t gw_sum_most_packed_bytes(size_t values, size_t runs);

/* Returns the size. Every value but -0, which no sum holds, keeps its bits. */
size_t gw_sum_pack(const float *values, size_t count, uint8_t *out);

/* Consumes a run of `count` values. Returns false if the bytes are no such run. */
bool gw_sum_skip_packed(gw_reader *in, size_t count);

/* As gw_codec_add with a weight of 1. Bytes that are no such run count as non-finite. */
bool gw_sum_add_packed(gw_reader *in, const gw_run *sum, const gw_term *term);
