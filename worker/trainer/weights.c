#include "worker/trainer/weights.h"

#include <inttypes.h>
#include <openssl/evp.h>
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

/* `file` may be NULL. */
static gw_status hash_and_write(const gw_replica *replica, FILE *file, char *digest,
                                gw_error *error) {
    const gw_parameters *parameters = replica->parameters;
    float *values;
    GW_TRY(allocate_tensor(parameters, &values, error));
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    bool hashed = hash && EVP_DigestInit_ex(hash, EVP_sha256(), NULL);
    gw_status status = file ? write_header(file, parameters, error) : GW_OK;
    for (uint32_t i = 0; i < parameters->tensor_count && status == GW_OK; i++) {
        size_t bytes = parameters->tensors[i].count * sizeof(float);
        status = gw_replica_read(replica, i, values, error);
        hashed = hashed && EVP_DigestUpdate(hash, values, bytes);
        if (file)
            fwrite(values, 1, bytes, file);
    }
    uint8_t sum[32];
    hashed = hashed && EVP_DigestFinal_ex(hash, sum, NULL);
    for (size_t i = 0; hashed && i < sizeof sum; i++)
        snprintf(digest + 2 * i, 3, "%02x", sum[i]);
    EVP_MD_CTX_free(hash);
    free(values);
    GW_TRY(status);
    return hashed ? GW_OK : gw_fail(error, GW_FAILED, "OpenSSL could not compute SHA-256");
}

static gw_status write_model(const gw_replica *replica, const gw_inputs *inputs,
                             const char *directory, char *digest, gw_error *error) {
    gw_path path;
    FILE *file;
    GW_TRY(gw_directory_create(directory, error));
    GW_TRY(
        gw_pretrained_write_config(&inputs->origin, &inputs->parameters.shape, directory, error));
    GW_TRY(gw_path_join(&path, directory, GW_WEIGHTS_FILE, error));
    GW_TRY(gw_file_create(&file, path.text, error));
    if (hash_and_write(replica, file, digest, error) == GW_OK)
        return gw_file_close(file, path.text, error);
    fclose(file);
    return gw_error_status(error);
}

gw_status gw_weights_finish(const gw_replica *replica, const gw_inputs *inputs, const char *output,
                            char digest[GW_SHA256_TEXT_BYTES], gw_error *error) {
    if (!output)
        return hash_and_write(replica, NULL, digest, error);
    char name[64];
    gw_path staged, final;
    gw_format(name, sizeof name, "." GW_FINAL_DIRECTORY "-%016" PRIx64, gw_random_id());
    GW_TRY(gw_path_join(&staged, output, name, error));
    GW_TRY(gw_path_join(&final, output, GW_FINAL_DIRECTORY, error));
    if (write_model(replica, inputs, staged.text, digest, error) != GW_OK) {
        gw_directory_remove(staged.text);
        return gw_error_status(error);
    }
    if (gw_directory_publish(staged.text, final.text, error) != GW_OK)
        return gw_fail_within(error, "the model was left in %s", staged.text);
    return GW_OK;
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
