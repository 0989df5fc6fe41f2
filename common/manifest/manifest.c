#include "common/manifest/manifest.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/text.h"

/* Stops growing beyond the limit, so it cannot overflow. */
uint64_t gw_tensor_values(const Gw__Tensor *tensor) {
    uint64_t values = 1;
    for (size_t i = 0; i < tensor->n_shape; i++)
        if (__builtin_mul_overflow(values, tensor->shape[i], &values) || values > GW_VALUE_LIMIT)
            values = GW_VALUE_LIMIT + 1;
    return values;
}

static int compare_names(const void *a, const void *b) {
    return strcmp((*(Gw__Tensor *const *)a)->name, (*(Gw__Tensor *const *)b)->name);
}

static gw_status check_distinct(gw_manifest manifest, gw_error *error) {
    Gw__Tensor **sorted = gw_duplicate(manifest.tensors, manifest.count, sizeof(void *), error);
    if (!sorted)
        return GW_EXHAUSTED;
    qsort(sorted, manifest.count, sizeof(void *), compare_names);
    gw_status status = GW_OK;
    for (size_t i = 1; i < manifest.count && status == GW_OK; i++)
        if (compare_names(&sorted[i - 1], &sorted[i]) == 0)
            status = gw_fail(error, GW_INVALID, "two tensors are named %s", sorted[i]->name);
    free(sorted);
    return status;
}

gw_status gw_manifest_check(gw_manifest manifest, gw_error *error) {
    if (manifest.count > GW_TENSOR_LIMIT)
        return gw_fail(error, GW_INVALID, "the manifest has %zu tensors; the limit is %u",
                       manifest.count, GW_TENSOR_LIMIT);
    uint64_t total = 0;
    for (size_t i = 0; i < manifest.count; i++) {
        const Gw__Tensor *tensor = manifest.tensors[i];
        if (!tensor->name[0] || strlen(tensor->name) > GW_TENSOR_NAME_LIMIT)
            return gw_fail(error, GW_INVALID, "tensor %zu needs a name of 1 to %d bytes", i,
                           GW_TENSOR_NAME_LIMIT);
        if (tensor->n_shape > GW_DIMENSION_LIMIT)
            return gw_fail(error, GW_INVALID, "tensor %s has %zu dimensions; the limit is %d",
                           tensor->name, tensor->n_shape, GW_DIMENSION_LIMIT);
        if ((unsigned)tensor->type > GW__ELEMENT_TYPE__ELEMENT_TYPE_FLOAT32_MAGNITUDE)
            return gw_fail(error, GW_INVALID, "tensor %s is not of type float32", tensor->name);
        total += gw_tensor_values(tensor);
    }
    if (total == 0 || total > GW_VALUE_LIMIT)
        return gw_fail(error, GW_INVALID, "the manifest must hold from 1 to %" PRIu64 " values",
                       GW_VALUE_LIMIT);
    return check_distinct(manifest, error);
}

typedef struct shape_text {
    char text[128];
} shape_text;

static shape_text format_shape(const Gw__Tensor *tensor) {
    shape_text out = {"["};
    for (size_t i = 0; i < tensor->n_shape; i++)
        gw_append(out.text, sizeof out.text, "%s%" PRIu64, i ? ", " : "", tensor->shape[i]);
    gw_append(out.text, sizeof out.text, "]");
    return out;
}

static bool same_shape(const Gw__Tensor *a, const Gw__Tensor *b) {
    return a->n_shape == b->n_shape &&
           (a->n_shape == 0 || memcmp(a->shape, b->shape, a->n_shape * sizeof *a->shape) == 0);
}

gw_status gw_manifest_compare(gw_manifest theirs, const char *their_name, gw_manifest ours,
                              const char *our_name, gw_error *error) {
    size_t shared = GW_MIN(theirs.count, ours.count);
    for (size_t i = 0; i < shared; i++) {
        const Gw__Tensor *their = theirs.tensors[i], *our = ours.tensors[i];
        if (strcmp(their->name, our->name) != 0)
            return gw_fail(error, GW_INVALID,
                           "the manifests differ: tensor %zu is %s on %s but %s on %s", i,
                           their->name, their_name, our->name, our_name);
        if (!same_shape(their, our))
            return gw_fail(error, GW_INVALID,
                           "the manifests differ: tensor %s has shape %s on %s but %s on %s",
                           our->name, format_shape(their).text, their_name, format_shape(our).text,
                           our_name);
        if (their->type != our->type)
            return gw_fail(error, GW_INVALID,
                           "the manifests differ: tensor %s has another type on %s than on %s",
                           our->name, their_name, our_name);
    }
    if (theirs.count == ours.count)
        return GW_OK;
    bool extra = theirs.count > ours.count;
    return gw_fail(error, GW_INVALID, "the manifests differ: tensor %s is on %s but not on %s",
                   (extra ? theirs : ours).tensors[shared]->name, extra ? their_name : our_name,
                   extra ? our_name : their_name);
}

gw_status gw_rank_check(const Gw__FixedRank *rank, gw_error *error) {
    GW_TRY(gw_name_check(rank->job_name, error));
    if (rank->rank >= rank->world || rank->world > GW_SLOT_LIMIT)
        return gw_fail(error, GW_INVALID,
                       "rank %u does not fit a world of %u (ranks count from 0; the limit is %u)",
                       rank->rank, rank->world, GW_SLOT_LIMIT);
    if ((unsigned)rank->codec >= GW_JOB_CODEC_COUNT)
        return gw_fail(error, GW_INVALID, "codec number %d is unknown here", (int)rank->codec);
    if (rank->ratio != 0 && !(rank->ratio >= GW_LEAST_RATIO && rank->ratio <= 1))
        return gw_fail(error, GW_INVALID, "the ratio must be from %g to 1, not %g", GW_LEAST_RATIO,
                       rank->ratio);
    return GW_OK;
}

gw_status gw_layout_from_plan(gw_layout *layout, const Gw__Plan *plan, gw_error *error) {
    *layout = (gw_layout){0};
    if (plan->n_chunk_servers != plan->n_chunk_values || plan->n_slot_workers == 0 ||
        plan->n_slot_workers > GW_SLOT_LIMIT || plan->step == 0 || plan->in_flight == 0 ||
        (plan->n_slot_summers > 0 && plan->n_slot_summers != plan->n_slot_workers) ||
        (plan->n_tensor_is_exact > 0 && plan->n_tensor_is_exact != plan->n_tensor_values) ||
        (plan->n_tensor_is_magnitude > 0 && plan->n_tensor_is_magnitude != plan->n_tensor_values) ||
        plan->local_steps > GW_LOCAL_STEP_LIMIT)
        return gw_fail(error, GW_INVALID, "the plan is malformed");
    gw_cuts cuts = {.coding = {(gw_codec)plan->codec, plan->kept},
                    .slots = (uint32_t)plan->n_slot_workers,
                    .tensor_count = plan->n_tensor_values,
                    .chunk_count = plan->n_chunk_values,
                    .bucket_count = plan->n_bucket_chunks,
                    .server_count = plan->n_servers,
                    .tensor_values = plan->tensor_values,
                    .chunk_values = plan->chunk_values,
                    .chunk_servers = plan->chunk_servers,
                    .bucket_chunks = plan->bucket_chunks,
                    .is_exact = plan->n_tensor_is_exact ? plan->tensor_is_exact : NULL,
                    .is_magnitude = plan->n_tensor_is_magnitude ? plan->tensor_is_magnitude : NULL};
    return gw_layout_init(layout, &cuts, error);
}
