/* Limits how fast one address can try join tokens. Only wrong ones count. It is told the time. */
#pragma once

#include "common/base/host_port.h"

/* Starts as zeros. Addresses share its entries by a hash, so its size is fixed. */
typedef struct gw_guess_limiter {
    int64_t forgiven_ms[4096]; /* when an entry's wrong tokens will all have been forgotten */
} gw_guess_limiter;

/* Fails with GW_EXHAUSTED while that host may try no token. */
gw_status gw_guess_limiter_check(const gw_guess_limiter *limiter, const char *host, int64_t now_ms,
                                 gw_error *error);
void gw_guess_limiter_count(gw_guess_limiter *limiter, const char *host, int64_t now_ms);
