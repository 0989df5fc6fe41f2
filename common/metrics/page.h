/* A page of metrics in Prometheus's text format. */
#pragma once

#include <stdint.h>
#include <stdio.h>

#include "common/base/histogram.h"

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
