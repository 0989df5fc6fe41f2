/* Follows each node's session as the node sees it. From the messages alone it works out which
 * replica and which plan a worker has, and tells the oracle what the worker claims. */
#pragma once

#include "tests/sim/node.h"

/* `stream` is the node's end. The second is called just before the node gets the message. */
void sim_node_said(const gw_stream *stream, const Gw__NodeMessage *message);
void sim_node_heard(const gw_stream *stream, gw_piece packed);

/* The generation of the plan that it works under, or 0. */
uint64_t sim_plan_of(const sim_worker *worker);
