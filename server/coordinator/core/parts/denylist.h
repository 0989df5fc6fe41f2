/* The processes that a job does without for a while, because they failed it. */
#pragma once

#include "server/coordinator/core/parts/plan.h"

typedef enum gw_denial {
    GW_DENIAL_FAULT, /* for a backoff that doubles each time */
    GW_DENIAL_BUSY,  /* likewise, but only until the server has more free memory */
    GW_DENIAL_PERMANENT
} gw_denial;

typedef struct gw_denylist {
    struct gw_denylist_entry *entries;
    size_t count, capacity;
} gw_denylist;

void gw_denylist_add(gw_denylist *list, const gw_node *node, gw_denial denial, gw_moment at);
void gw_denylist_remove(gw_denylist *list, const gw_node *node);
void gw_denylist_free(gw_denylist *list);

/* Whether a server was left out of this plan because other jobs have its memory. */
bool gw_denylist_has_busy_server(const gw_denylist *list, const gw_plan *plan);

/* Moves the nodes that are allowed to the front, and counts them. Those that have never failed
 * the job come first. The backoff is shorter if the
 * job cannot run without them. A program that still hangs is never allowed. */
uint32_t gw_denylist_filter(const gw_denylist *list, gw_node **nodes, uint32_t count,
                            bool are_needed, gw_moment at);
