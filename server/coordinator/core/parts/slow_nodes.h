/* What a job remembers from plan to plan of the nodes that have slowed it down. */
#pragma once

#include "server/coordinator/core/parts/plan.h"

typedef struct gw_slow_node {
    uint64_t process_id;
    char label[GW_LABEL_BYTES];
    bool is_server;
    int64_t seen_ms; /* in the job's plan, or idle */

    bool has_slow_link;
    double rate, others_rate; /* of the link's slower direction, in bytes a second */

    double speed; /* a server's, as a factor of its weight; or 0 to leave that as it is */
    double drag;  /* a worker's, as in gw_member */
    bool is_left_out;

    /* A worker is not taken again before `retry_ms`, unless the job needs it. */
    int64_t backoff_ms, retry_ms;
    uint32_t strikes;
    uint32_t other_workers; /* that the job had then */
} gw_slow_node;

typedef struct gw_slow_nodes {
    gw_slow_node *items;
    size_t count, capacity;
} gw_slow_nodes;

#define GW_EACH_SLOW_NODE(nodes, slow)                                                             \
    for (gw_slow_node *slow = (nodes)->items; slow && slow < (nodes)->items + (nodes)->count;      \
         slow++)

gw_slow_node *gw_slow_nodes_find(const gw_slow_nodes *nodes, const gw_node *node); /* or NULL */

/* Finds the node or adds it, which may move the others. NULL if memory ran out. */
gw_slow_node *gw_slow_nodes_add(gw_slow_nodes *nodes, const gw_node *node, gw_moment at);
void gw_slow_nodes_free(gw_slow_nodes *nodes);

/* Keeps only the count of strikes. */
void gw_slow_node_clear(gw_slow_node *slow);

/* `cost_s` is the time that the job would lose by trying this worker again. */
void gw_slow_node_back_off(gw_slow_node *slow, double cost_s, gw_moment at);

/* Sets the speeds of the plan's servers. */
void gw_slow_nodes_weigh_servers(const gw_slow_nodes *nodes, gw_plan *plan);

/* Moves the workers that may be taken to the front, and counts them. */
uint32_t gw_slow_nodes_filter(gw_slow_nodes *nodes, gw_node **workers, uint32_t count,
                              gw_moment at);
