#include <malloc.h>

#include "cli/process/role.h"
#include "server/aggregator/aggregator.h"

/* More cannot be fed by one network thread. */
#define DEFAULT_THREAD_LIMIT 4

static void hand_over(void *aggregator) {
    gw_aggregator_hand_over(aggregator);
}

static gw_status run(gw_invocation *invocation, gw_error *error) {
    gw_aggregator_options options = {.memory_bytes = gw_usable_memory_bytes() / 4 * 3, .weight = 1};
    uint64_t threads = GW_MIN(gw_usable_cores(), DEFAULT_THREAD_LIMIT);
    uint64_t grace_ms = GW_GRACE_MS;
    gw_outlets outlets = {0};
    const gw_flag flags[] = {
        {"--memory", "BYTES", GW_FLAG_BYTES, &options.memory_bytes,
         "the most that jobs may reserve (default: 3/4 of the machine's)", 0x1p20, 0x1p50},
        {"--weight", "W", GW_FLAG_NUMBER, &options.weight,
         "its share of the chunks, relative to other servers (default: 1)", 1e-6, 1e6},
        {"--threads", "N", GW_FLAG_COUNT, &threads,
         "one for the network, and the rest for sums (default: the cores, up to 4)", 1, 256},
        GW_GRACE_FLAG(grace_ms),
        GW_METRICS_FLAG(outlets.metrics),
        GW_TRACE_FLAG(outlets.trace),
        {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    options.node = invocation->node;
    options.endpoint = invocation->endpoint;
    options.threads = (uint32_t)threads;

    gw_role role;
    gw_aggregator *aggregator;
    GW_TRY(gw_role_open(&role, invocation, &options.endpoint.advertise, &outlets, error));
    /* gRPC's buffers come from any of its threads, and each arena would keep a peak of its own. */
    mallopt(M_ARENA_MAX, 1);
    gw_status status = gw_aggregator_start(&options, gw_role_events(&role), &aggregator, error);
    if (status == GW_OK) {
        status = gw_role_wait(&role, gw_aggregator_subject(aggregator),
                              &(gw_handover){hand_over, aggregator, grace_ms}, error);
        gw_aggregator_stop(aggregator);
    }
    gw_role_close(&role);
    return status;
}

const gw_command gw_server_command = {
    "server", "Run an aggregation server, which averages gradients", GW_REACH_ATTENDS, .run = run};
