/* Figures and histograms, for the metrics. */
#pragma once

#include <stdatomic.h>

/* One thread changes it, without a lock, and any may read it. */
typedef _Atomic double gw_figure;

static inline void gw_figure_set(gw_figure *figure, double value) {
    atomic_store_explicit(figure, value, memory_order_relaxed);
}

static inline void gw_figure_add(gw_figure *figure, double amount) {
    gw_figure_set(figure, atomic_load_explicit(figure, memory_order_relaxed) + amount);
}

enum {
    GW_HISTOGRAM_BOUNDS = 20
};

/* Of durations. It starts as zeros, and is shared like a figure. */
typedef struct gw_histogram {
    gw_figure counts[GW_HISTOGRAM_BOUNDS + 1];
    gw_figure sum_s;
} gw_histogram;

extern const double gw_histogram_bounds_s[GW_HISTOGRAM_BOUNDS];

void gw_histogram_add(gw_histogram *histogram, double seconds);
double gw_histogram_count(const gw_histogram *histogram);
