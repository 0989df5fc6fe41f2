/* Watches a worker's links to the servers of one plan. It is told the time, and takes no locks. */
#pragma once

#include "common/base/error.h"
#include "common/wire/protocol.h"

typedef struct gw_watched_link {
    Gw__BrokenLink report; /* counts the silence too */
    char reason[160];
    bool pulses, has_ended;
} gw_watched_link;

typedef struct gw_link_monitor {
    gw_watched_link *links; /* [server] */
    Gw__BrokenLink **broken;
    uint32_t count;
    int64_t quiet_ms, lease_ms; /* the first is since any chunk came or left */
} gw_link_monitor;

/* Free it even after a failure. */
gw_status gw_link_monitor_init(gw_link_monitor *monitor, const Gw__Plan *plan, gw_error *error);
void gw_link_monitor_free(gw_link_monitor *monitor);

void gw_link_monitor_heard(gw_link_monitor *monitor, uint32_t server); /* anything at all */
void gw_link_monitor_moved(gw_link_monitor *monitor);                  /* a chunk, either way */
void gw_link_monitor_ended(gw_link_monitor *monitor, uint32_t server, const char *why);
void gw_link_monitor_tick(gw_link_monitor *monitor, int64_t elapsed_ms, int64_t lease_ms);

/* The heartbeat then points into the monitor. */
void gw_link_monitor_report(gw_link_monitor *monitor, Gw__Heartbeat *heartbeat);
