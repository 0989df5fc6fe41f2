/* A job's tensors: names, shapes and types in a fixed order, which every worker must share. */
#pragma once

#include "common/base/rounds.h"
#include "common/manifest/layout.h"
#include "common/wire/protocol.h"

#define GW_TENSOR_NAME_LIMIT 255
#define GW_DIMENSION_LIMIT 8

/* A view of the tensors in a Join. */
typedef struct gw_manifest {
    Gw__Tensor *const *tensors;
    size_t count;
} gw_manifest;

/* Checks the limits, and that names are distinct. */
gw_status gw_manifest_check(gw_manifest manifest, gw_error *error);

uint64_t gw_tensor_values(const Gw__Tensor *tensor);

/* Names the first difference, and both owners. */
gw_status gw_manifest_compare(gw_manifest theirs, const char *their_name, gw_manifest ours,
                              const char *our_name, gw_error *error);

/* Checks the job's name, the codec, and that the rank lies within its world. */
gw_status gw_rank_check(const Gw__FixedRank *rank, gw_error *error);

static inline gw_coding gw_rank_coding(const Gw__FixedRank *rank) {
    return gw_coding_of((gw_codec)rank->codec, rank->ratio != 0 ? rank->ratio : GW_DEFAULT_RATIO);
}

static inline gw_rounds gw_plan_rounds(const Gw__Plan *plan) {
    return (gw_rounds){plan->local_steps, plan->last_step};
}

/* The layout that a peer's plan describes. */
gw_status gw_layout_from_plan(gw_layout *layout, const Gw__Plan *plan, gw_error *error);
