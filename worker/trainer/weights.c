#include "worker/trainer/weights.h"

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/wire/digest.h"

static gw_status allocate_tensor(const gw_parameters *parameters, float **values, gw_error *error) {
    size_t most = 0;
    for (uint32_t i = 0; i < parameters->tensor_count; i++)
        most = GW_MAX(most, parameters->tensors[i].count);
    return GW_NEW(*values, most, error);
}

gw_status gw_weights_load(gw_replica *replica, const gw_inputs *inputs, uint64_t seed,
                          uint64_t *digest, gw_error *error) {
    const gw_parameters *parameters = &inputs->parameters;
    float *values;
    GW_TRY(allocate_tensor(parameters, &values, error));
    gw_status status = GW_OK;
    *digest = 0;
    for (uint32_t i = 0; i < parameters->tensor_count && status == GW_OK; i++) {
        const gw_parameter *tensor = &parameters->tensors[i];
        if (inputs->origin.config)
            status = gw_pretrained_read(&inputs->origin, tensor, values, error);
        else
            gw_parameters_draw(parameters, i, seed, values);
        *digest = gw_digest_memory(values, tensor->count * sizeof(float), *digest);
        if (status == GW_OK)
            status = gw_replica_write(replica, replica->weights, i, values, error);
    }
    free(values);
    return status;
}

gw_status gw_weights_digest(const gw_replica *replica, gw_sha256_text *digest, gw_error *error) {
    const gw_parameters *parameters = replica->parameters;
    float *values;
    GW_TRY(allocate_tensor(parameters, &values, error));
    gw_hasher hasher = gw_hasher_begin();
    gw_status status = GW_OK;
    for (uint32_t i = 0; i < parameters->tensor_count && status == GW_OK; i++) {
        size_t bytes = parameters->tensors[i].count * sizeof(float);
        status = gw_replica_read(replica, i, values, error);
        gw_hasher_add(&hasher, values, bytes);
    }
    free(values);
    gw_sha256 sum;
    GW_TRY(gw_hasher_end(&hasher, &sum, error));
    *digest = gw_sha256_format(&sum);
    return status;
}
