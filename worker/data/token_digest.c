#include "worker/data/token_digest.h"

#include "common/base/numbers.h"

#define PRIME (((uint64_t)1 << 61) - 1)
#define BASE                                                                                       \
    ((uint64_t)0x13c6ef372fe94f8e) /* a primitive root, so no two places have the same weight */

/* The products of this many tokens are summed before one reduction. */
#define RUN_TOKENS 256

__extension__ typedef unsigned __int128 uint128;

/* The remainder of a number below 2^123. It needs no division, since 2^61 leaves 1. */
static uint64_t reduce(uint128 number) {
    uint64_t folded = (uint64_t)(number & PRIME) + (uint64_t)(number >> 61);
    folded = (folded & PRIME) + (folded >> 61);
    return folded >= PRIME ? folded - PRIME : folded;
}

static uint64_t multiply(uint64_t first, uint64_t second) {
    return reduce((uint128)first * second);
}

/* A digest is the polynomial's value plus 1. */
uint64_t gw_token_digest_add(uint64_t digest, const uint32_t *tokens, size_t count) {
    uint64_t powers[RUN_TOKENS + 1] = {1}, value = digest - 1;
    for (size_t i = 1; i <= GW_MIN(count, RUN_TOKENS); i++)
        powers[i] = multiply(powers[i - 1], BASE);
    for (size_t first = 0; first < count; first += RUN_TOKENS) {
        size_t run = GW_MIN(count - first, RUN_TOKENS);
        uint128 sum = (uint128)value * powers[run];
        for (size_t i = 0; i < run; i++)
            sum += (uint128)tokens[first + i] * powers[run - 1 - i];
        value = reduce(sum);
    }
    return value + 1;
}

uint64_t gw_token_digest_join(uint64_t digest, uint64_t next, uint64_t count) {
    uint64_t value = digest - 1;
    for (uint64_t power = BASE; count > 0; count /= 2, power = multiply(power, power))
        value = count % 2 ? multiply(value, power) : value;
    return reduce((uint128)value + next - 1) + 1;
}
