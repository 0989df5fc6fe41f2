/* Messages as lines of a trace. */
#pragma once

#include "tests/sim/network.h"

void sim_trace_message(const gw_stream *to, gw_piece packed);
