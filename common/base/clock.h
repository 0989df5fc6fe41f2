/* Monotonic time. */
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
