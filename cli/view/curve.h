/* A job's loss over its steps, in bounded memory, and its plot. */
#pragma once

#include "cli/view/frame.h"

#define GW_CURVE_POINTS 2048

/* The mean of `count` losses in a row. */
typedef struct gw_curve_point {
    uint64_t first_step, last_step, count;
    double loss;
} gw_curve_point;

/* Starts as zeros. */
typedef struct gw_curve {
    gw_curve_point points[GW_CURVE_POINTS];
    size_t count;
    unsigned halvings;
} gw_curve;

/* A job that has gone back to a checkpoint repeats steps: the later losses are forgotten. */
void gw_curve_add(gw_curve *curve, uint64_t step, double loss);

/* Takes `rows` lines, at least 3, of which the last shows the steps. The curve must have a
 * point. */
void gw_curve_draw(const gw_curve *curve, gw_frame *frame, int rows);
