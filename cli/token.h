/* What `gradwire up` shares with `gradwire token`. */
#pragma once

#include "cli/client/own_cluster.h"

#define GW_TTL_MS 86400000
#define GW_TTL_FLAG(ttl_ms)                                                                        \
    {                                                                                              \
        "--ttl", "TIME", GW_FLAG_DURATION, &(ttl_ms),                                              \
            "for how long the token admits machines (default: 24h)", 1000, 365 * 864e5             \
    }

/* Makes a token, and prints it with the command that uses it. `event` is for JSON. */
gw_status gw_token_issue(const gw_own_cluster *cluster, uint64_t ttl_ms, const char *event,
                         bool prints_json, gw_error *error);
