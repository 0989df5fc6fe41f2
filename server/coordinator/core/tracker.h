/* Plans the transfers of shared artifacts: who pulls which part, and from whom.
 * A state machine without sockets, clocks, files or locks. It stores nothing, since the members
 * tell a restarted coordinator all that it needs. */
#pragma once

#include "server/coordinator/core/effects.h"

typedef struct gw_tracker gw_tracker;

gw_status gw_tracker_create(gw_tracker **tracker, gw_error *error);
void gw_tracker_destroy(gw_tracker *tracker);

void gw_tracker_received(gw_tracker *tracker, gw_peer peer, const Gw__Standing *standing,
                         gw_moment at);
void gw_tracker_peer_lost(gw_tracker *tracker, gw_peer peer, gw_moment at);
void gw_tracker_tick(gw_tracker *tracker, gw_moment at);
