/* Fits a job's chunks, connections and shards to its links. None of that changes its bits. */
#pragma once

#include "common/manifest/planner.h"
#include "server/coordinator/core/parts/plan.h"

typedef struct gw_flow_fit {
    const gw_plan *plan;
    uint64_t chunk_bytes;               /* 0 until the links are known */
    uint32_t connections;               /* wanted to each server; 0 stands for 1 */
    uint32_t planned_connections;       /* under the last plan, like the next three */
    uint64_t slot_bytes, largest_bytes; /* of all of a slot's chunks, and of the largest */
    bool is_local;                      /* all the plan's nodes are on one host */
    uint64_t steps, next_look;          /* in steps that were measured */
    double rate;                        /* a worker's best since the last look, in bytes a second */
} gw_flow_fit;

void gw_flow_measure(gw_flow_fit *flow, const gw_node *node, const Gw__Report *report);

/* At each commit. Returns whether a new plan would fit the links much better. */
bool gw_flow_refit(gw_flow_fit *flow, uint64_t step, gw_moment at);

/* After a change of the links, the fit is checked as often as at the start. */
void gw_flow_look_again(gw_flow_fit *flow);

/* For a plan whose slots and servers have been chosen. */
uint32_t gw_flow_choose_connections(gw_flow_fit *flow);
void gw_flow_share_out(const gw_plan *plan, double *shares); /* [server] */
gw_status gw_flow_note_cuts(gw_flow_fit *flow, const gw_cuts *cuts, gw_error *error);
