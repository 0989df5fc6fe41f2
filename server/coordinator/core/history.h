/* What earlier runs of a job left in its output. */
#pragma once

#include "common/base/error.h"
#include "common/wire/protocol.h"

#define GW_HISTORY_LIMIT 32

typedef struct gw_history {
    /* Those whose metadata is sound, the newest first. The workers judge their other files. */
    Gw__Checkpoint *checkpoints[GW_HISTORY_LIMIT];
    size_t count;
    uint32_t slots; /* the newest one's */

    gw_error damage[4]; /* of those that were passed over already */
    size_t damage_count;

    Gw__Metrics metrics; /* the last that were written, if their step is not 0 */
    Gw__Validation validation;

    gw_error fault; /* why a job that was under way cannot go on with its files, if it cannot */
} gw_history;
