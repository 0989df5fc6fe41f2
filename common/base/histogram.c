#include "common/base/histogram.h"

#include <stddef.h>

const double gw_histogram_bounds_s[GW_HISTOGRAM_BOUNDS] = {
    1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1,
    0.25, 0.5,    1,    2.5,  5,      10,   25,   50,    100,  250};

void gw_histogram_add(gw_histogram *histogram, double seconds) {
    size_t bucket = 0;
    while (bucket < GW_HISTOGRAM_BOUNDS && seconds > gw_histogram_bounds_s[bucket])
        bucket++;
    gw_figure_add(&histogram->counts[bucket], 1);
    gw_figure_add(&histogram->sum_s, seconds);
}

double gw_histogram_count(const gw_histogram *histogram) {
    double count = 0;
    for (size_t bucket = 0; bucket <= GW_HISTOGRAM_BOUNDS; bucket++)
        count += histogram->counts[bucket];
    return count;
}
