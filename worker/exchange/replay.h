/* A step that other workers have computed and committed. Its results are already here, so a commit
 * only decodes them into the averages. */
#pragma once

#include <gradwire/gradwire.h>

#include "common/manifest/layout.h"

typedef struct gw_replay {
    gw_step step; /* without slots */
    const gw_layout *layout;
    uint8_t *results; /* of all chunks, in their order */
    gw_outcome outcome;
    bool is_delivered;
} gw_replay;

/* On the caller's thread, while no plan is live. */
gw_status gw_replay_deliver(gw_replay *replay, gw_exchange *exchange, gw_error *error);
