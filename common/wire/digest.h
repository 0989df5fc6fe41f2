/* A fast digest that shows whether two processes hold the same bytes. Not for adversaries. */
#pragma once

#include "common/base/reader.h"
#include "common/simd/isa.h"

typedef struct gw_digester {
    uint64_t (*run)(gw_reader bytes, uint64_t seed);
} gw_digester;

GW_ISA_DECLARE(gw_digester, gw_digester);

/* XXH3-64. */
static inline uint64_t gw_digest(gw_reader bytes, uint64_t seed) {
    return GW_ISA_SELECT(gw_digester, gw_isa_best())->run(bytes, seed);
}

static inline uint64_t gw_digest_memory(const void *bytes, size_t size, uint64_t seed) {
    return gw_digest(gw_reader_of(&(gw_piece){bytes, size}), seed);
}
