/* What a job is waiting for, and since when. */
#pragma once

#include "server/coordinator/core/parts/replicas.h"

typedef struct gw_wait {
    const gw_replicas *replica;
    int64_t moved_ms;   /* when anything last got done */
    char obstacle[256]; /* what it waits for now */
    char shown[256];    /* what its status says, which is the obstacle once that has lasted */
} gw_wait;

void gw_wait_reset(gw_wait *wait, gw_moment at);
void gw_wait_restart_clock(gw_wait *wait, gw_moment at);
void gw_wait_moved(gw_wait *wait, gw_moment at); /* also withdraws what was announced */

/* Sets the obstacle. Returns true, so that a stage of regrouping can return it. */
bool gw_wait_for(gw_wait *wait, const char *format, ...) GW_PRINTF(2);

/* Sets the obstacle and returns true if a member has yet to answer an order of this kind. */
bool gw_wait_for_orders(gw_wait *wait, Gw__OrderKind kind);

/* The same, for the order that one member has. It always returns true. */
bool gw_wait_for_order(gw_wait *wait, const gw_node *node);

/* Tells the status, the log and the members. `what` is "" once the wait is over. */
void gw_wait_announce(gw_wait *wait, const char *what, gw_moment at);
void gw_wait_show_in_status(gw_wait *wait);
