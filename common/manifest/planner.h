/* Decides where buckets and chunks end, and which server sums each chunk. A pure function; no
 * choice that it makes can change a step's result. */
#pragma once

#include "common/manifest/layout.h"

#define GW_LEAST_BUCKET_BYTES GW_KIB

/* A chunk should stay in cache on its way. */
#define GW_MOST_CHUNK_BYTES (512 * GW_KIB)

typedef struct gw_plan_request {
    gw_coding coding;
    size_t tensor_count, server_count;
    uint64_t *tensor_values; /* borrowed by the cuts */
    const double *server_weights;
    uint32_t slots;
    uint64_t bucket_bytes;              /* of fp32; 0 chooses by the model's size */
    const int *is_exact, *is_magnitude; /* as in the cuts, which borrow them */
    uint64_t chunk_bytes;               /* the most that suits the links; 0 if they are not known */
} gw_plan_request;

gw_status gw_cuts_plan(const gw_plan_request *request, gw_cuts *cuts, gw_error *error);

/* Only for cuts that gw_cuts_plan filled in, whether or not it succeeded. */
void gw_cuts_free(gw_cuts *cuts);
