/* topk's error feedback: for each of a worker's slots, what its gradients have yet to send.
 * A step reads one block and writes another, so that only its commit changes anything. */
#pragma once

#include <gradwire/gradwire.h>

#include "common/codec/staging.h"

typedef struct gw_residual {
    float *before, *after; /* in the gradients' kind of memory; NULL for another worker's slot */
} gw_residual;

/* Starts as zeros. Nothing may be encoded while any of these runs. */
typedef struct gw_residuals {
    gw_staging *staging;
    gw_residual *of_slots;
    uint32_t slot_count;
} gw_residuals;

/* Drops those of the slots that have moved away, and gives each new one `values` zeros. */
gw_status gw_residuals_follow(gw_residuals *residuals, gw_staging *staging, const gw_step *step,
                              uint64_t values, gw_error *error);
void gw_residuals_free(gw_residuals *residuals);

static inline void gw_residual_advance(gw_residual *residual) {
    *residual = (gw_residual){residual->after, residual->before};
}
