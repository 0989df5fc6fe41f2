/* Compiled for each instruction set: distributions build xxHash's library for the oldest. */
#include "common/wire/digest.h"

#include "common/simd/vector.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

static uint64_t run(gw_reader bytes, uint64_t seed) {
    XXH3_state_t state;
    XXH3_INITSTATE(&state);
    XXH3_64bits_reset_withSeed(&state, seed);
    while (bytes.remaining > 0) {
        gw_piece piece = gw_reader_peek(&bytes);
        XXH3_64bits_update(&state, piece.bytes, piece.size);
        gw_reader_take(&bytes, NULL, piece.size);
    }
    return XXH3_64bits_digest(&state);
}

const gw_digester GW_ISA_NAME(gw_digester) = {run};
