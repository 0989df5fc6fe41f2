/* One plan's life on a server: its workers' streams, the memory for its sums, and the trips to the
 * summing threads. Owned by the loop's thread. */
#pragma once

#include "common/rpc/stream.h"
#include "server/aggregator/metrics.h"
#include "server/aggregator/shard.h"

/* What all tenants share. It outlives them. */
typedef struct gw_premises {
    gw_loop *loop;
    gw_lane **lanes; /* with none, sums are done on the loop's thread */
    uint32_t lane_count;
    uint64_t memory_bytes, free_bytes;
    uint64_t refused_bytes; /* that the last plan needed, if they were not free */
    gw_server_metrics metrics;
} gw_premises;

typedef struct gw_tenant gw_tenant;

/* Reserves all the memory that the plan can need, or says how much that is. */
gw_status gw_tenant_create(gw_premises *premises, const Gw__Plan *plan, uint32_t server,
                           gw_tenant **tenant, gw_error *error);

/* Ends its streams. It frees itself when its sums are back from the threads and the network. */
void gw_tenant_close(gw_tenant *tenant);

/* Takes ownership of a worker's stream, and of the first message that came on it. */
void gw_tenant_admit(gw_tenant *tenant, const Gw__Contribution *header, gw_stream *stream,
                     gw_message *first);

/* Whether a worker of its plan has yet to speak. */
bool gw_tenant_expects_workers(const gw_tenant *tenant);

/* Shows the workers that their links are alive. */
void gw_tenant_pulse(gw_tenant *tenant);
