/* The arithmetic of the gradient norm and the optimizers. Every backend must give exactly these
 * bits, or the replicas of a job on mixed hardware would drift apart. Nothing here may be
 * contracted. */
#pragma once

#include <math.h>

#include "common/base/floats.h"
#include "worker/backend/operations.h"

/* The sum of squares is taken in doubles, over tiles of GW_NORM_TILE values. In a tile, lane j adds
 * the squares of values j, j + GW_NORM_LANES and so on. Then lane j adds lane j + 64, then j + 32,
 * down to j + 1. The tiles' sums are added in the same way, as one tile of any length. */
#define GW_NORM_TILE 8192
#define GW_NORM_LANES 128

/* As in PyTorch's clip_grad_norm_. */
GW_SHARED float gw_clip_factor(float clip, double square_sum) {
    double factor = (double)clip / (sqrt(square_sum) + 1e-6);
    return clip > 0 && factor < 1 ? (float)factor : 1.0F;
}

/* What multiplies a blend's `x`. The least norm is that of PyTorch's Muon. */
GW_SHARED float gw_blend_factor(const gw_blend *blend) {
    if (!blend->square_sum)
        return blend->a;
    double norm = sqrt(*blend->square_sum);
    return blend->a * (blend->normalises ? (float)(1 / (norm < 1e-7 ? 1e-7 : norm))
                                         : gw_clip_factor(blend->clip, *blend->square_sum));
}

/* Updates `weight`, `first` and `second`, which may be scalars or vectors, as PyTorch's AdamW does.
 * `gradient` has been clipped, and `root` takes a square root. */
#define GW_ADAMW_UPDATE(weight, first, second, gradient, scalars, root)                            \
    do {                                                                                           \
        (first) += ((gradient) - (first)) * (scalars).one_minus_beta1;                             \
        (second) =                                                                                 \
            (second) * (scalars).beta2 + (gradient) * (scalars).one_minus_beta2 * (gradient);      \
        (weight) = (weight) * (scalars).decay -                                                    \
                   (first) * (scalars).step_size /                                                 \
                       (root(second) / (scalars).correction2_root + (scalars).epsilon);            \
    } while (0)
