#include "worker/exchange/link_probe.h"

#include "common/base/memory.h"
#include "common/wire/padding.h"

enum {
    LEAST_MESSAGES = 32, /* so that the first one's way there is a small part of the time */
    MESSAGES_IN_FLIGHT = 8,
    LONGEST_US = 4000000
};

/* The link may be far slower than the coordinator thought, and a step waits behind whatever is in
 * flight. So the window starts at what a step sends anyway, and doubles with each round trip. */
typedef struct gw_probed_stream {
    uint64_t wanted_bytes, sent_bytes, returned_bytes;
    uint64_t window_bytes, full_window_bytes;
    int64_t began_us;
    int64_t timed_us; /* the start, or when the window became full */
    uint64_t untimed_bytes;
} probed_stream;

gw_status gw_link_probe_init(gw_link_probe *probe, const Gw__Plan *plan, uint32_t slot,
                             gw_error *error) {
    *probe = (gw_link_probe){0};
    if (slot >= plan->n_slot_hosts || plan->n_servers == 0 || plan->servers[0]->probe_bytes == 0)
        return GW_OK;
    GW_TRY(GW_NEW(probe->streams, plan->n_servers, error));
    GW_TRY(GW_NEW(probe->rates, plan->n_servers, error));
    uint64_t shard_bytes = 0;
    for (size_t i = 0; i < plan->n_chunk_values; i++)
        shard_bytes += plan->chunk_values[i] * sizeof(float);
    shard_bytes /= plan->n_servers;
    for (; probe->stream_count < plan->n_servers; probe->stream_count++) {
        const Gw__PlannedServer *server = plan->servers[probe->stream_count];
        uint64_t bytes = server->host == plan->slot_hosts[slot] ? 0 : server->probe_bytes;
        uint64_t full =
            MESSAGES_IN_FLIGHT * GW_CLAMP(bytes / LEAST_MESSAGES, 1, GW_MOST_PADDING_BYTES);
        probe->streams[probe->stream_count] =
            (probed_stream){bytes, .window_bytes = GW_CLAMP(shard_bytes, MESSAGES_IN_FLIGHT, full),
                            .full_window_bytes = full};
        probe->running_count += bytes > 0;
    }
    gw__probe_result__init(&probe->result);
    probe->result.generation = plan->generation;
    probe->result.rates = probe->rates;
    probe->result.n_rates = probe->stream_count;
    probe->has_result = true;
    return GW_OK;
}

void gw_link_probe_free(gw_link_probe *probe) {
    free(probe->streams);
    free(probe->rates);
    *probe = (gw_link_probe){0};
}

bool gw_link_probe_is_running(const gw_link_probe *probe, uint32_t server) {
    return server < probe->stream_count &&
           probe->streams[server].returned_bytes < probe->streams[server].wanted_bytes;
}

size_t gw_link_probe_take(gw_link_probe *probe, uint32_t server, int64_t now_us) {
    if (!gw_link_probe_is_running(probe, server))
        return 0;
    probed_stream *stream = &probe->streams[server];
    uint64_t bytes = GW_MIN(stream->window_bytes / MESSAGES_IN_FLIGHT,
                            stream->wanted_bytes - stream->sent_bytes);
    if (stream->sent_bytes + bytes - stream->returned_bytes > stream->window_bytes)
        return 0;
    if (stream->sent_bytes == 0)
        stream->began_us = stream->timed_us = now_us;
    stream->sent_bytes += bytes;
    return bytes;
}

static void widen_window(probed_stream *stream, int64_t now_us) {
    if (stream->window_bytes == stream->full_window_bytes)
        return;
    stream->window_bytes =
        GW_CLAMP(stream->returned_bytes, stream->window_bytes, stream->full_window_bytes);
    if (stream->window_bytes < stream->full_window_bytes)
        return;
    stream->timed_us = now_us;
    stream->untimed_bytes = stream->returned_bytes;
}

void gw_link_probe_hear(gw_link_probe *probe, uint32_t server, size_t bytes, int64_t now_us) {
    if (!gw_link_probe_is_running(probe, server))
        return;
    probed_stream *stream = &probe->streams[server];
    stream->returned_bytes = GW_MIN(stream->returned_bytes + bytes, stream->sent_bytes);
    if (now_us - stream->began_us >= LONGEST_US)
        stream->wanted_bytes = stream->sent_bytes;
    else
        widen_window(stream, now_us);
    if (gw_link_probe_is_running(probe, server))
        return;
    uint64_t elapsed_us = (uint64_t)GW_MAX(now_us - stream->timed_us, 1);
    probe->rates[server] =
        GW_MAX((stream->returned_bytes - stream->untimed_bytes) * 1000000 / elapsed_us, 1);
    probe->running_count--;
}

Gw__ProbeResult *gw_link_probe_take_result(gw_link_probe *probe) {
    if (!probe->has_result || probe->running_count > 0)
        return NULL;
    probe->has_result = false;
    return &probe->result;
}
