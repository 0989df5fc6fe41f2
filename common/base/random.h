/* Counter-based random numbers: each is a pure function of what it is for, so neither threads nor
 * plans nor restarts can change one. Part of what fixes a job's digest: never alter a formula. */
#pragma once

#include <stdint.h>

#include "common/base/numbers.h"

typedef enum gw_random_purpose {
    GW_RANDOM_WEIGHTS = 1,
    GW_RANDOM_SAMPLES = 2,
    GW_RANDOM_ROUNDING = 3,
    GW_RANDOM_GENERATION = 4,
    GW_RANDOM_DROPOUT = 5
} gw_random_purpose;

/* Draw number `counter` of the sequence `key`, as in SplitMix64. A draw can key another sequence.
 */
GW_SHARED uint64_t gw_random(uint64_t key, uint64_t counter) {
    uint64_t bits = key + (counter + 1) * 0x9e3779b97f4a7c15ULL;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ULL;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebULL;
    return bits ^ bits >> 31;
}

/* Uniform in the open interval (0, 1). */
GW_SHARED double gw_random_unit(uint64_t key, uint64_t counter) {
    return ((double)(gw_random(key, counter) >> 12) + 0.5) / 4503599627370496.0;
}

/* Draws 2 * `pair` and 2 * `pair` + 1 of a standard normal sequence. */
void gw_random_normal_pair(uint64_t key, uint64_t pair, double out[2]);

/* Where `index` goes under the permutation of 0..count-1 that `key` picks. Needs no table. */
uint64_t gw_random_permute(uint64_t key, uint64_t index, uint64_t count);

/* An unpredictable id for a job or a process, never 0. */
uint64_t gw_random_id(void);
