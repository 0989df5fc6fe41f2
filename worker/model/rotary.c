/* Frequencies and angles are rounded to fp32 where transformers rounds them, which shows at far
 * positions. */
#include "worker/model/rotary.h"

#include <math.h>

#include "common/base/exact_math.h"

/* For x from 0 to about 100, and without libm. */
static double exponential(double x) {
    double series = 1;
    for (int power = 12; power >= 1; power--)
        series = 1 + series * (x / 1024) / power;
    return gw_exact_power(series, 1024);
}

static float cosine_of_half_turns(double half_turns) {
    double fraction = fmod(fabs(half_turns), 2); /* which is exact */
    return (float)gw_exact_cos_pi(fraction > 1 ? 2 - fraction : fraction);
}

static float scale_frequency(const gw_rope_scaling *s, float frequency) {
    float turns = (float)s->original_positions / ((float)(2 * M_PI) / frequency);
    if (s->factor == 0 || turns > s->high_turns)
        return frequency;
    if (turns <= s->low_turns)
        return frequency / (float)s->factor;
    float kept = (turns - (float)s->low_turns) / (float)(s->high_turns - s->low_turns);
    return (1 - kept) * frequency / (float)s->factor + kept * frequency;
}

void gw_rotary_fill(const gw_model_shape *shape, size_t positions, float *table) {
    size_t width = shape->head_width, pairs = width / 2;
    for (size_t pair = 0; pair < pairs; pair++) {
        float exponent = (float)(2 * pair) / (float)width;
        float frequency =
            scale_frequency(&shape->rope_scaling,
                            1 / (float)exponential(exponent * gw_exact_log(shape->rope_theta)));
        for (size_t position = 0; position < positions; position++) {
            double half_turns = (double)((float)position * frequency) / M_PI;
            table[position * width + pair] = cosine_of_half_turns(half_turns);
            table[position * width + pairs + pair] = cosine_of_half_turns(half_turns - 0.5);
        }
    }
}
