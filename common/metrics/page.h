/* A page of metrics in Prometheus's text format, and the figures that go on one. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>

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

void gw_histogram_add(gw_histogram *histogram, double seconds);
double gw_histogram_count(const gw_histogram *histogram);

typedef struct gw_page {
    FILE *out;
    const char *family; /* that is being written */
} gw_page;

/* Begins a family: a counter if its name ends in _total, and otherwise a gauge. */
void gw_page_family(gw_page *page, const char *name, const char *help);

/* One of its samples. `labels` has names and values in turn, and then NULL; a value may be any
 * text.
 */
void gw_page_sample(gw_page *page, const char *const *labels, double value);
#define GW_LABELS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Whole families without labels. */
void gw_page_value(gw_page *page, const char *name, const char *help, double value);
void gw_page_histogram(gw_page *page, const char *name, const char *help,
                       const gw_histogram *histogram);
