/* Makes a source reachable through the coordinator, for receivers that cannot dial it. It keeps one
 * call waiting there, and serves that call once a receiver has been joined to it. Owned by the
 * loop's thread. */
#pragma once

#include "common/artifact/piece_server.h"

/* Starts as zeros, apart from `server` and the call's `life`. */
typedef struct gw_relay_source {
    gw_piece_server *server;
    gw_coordinator_call call;
} gw_relay_source;

void gw_relay_source_advance(gw_relay_source *source);
void gw_relay_source_close(gw_relay_source *source);
