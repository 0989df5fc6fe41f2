/* What each fault so far may cause, and until when. The oracle accepts a loss only if a fault of
 * the right kind was in effect at the time. Joins, drains, pauses and slow workers excuse nothing.
 */
#pragma once

#include "tests/sim/world.h"

enum {
    SIM_AFTERMATH_MS = 12000 /* an attempt to connect may outlast a fault by this much */
};

enum {
    SIM_WORKER_AWAY = 1 << 0, /* it is dead or frozen, or has no contact with the coordinator */
    SIM_SERVER_AWAY = 1 << 1,
    SIM_LINK_CUT = 1 << 2, /* between two nodes */
    SIM_WORKER_HANGS = 1 << 3,
    SIM_WORKER_FAILS = 1 << 4,
    SIM_SERVER_FAILS = 1 << 5,
    SIM_COORDINATOR_DIES = 1 << 6,
    SIM_STEP_ABANDONED = 1 << 7, /* by a program that drains */

    SIM_COSTS_A_WORKER = SIM_WORKER_AWAY | SIM_LINK_CUT | SIM_WORKER_HANGS | SIM_WORKER_FAILS,
    SIM_ANY_CAUSE = (1 << 8) - 1
};

typedef unsigned sim_causes; /* a set of those */

void sim_causes_begin(void);

/* They are in effect from now, for that long and an aftermath. `victim` is the node that was hit,
 * or the coordinator, which stands for all nodes. */
void sim_cause_note(const sim_process *victim, sim_causes causes, int64_t duration_ms);

/* A hang ends with its victim. */
void sim_cause_end_hangs(const sim_process *victim);

/* Whether any of them was in effect at some time between the two. */
bool sim_cause_between(sim_causes causes, int64_t from_ms, int64_t to_ms);

/* Whether any of them was in effect at that time, for a node that `text` names. */
bool sim_cause_of_named_node(sim_causes causes, int64_t at_ms, const char *text);
