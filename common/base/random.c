#include "common/base/random.h"

#include <math.h>
#include <sys/random.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/exact_math.h"

/* Marsaglia's polar method. */
void gw_random_normal_pair(uint64_t key, uint64_t pair, double out[2]) {
    uint64_t attempts = gw_random(key, pair);
    for (uint64_t draw = 0;; draw += 2) {
        double x = 2 * gw_random_unit(attempts, draw) - 1;
        double y = 2 * gw_random_unit(attempts, draw + 1) - 1;
        double square = x * x + y * y;
        if (square < 1) {
            double scale = sqrt(-2 * gw_exact_log(square) / square);
            out[0] = x * scale;
            out[1] = y * scale;
            return;
        }
    }
}

/* A Feistel network permutes the next power of four; walking its cycle leads back into range. */
uint64_t gw_random_permute(uint64_t key, uint64_t index, uint64_t count) {
    unsigned half_bits = 1;
    while (half_bits < 32 && (count - 1) >> (2 * half_bits))
        half_bits++;
    uint64_t mask = ((uint64_t)1 << half_bits) - 1;
    do {
        uint64_t left = index >> half_bits, right = index & mask;
        for (uint64_t round = 0; round < 8; round++) {
            uint64_t mixed = left ^ (gw_random(key, right << 3 | round) & mask);
            left = right;
            right = mixed;
        }
        index = left << half_bits | right;
    } while (index >= count);
    return index;
}

uint64_t gw_random_id(void) {
    uint64_t id;
    if (getrandom(&id, sizeof id, 0) != sizeof id)
        id = gw_random((uint64_t)gw_now_us(), (uint64_t)getpid());
    return id ? id : 1;
}
