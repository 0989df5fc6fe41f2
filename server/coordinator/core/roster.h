/* The registered nodes, in the order in which they connected. */
#pragma once

#include "server/coordinator/core/node.h"

#define GW_NODE_LIMIT 16384

typedef struct gw_roster {
    gw_node **nodes; /* by rising peer */
    size_t count, capacity;
    unsigned named[GW__ROLE__ROLE_ELASTIC + 1]; /* names made up so far, by role */
} gw_roster;

/* Checks a registration, and names the node if it has no name. */
gw_status gw_roster_add(gw_roster *roster, gw_peer peer, const char *host,
                        const Gw__Register *registration, gw_node **node, gw_error *error);

gw_node *gw_roster_find(const gw_roster *roster, gw_peer peer);
gw_node *gw_roster_find_process(const gw_roster *roster, uint64_t process_id);
gw_status gw_roster_find_named(const gw_roster *roster, const char *name, gw_node **node,
                               gw_error *error);
void gw_roster_remove(gw_roster *roster, gw_node *node); /* and frees it */
void gw_roster_free(gw_roster *roster);

/* Writes those that are welcomed, staying, without a job, know `codec` and have enlisted for that
 * job, or for none if it is NULL, to `out`, and counts them. */
uint32_t gw_roster_available(const gw_roster *roster, Gw__Role role, gw_codec codec,
                             const struct gw_job *enlisted, gw_node **out);

/* All but its jobs. It points into the node. */
Gw__NodeStatus gw_node_status(gw_node *node, int64_t now_ms);
