#include "worker/trainer/manifest.h"

#include "common/base/memory.h"

static void add(gw_trainer_manifest *manifest, const gw_parameter *tensor, const char *name,
                gw_element_type type, float *block) {
    manifest->tensors[manifest->count] =
        (gw_tensor){name, type, tensor->dimensions, {tensor->shape[0], tensor->shape[1]}};
    manifest->averages[manifest->count++] = block + tensor->offset;
}

gw_status gw_trainer_manifest_init(gw_trainer_manifest *manifest, const gw_replica *replica,
                                   bool has_moments, gw_error *error) {
    const gw_parameters *all = replica->parameters;
    GW_TRY(GW_NEW(manifest->tensors, 2 * (size_t)all->tensor_count, error));
    GW_TRY(GW_NEW(manifest->averages, 2 * (size_t)all->tensor_count, error));
    GW_TRY(GW_NEW(manifest->moments_of, all->tensor_count, error));
    GW_TRY(GW_NEW(manifest->names, all->tensor_count, error));
    for (uint32_t i = 0; i < all->tensor_count; i++)
        add(manifest, &all->tensors[i], all->tensors[i].name, GW_FLOAT32, replica->gradients[0]);
    for (uint32_t i = 0; has_moments && i < all->tensor_count; i++) {
        if (!gw_replica_name(replica, GW_SECOND_MOMENTS, i, &manifest->names[i]))
            continue;
        manifest->moments_of[i] = (uint32_t)manifest->count;
        add(manifest, &all->tensors[i], manifest->names[i].text, GW_FLOAT32_MAGNITUDE,
            replica->second_moments);
    }
    return GW_OK;
}

void gw_trainer_manifest_free(gw_trainer_manifest *manifest) {
    free(manifest->tensors);
    free(manifest->averages);
    free(manifest->moments_of);
    free(manifest->names);
}
