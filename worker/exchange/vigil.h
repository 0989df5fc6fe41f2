/* Watches a worker's links to the servers of one plan. It is told the time, and takes no locks. */
#pragma once

#include "common/base/error.h"
#include "common/wire/protocol.h"

typedef struct gw_watched_link {
    Gw__BrokenLink report; /* counts the silence too */
    char reason[160];
    bool pulses, has_ended;
} gw_watched_link;

typedef struct gw_vigil {
    gw_watched_link *links; /* [server] */
    Gw__BrokenLink **broken;
    uint32_t count;
    int64_t quiet_ms, lease_ms; /* the first is since any chunk came or left */
} gw_vigil;

/* Free it even after a failure. */
gw_status gw_vigil_init(gw_vigil *vigil, const Gw__Plan *plan, gw_error *error);
void gw_vigil_free(gw_vigil *vigil);

void gw_vigil_heard(gw_vigil *vigil, uint32_t server); /* anything at all */
void gw_vigil_moved(gw_vigil *vigil);                  /* a chunk, either way */
void gw_vigil_ended(gw_vigil *vigil, uint32_t server, const char *why);
void gw_vigil_tick(gw_vigil *vigil, int64_t elapsed_ms, int64_t lease_ms);

/* The heartbeat then points into the vigil. */
void gw_vigil_report(gw_vigil *vigil, Gw__Heartbeat *heartbeat);
