/* Messages as lines of a trace. */
#pragma once

#include "common/wire/protocol.h"
#include "tests/sim/world.h"

/* Leaves out the heartbeats and the pulses that say nothing. */
void sim_trace_message(const sim_process *to, const sim_process *from,
                       const ProtobufCMessage *message);
