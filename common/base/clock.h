/* Time: monotonic, but for gw_wall_time_s. */
#pragma once

#include <stdint.h>
#include <time.h>

#define GW_NEVER INT64_MAX

static inline int64_t gw_now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static inline int64_t gw_now_ms(void) {
    return gw_now_us() / 1000;
}

/* Since 1970. */
static inline double gw_wall_time_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}
