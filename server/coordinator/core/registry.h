/* The registered nodes, in the order in which they connected. */
#pragma once

#include "server/coordinator/core/node.h"

#define GW_NODE_LIMIT 16384

typedef struct gw_registry {
    gw_node **nodes; /* by rising peer */
    size_t count, capacity;
    unsigned named[GW__ROLE__ROLE_ELASTIC + 1]; /* names made up so far, by role */
} gw_registry;

/* Checks a registration, and names the node if it has no name. */
gw_status gw_registry_add(gw_registry *registry, gw_peer peer, const char *host,
                          const Gw__Register *registration, gw_node **node, gw_error *error);

gw_node *gw_registry_find(const gw_registry *registry, gw_peer peer);
gw_node *gw_registry_find_process(const gw_registry *registry, uint64_t process_id);
gw_status gw_registry_find_named(const gw_registry *registry, const char *name, gw_node **node,
                                 gw_error *error);
void gw_registry_remove(gw_registry *registry, gw_node *node); /* and frees it */
void gw_registry_free(gw_registry *registry);

/* Everything but the list of its jobs. The status points into the node. */
Gw__NodeStatus gw_node_status(gw_node *node, int64_t now_ms);
