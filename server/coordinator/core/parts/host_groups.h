/* Which worker adds up whose slots, so that a host sends one partial sum. None of that changes a
 * job's bits. */
#pragma once

#include "server/coordinator/core/parts/plan.h"

/* After a worker's Join. */
void gw_host_groups_admit(gw_node *node, const Gw__Join *join);

/* For a plan whose slots and servers have been chosen. Gives each worker its summer, and in an
 * elastic job renumbers the slots so that each summer's fill few subtrees, unless workers have kept
 * some. */
gw_status gw_host_groups_form(gw_plan *plan, gw_error *error);

/* Whether slots are added up at all before they reach the servers. */
bool gw_host_groups_are_used(const gw_plan *plan);

typedef enum gw_summer_verdict {
    GW_SUMMER_UNDECIDED, /* it may be gone, and that will then be the fault */
    GW_SUMMER_RETRIED,
    GW_SUMMER_GIVEN_UP /* the workers of that host send their slots apart from now on */
} gw_summer_verdict;

/* A worker says that its stream to its summer has ended, or has been silent. */
gw_summer_verdict gw_host_groups_link_broke(const gw_plan *plan, gw_node *worker, bool is_silent,
                                            gw_moment at);
