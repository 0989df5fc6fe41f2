/* A worker's part in a probe: at the start of a plan, it sends padding to the servers, which send
 * as much back. That shows what links can carry while a slower one sets the pace of the steps. It
 * is told the time, and takes no locks. */
#pragma once

#include "common/wire/protocol.h"

/* Starts as zeros, and then probes nothing. */
typedef struct gw_link_probe {
    struct gw_probed_stream *streams; /* [server] */
    uint64_t *rates;                  /* likewise */
    uint32_t stream_count, running_count;
    Gw__ProbeResult result;
    bool has_result; /* that has not been taken */
} gw_link_probe;

/* `slot` is one of the worker's. Free the probe even after a failure. */
gw_status gw_link_probe_init(gw_link_probe *probe, const Gw__Plan *plan, uint32_t slot,
                             gw_error *error);
void gw_link_probe_free(gw_link_probe *probe);

/* Meanwhile the stream must carry no chunk, or the server might pause it for another worker's sake.
 */
bool gw_link_probe_is_running(const gw_link_probe *probe, uint32_t server);

/* Once the stream is connected: the size of the padding to send now, or 0. */
size_t gw_link_probe_take(gw_link_probe *probe, uint32_t server, int64_t now_us);

/* Padding has come back. */
void gw_link_probe_hear(gw_link_probe *probe, uint32_t server, size_t bytes, int64_t now_us);

/* Returns the result once, when all streams are done, and otherwise NULL. It points into the probe.
 */
Gw__ProbeResult *gw_link_probe_take_result(gw_link_probe *probe);
