#include "cli/view/curve.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "common/base/numbers.h"
#include "common/base/text.h"

enum {
    LABEL_COLUMNS = 8,
    CELL_LIMIT = 512 /* across */
};

#define LOSS_LIMIT 1e100 /* so that no sum overflows */

static void merge(gw_curve_point *into, gw_curve_point next) {
    into->count += next.count;
    into->loss += (next.loss - into->loss) * (double)next.count / (double)into->count;
    into->last_step = next.last_step;
}

void gw_curve_add(gw_curve *curve, uint64_t step, double loss) {
    if (step == 0 || !(fabs(loss) < LOSS_LIMIT))
        return;
    while (curve->count > 0 && curve->points[curve->count - 1].last_step >= step)
        curve->count--;
    if (curve->count == GW_CURVE_POINTS) {
        curve->count /= 2;
        curve->halvings = GW_MIN(curve->halvings + 1, 40);
        for (size_t i = 0; i < curve->count; i++) {
            curve->points[i] = curve->points[2 * i];
            merge(&curve->points[i], curve->points[2 * i + 1]);
        }
    }
    gw_curve_point point = {step, step, 1, loss};
    if (curve->count > 0 && curve->points[curve->count - 1].count >> curve->halvings == 0)
        merge(&curve->points[curve->count - 1], point);
    else
        curve->points[curve->count++] = point;
}

/* A cell has 2 x 4 dots as a Braille pattern, and 1 x 3 as ASCII. */
typedef struct plot {
    int cells, rows, across, down;
    double losses[2 * CELL_LIMIT]; /* for each column of dots */
    int heights[2 * CELL_LIMIT];   /* in dots from the top */
    double least, most;
    bool is_logarithmic;
} plot;

static int column_of(const gw_curve *curve, size_t index, int columns) {
    const gw_curve_point *point = &curve->points[index];
    uint64_t first = curve->points[0].first_step, last = curve->points[curve->count - 1].last_step;
    uint64_t middle = point->first_step + (point->last_step - point->first_step) / 2;
    if (index == 0)
        return 0;
    return (int)lround((double)(middle - first) / (double)(last - first) * (columns - 1));
}

/* A column has the mean of its points, and straight lines fill those that have none. */
static void sample(plot *p, const gw_curve *curve) {
    int columns = p->cells * p->across, filled = 0;
    for (size_t i = 0; i < curve->count;) {
        int column = column_of(curve, i, columns);
        gw_curve_point mean = curve->points[i];
        while (++i < curve->count && column_of(curve, i, columns) == column)
            merge(&mean, curve->points[i]);
        for (double from = p->losses[GW_MAX(filled - 1, 0)]; filled <= column; filled++)
            from = p->losses[filled] = from + (mean.loss - from) / (column - filled + 1);
    }
    for (; filled < columns; filled++)
        p->losses[filled] = p->losses[GW_MAX(filled - 1, 0)];
}

/* The first steps' fall would otherwise flatten all that comes later. */
static void scale(plot *p) {
    int columns = p->cells * p->across;
    p->least = p->most = p->losses[0];
    for (int x = 0; x < columns; x++) {
        p->least = fmin(p->least, p->losses[x]);
        p->most = fmax(p->most, p->losses[x]);
    }
    p->is_logarithmic = p->least > 1 / LOSS_LIMIT && p->most > 3 * p->least;
    for (int x = 0; x < columns; x++) {
        double depth = p->most == p->least ? 0.5
                       : p->is_logarithmic ? log(p->most / p->losses[x]) / log(p->most / p->least)
                                           : (p->most - p->losses[x]) / (p->most - p->least);
        p->heights[x] = (int)lround(depth * (p->rows * p->down - 1));
    }
}

/* A column's dots reach half way to those of its neighbours. */
static bool has_dot(const plot *p, int x, int y) {
    int own = p->heights[x];
    int before = own + (p->heights[GW_MAX(x - 1, 0)] - own) / 2;
    int after = own + (p->heights[GW_MIN(x + 1, p->cells * p->across - 1)] - own) / 2;
    return y >= GW_MIN(own, GW_MIN(before, after)) && y <= GW_MAX(own, GW_MAX(before, after));
}

static unsigned dots_in(const plot *p, int cell, int row) {
    static const unsigned bits[2][4] = {{1, 2, 4, 64}, {8, 16, 32, 128}}; /* as Unicode has them */
    unsigned dots = 0;
    for (int x = 0; x < p->across; x++)
        for (int y = 0; y < p->down; y++)
            dots |= has_dot(p, cell * p->across + x, row * p->down + y) ? bits[x][y] : 0;
    return dots;
}

static void draw_row(const plot *p, gw_frame *frame, int row) {
    double depth = (double)row / (p->rows - 1);
    double loss = p->is_logarithmic ? p->most * pow(p->least / p->most, depth)
                                    : p->most - depth * (p->most - p->least);
    bool is_labelled = row == p->rows - 1 || (row % 3 == 0 && (row == 0 || row < p->rows - 2));
    char label[32] = "";
    if (is_labelled)
        gw_format(label, sizeof label, fabs(loss) < 100 ? "%.3f" : "%.0e", loss);
    gw_frame_put(frame, GW_INK_FAINT, "%*.*s ", LABEL_COLUMNS - 2, LABEL_COLUMNS - 2, label);
    gw_frame_repeat(frame, GW_INK_FAINT, is_labelled ? "┤" : "│", is_labelled ? '+' : '|', 1);
    for (int cell = 0, blanks = 0; cell < p->cells; cell++, blanks++) {
        unsigned dots = dots_in(p, cell, row);
        const char pattern[] = {'\xe2', (char)(0xa0 | dots >> 6), (char)(0x80 | (dots & 63)), '\0'};
        if (dots == 0)
            continue;
        gw_frame_repeat(frame, GW_INK_PLAIN, " ", ' ', blanks);
        gw_frame_repeat(frame, GW_INK_ACCENT, pattern, " '-'_:.|"[dots & 7], 1);
        blanks = -1;
    }
    gw_frame_end_line(frame);
}

void gw_curve_draw(const gw_curve *curve, gw_frame *frame, int rows) {
    plot p = {.cells = GW_CLAMP(frame->extent.columns - LABEL_COLUMNS, 1, CELL_LIMIT),
              .rows = rows - 1,
              .across = frame->has_unicode ? 2 : 1,
              .down = frame->has_unicode ? 4 : 3};
    sample(&p, curve);
    scale(&p);
    for (int row = 0; row < p.rows; row++)
        draw_row(&p, frame, row);
    gw_frame_put(frame, GW_INK_FAINT, "%*sstep %" PRIu64 "%s", LABEL_COLUMNS, "",
                 curve->points[0].first_step,
                 p.is_logarithmic && p.cells > 40 ? "   (loss on a log scale)" : "");
    gw_frame_put(frame, GW_INK_FAINT, "%*" PRIu64, GW_MIN(gw_frame_room(frame), CELL_LIMIT),
                 curve->points[curve->count - 1].last_step);
    gw_frame_end_line(frame);
}
