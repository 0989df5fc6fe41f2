/* The invariants of a stream between a worker and a server: the send window and its receipts. Each
 * function is told of a message as it is sent. */
#pragma once

#include "tests/sim/node.h"

void sim_link_oracle_contribution(gw_stream *from, const Gw__Contribution *header,
                                  size_t payload_bytes);
void sim_link_oracle_result(gw_stream *from, const Gw__Result *result);
void sim_link_oracle_reported(const sim_worker *worker);
