#include "worker/trainer/weights.h"

#include <unistd.h>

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
            status = gw_replica_write(replica, i, values, error);
    }
    free(values);
    return status;
}

static gw_status write_header(FILE *file, const gw_parameters *parameters, gw_error *error) {
    gw_stored_tensor *stored;
    GW_TRY(GW_NEW(stored, parameters->tensor_count, error));
    for (uint32_t i = 0; i < parameters->tensor_count; i++) {
        const gw_parameter *tensor = &parameters->tensors[i];
        stored[i] = (gw_stored_tensor){tensor->name, "F32", tensor->dimensions,
                                       .shape = {tensor->shape[0], tensor->shape[1]},
                                       .size = tensor->count * sizeof(float)};
    }
    gw_status status = gw_safetensors_write_header(file, stored, parameters->tensor_count, error);
    free(stored);
    return status;
}

gw_status gw_weights_digest(const gw_replica *replica, FILE *file, gw_sha256_text *digest,
                            gw_error *error) {
    const gw_parameters *parameters = replica->parameters;
    float *values;
    GW_TRY(allocate_tensor(parameters, &values, error));
    gw_hasher hasher = gw_hasher_begin();
    gw_status status = file ? write_header(file, parameters, error) : GW_OK;
    for (uint32_t i = 0; i < parameters->tensor_count && status == GW_OK; i++) {
        size_t bytes = parameters->tensors[i].count * sizeof(float);
        status = gw_replica_read(replica, i, values, error);
        gw_hasher_add(&hasher, values, bytes);
        if (file)
            fwrite(values, 1, bytes, file);
    }
    free(values);
    gw_sha256 sum;
    GW_TRY(gw_hasher_end(&hasher, &sum, error));
    *digest = gw_sha256_format(&sum);
    return status;
}

gw_status gw_output_prepare(const char *output, gw_error *error) {
    gw_path final;
    GW_TRY(gw_directory_create(output, error));
    GW_TRY(gw_path_join(&final, output, GW_FINAL_DIRECTORY, error));
    if (gw_path_exists(final.text))
        return gw_fail(error, GW_INVALID,
                       "%s already holds a finished model: move it, or choose another output",
                       final.text);
    return access(output, W_OK) == 0 ? GW_OK : gw_fail_on_path(error, "write in", output);
}
