/* What the trainer exchanges: a gradient for each tensor, or with local steps its change. Those are
 * followed by the second moments of AdamW's tensors. */
#pragma once

#include <gradwire/gradwire.h>

#include "worker/model/replica.h"

/* Starts as zeros. Free it even after a failure. */
typedef struct gw_trainer_manifest {
    size_t count;
    gw_tensor *tensors;
    float **averages;     /* [entry]: where each arrives */
    uint32_t *moments_of; /* [tensor of the model]: the entry of its second moments, or 0 */
    gw_stored_name *names;
} gw_trainer_manifest;

/* The averages arrive in `replica`. */
gw_status gw_trainer_manifest_init(gw_trainer_manifest *manifest, const gw_replica *replica,
                                   bool has_moments, gw_error *error);
void gw_trainer_manifest_free(gw_trainer_manifest *manifest);
