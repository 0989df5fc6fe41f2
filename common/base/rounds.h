/* Which steps a job commits. With local steps, several make up a round, which is exchanged and
 * committed as one and has the number of its last step. Without them, each step is a round. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/numbers.h"

#define GW_LOCAL_STEP_LIMIT 100000

/* Rounds end at the multiples of `local_steps`, and at `last_step`. Either may be 0 for none. */
typedef struct gw_rounds {
    uint64_t local_steps, last_step;
} gw_rounds;

static inline uint64_t gw_round_steps(gw_rounds rounds) {
    return GW_MAX(rounds.local_steps, 1);
}

/* The number of the round that follows `step`. */
static inline uint64_t gw_round_after(gw_rounds rounds, uint64_t step) {
    uint64_t end = step - step % gw_round_steps(rounds) + gw_round_steps(rounds);
    return step < rounds.last_step ? GW_MIN(end, rounds.last_step) : end;
}

/* How many rounds lead from one step to a later one, which is not beyond the last. */
static inline uint64_t gw_rounds_between(gw_rounds rounds, uint64_t from, uint64_t to) {
    uint64_t steps = gw_round_steps(rounds);
    return to > from ? (to - 1) / steps + 1 - from / steps : 0;
}

/* Whether what is due `every` so many steps is due after the round with this number. */
static inline bool gw_round_reaches(gw_rounds rounds, uint64_t number, uint64_t every) {
    return every > 0 && number > 0 && number % every <= (number - 1) % gw_round_steps(rounds);
}
