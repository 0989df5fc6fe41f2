#include "worker/exchange/link_probe.h"

#include "common/base/memory.h"
#include "common/wire/padding.h"

enum {
    LEAST_MESSAGES = 32, /* so that the first one's way there is a small part of the time */
    MESSAGES_IN_FLIGHT = 8,
    LONGEST_US = 4000000
};

typedef struct gw_probed_stream {
    uint64_t wanted_bytes, sent_bytes, returned_bytes, message_bytes;
    int64_t began_us;
} probed_stream;

gw_status gw_link_probe_init(gw_link_probe *probe, const Gw__Plan *plan, uint32_t slot,
                             gw_error *error) {
    *probe = (gw_link_probe){0};
    if (slot >= plan->n_slot_hosts || plan->n_servers == 0 || plan->servers[0]->probe_bytes == 0)
        return GW_OK;
    GW_TRY(GW_NEW(probe->streams, plan->n_servers, error));
    GW_TRY(GW_NEW(probe->rates, plan->n_servers, error));
    for (; probe->stream_count < plan->n_servers; probe->stream_count++) {
        const Gw__PlannedServer *server = plan->servers[probe->stream_count];
        uint64_t bytes = server->host == plan->slot_hosts[slot] ? 0 : server->probe_bytes;
        probe->streams[probe->stream_count] = (probed_stream){
            bytes, .message_bytes = GW_CLAMP(bytes / LEAST_MESSAGES, 1, GW_MOST_PADDING_BYTES)};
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
    if ((stream->sent_bytes - stream->returned_bytes) / stream->message_bytes >= MESSAGES_IN_FLIGHT)
        return 0;
    stream->began_us = stream->sent_bytes ? stream->began_us : now_us;
    uint64_t bytes = GW_MIN(stream->message_bytes, stream->wanted_bytes - stream->sent_bytes);
    stream->sent_bytes += bytes;
    return bytes;
}

void gw_link_probe_hear(gw_link_probe *probe, uint32_t server, size_t bytes, int64_t now_us) {
    if (!gw_link_probe_is_running(probe, server))
        return;
    probed_stream *stream = &probe->streams[server];
    int64_t elapsed_us = GW_MAX(now_us - stream->began_us, 1);
    stream->returned_bytes = GW_MIN(stream->returned_bytes + bytes, stream->sent_bytes);
    if (elapsed_us >= LONGEST_US)
        stream->wanted_bytes = stream->sent_bytes;
    if (gw_link_probe_is_running(probe, server))
        return;
    probe->rates[server] = GW_MAX(stream->returned_bytes * 1000000 / (uint64_t)elapsed_us, 1);
    probe->running_count--;
}

Gw__ProbeResult *gw_link_probe_take_result(gw_link_probe *probe) {
    if (!probe->has_result || probe->running_count > 0)
        return NULL;
    probe->has_result = false;
    return &probe->result;
}
