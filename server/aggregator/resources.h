/* What all of a server's jobs share. It outlives them, and the loop's thread owns it. */
#pragma once

#include "common/rpc/stream.h"
#include "common/wire/protocol.h"
#include "server/aggregator/metrics.h"

typedef struct gw_server_resources {
    gw_loop *loop;
    gw_lane **lanes; /* with none, sums are done on the loop's thread */
    uint32_t lane_count;
    uint64_t memory_bytes, free_bytes;
    uint64_t follower_bytes; /* of results that wait to be read by followers */
    uint64_t refused_bytes;  /* what the last plan needed, if that much was not free */
    gw_server_metrics metrics;
} gw_server_resources;
