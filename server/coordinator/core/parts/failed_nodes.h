/* The workers, or the servers, that have failed a job without showing whose fault it was. Missing
 * data or memory may be one node's problem or every node's, so the job tries its other nodes, and
 * gives up only when too few are left. */
#pragma once

#include "server/coordinator/core/parts/spec.h"

typedef struct gw_failed_nodes {
    struct gw_failed_node *entries;
    size_t count, capacity;
    gw_error last_cause;
    int64_t patient_until_ms; /* until then, a node that could run the job may yet turn up */
    bool are_too_few_left;
} gw_failed_nodes;

void gw_failed_nodes_add(gw_failed_nodes *failed, const gw_spec *spec, const gw_node *node,
                         const gw_error *cause, gw_moment at);
void gw_failed_nodes_clear(gw_failed_nodes *failed); /* and frees their memory */

/* How often the node has failed. */
uint32_t gw_failed_nodes_count(const gw_failed_nodes *failed, const gw_node *node);

/* A node was lost, and has the job's timeout to come back or be replaced. */
void gw_failed_nodes_note_loss(gw_failed_nodes *failed, const gw_spec *spec, gw_moment at);

/* Takes how many nodes may still run the job, and how many it needs. Returns true if the job is to
 * give up: at once if the last one has just failed, and otherwise after its timeout. */
bool gw_failed_nodes_exhaust(gw_failed_nodes *failed, const gw_spec *spec, uint32_t left,
                             uint32_t needed, bool has_just_failed, gw_moment at);
