#include <malloc.h>

#include "cli/command.h"
#include "common/daemon/daemon.h"
#include "server/aggregator/aggregator.h"

/* Under TLS, a core moves about 3 Gbit/s each way, so these can fill a 25 Gbit/s link. */
#define DEFAULT_THREAD_LIMIT 8

static void hand_over(void *aggregator) {
    gw_aggregator_hand_over(aggregator);
}

static gw_status run(gw_invocation *invocation, gw_error *error) {
    gw_aggregator_options options = {.memory_bytes = gw_usable_memory_bytes() / 4 * 3, .weight = 1};
    uint64_t threads = GW_MIN(gw_usable_cores(), DEFAULT_THREAD_LIMIT);
    gw_daemon_options process = {"server", .address = &options.endpoint.advertise,
                                 .grace_ms = GW_GRACE_MS};
    const gw_flag flags[] = {
        {"--memory", "BYTES", GW_FLAG_BYTES, &options.memory_bytes,
         "the most that jobs may reserve (default: 3/4 of the machine's)", 0x1p20, 0x1p50},
        {"--weight", "W", GW_FLAG_NUMBER, &options.weight,
         "its share of the chunks, relative to other servers (default: 1)", 1e-6, 1e6},
        {"--threads", "N", GW_FLAG_COUNT, &threads,
         "how many cores the network and the sums may use (default: the cores, up to 8)", 1, 256},
        GW_GRACE_FLAG(process.grace_ms),
        GW_METRICS_FLAG(process.metrics),
        GW_TRACE_FLAG(process.trace),
        {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    options.node = invocation->node;
    options.endpoint = invocation->endpoint;
    process.name = invocation->node.name;
    process.prints_json = invocation->json;
    options.threads = (uint32_t)threads;

    gw_daemon daemon;
    gw_aggregator *aggregator;
    GW_TRY(gw_daemon_open(&daemon, &process, error));
    /* gRPC's buffers come from any of its threads, and each arena keeps a peak of its own. But TLS
     * allocates for every record, so network threads that shared an arena would wait for it. */
    mallopt(M_ARENA_MAX, (int)gw_aggregator_network_threads(options.threads));
    gw_status status = gw_aggregator_start(&options, gw_daemon_events(&daemon), &aggregator, error);
    if (status == GW_OK) {
        status = gw_daemon_wait(&daemon, gw_aggregator_metrics_source(aggregator), hand_over,
                                aggregator, error);
        gw_aggregator_stop(aggregator);
    }
    gw_daemon_close(&daemon);
    return status;
}

const gw_command gw_server_command = {
    "server", "Run an aggregation server, which averages gradients", GW_COMMAND_NODE, .run = run};
