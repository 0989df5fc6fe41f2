#include "worker/trainer/host_copy.h"

#include <string.h>

#include "common/base/floats.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/base/thread.h"
#include "common/formats/safetensors.h"

/* What follows a tensor's name, in each file. The moments are called as in PyTorch. */
static const char *const weight_suffixes[] = {"", NULL};
static const char *const moment_suffixes[] = {".exp_avg", ".exp_avg_sq", NULL};

typedef struct stored_name {
    char text[sizeof((gw_parameter *)0)->name + 16];
} stored_name;

static stored_name name_of(const gw_parameter *tensor, const char *suffix) {
    stored_name name;
    gw_format(name.text, sizeof name.text, "%s%s", tensor->name, suffix);
    return name;
}

static gw_status lay_out(gw_tensor_file *image, const gw_stored_tensor *stored, size_t count,
                         gw_error *error) {
    char *header = NULL;
    FILE *stream = open_memstream(&header, &image->header_bytes);
    gw_status status = stream ? gw_safetensors_write_header(stream, stored, count, error) : GW_OK;
    if (!stream || fclose(stream) != 0)
        status = gw_fail(error, GW_EXHAUSTED, "out of memory: could not describe the tensors");
    image->size = image->header_bytes;
    for (size_t i = 0; i < count; i++)
        image->size += stored[i].size;
    if (status == GW_OK && (status = GW_NEW(image->bytes, image->size, error)) == GW_OK)
        memcpy(image->bytes, header, image->header_bytes);
    free(header);
    return status;
}

static gw_status init_image(gw_tensor_file *image, const gw_parameters *parameters,
                            const char *const *suffixes, gw_error *error) {
    size_t count = 0, most = 2 * (size_t)parameters->tensor_count;
    gw_stored_tensor *stored = NULL;
    stored_name *names = NULL;
    gw_status status = GW_NEW(stored, most, error) ? GW_EXHAUSTED : GW_NEW(names, most, error);
    for (; status == GW_OK && *suffixes; suffixes++) {
        for (uint32_t i = 0; i < parameters->tensor_count; i++, count++) {
            const gw_parameter *tensor = &parameters->tensors[i];
            names[count] = name_of(tensor, *suffixes);
            stored[count] = (gw_stored_tensor){names[count].text, "F32", tensor->dimensions,
                                               .shape = {tensor->shape[0], tensor->shape[1]},
                                               .size = tensor->count * sizeof(float)};
        }
    }
    if (status == GW_OK)
        status = lay_out(image, stored, count, error);
    free(stored);
    free(names);
    return status;
}

gw_status gw_host_copy_init(gw_host_copy *copy, const gw_replica *replica, gw_error *error) {
    gw_device *device = replica->device;
    if (init_image(&copy->weights, replica->parameters, weight_suffixes, error) ||
        init_image(&copy->optimizer, replica->parameters, moment_suffixes, error))
        return gw_fail_within(error, "a copy of the replica");
    size_t bytes = copy->weights.size + copy->optimizer.size;
    bool shares_memory = device->pinned_memory == device->memory;
    if (bytes > (shares_memory ? device->table->free_bytes(device) : gw_usable_memory_bytes()))
        return gw_fail(error, GW_EXHAUSTED,
                       "a copy of the replica needs %s of host memory, which is not free",
                       gw_bytes_text((double)bytes).text);
    return GW_OK;
}

void gw_host_copy_free(gw_host_copy *copy) {
    free(copy->weights.bytes);
    free(copy->optimizer.bytes);
    *copy = (gw_host_copy){0};
}

void gw_host_copy_touch(gw_host_copy *copy) {
    const gw_tensor_file *images[] = {&copy->weights, &copy->optimizer};
    for (size_t i = 0; i < GW_COUNT(images); i++)
        for (size_t at = images[i]->header_bytes; at < images[i]->size; at += 4096)
            images[i]->bytes[at] = 0;
}

static uint8_t *download(const gw_replica *replica, const float *block, uint8_t *to,
                         gw_copy_progress progress) {
    for (uint32_t i = 0; i < replica->parameters->tensor_count; i++) {
        const gw_parameter *tensor = &replica->parameters->tensors[i];
        replica->device->table->download(replica->device, to, block + tensor->offset,
                                         tensor->count * sizeof(float));
        to += tensor->count * sizeof(float);
        progress.copied(progress.context);
    }
    return to;
}

gw_status gw_host_copy_take(gw_host_copy *copy, const gw_replica *replica,
                            gw_copy_progress progress, gw_error *error) {
    uint8_t *moments = copy->optimizer.bytes + copy->optimizer.header_bytes;
    download(replica, replica->weights, copy->weights.bytes + copy->weights.header_bytes, progress);
    moments = download(replica, replica->first_moments, moments, progress);
    download(replica, replica->second_moments, moments, progress);
    return gw_device_finish(replica->device, error);
}

bool gw_host_copy_is_finite(const gw_host_copy *copy) {
    const gw_tensor_file *images[] = {&copy->weights, &copy->optimizer};
    uint32_t largest = 0;
    for (size_t i = 0; i < GW_COUNT(images); i++) {
        for (size_t at = images[i]->header_bytes; at < images[i]->size; at += sizeof largest) {
            uint32_t bits;
            memcpy(&bits, images[i]->bytes + at, sizeof bits);
            largest = GW_MAX(largest, bits & GW_F32_MAGNITUDE);
        }
    }
    return largest < GW_F32_INFINITY;
}

/* The search begins after the last find, which is where our own files have the next. */
static gw_status find(const gw_safetensors *file, const gw_parameter *tensor, const char *suffix,
                      size_t *cursor, const uint8_t **values, gw_error *error) {
    stored_name name = name_of(tensor, suffix);
    for (size_t i = 0; i < file->count; i++) {
        const gw_stored_tensor *stored = &file->tensors[(*cursor)++ % file->count];
        *values = stored->bytes;
        if (strcmp(stored->name, name.text) == 0 && strcmp(stored->type, "F32") == 0 &&
            stored->size == tensor->count * sizeof(float))
            return GW_OK;
    }
    return gw_fail(error, GW_INVALID, "it lacks the tensor %s, in fp32 and of its size", name.text);
}

static gw_status restore(gw_replica *replica, gw_piece bytes, const char *const *suffixes,
                         float *const *blocks, gw_copy_progress progress, gw_error *error) {
    gw_safetensors file;
    size_t cursor = 0;
    gw_status status = gw_safetensors_parse(&file, bytes.bytes, bytes.size, error);
    for (; *suffixes; suffixes++, blocks++) {
        for (uint32_t i = 0; status == GW_OK && i < replica->parameters->tensor_count; i++) {
            const uint8_t *values;
            status =
                find(&file, &replica->parameters->tensors[i], *suffixes, &cursor, &values, error);
            if (status == GW_OK)
                status = gw_replica_write(replica, *blocks, i, values, error);
            progress.copied(progress.context);
        }
    }
    gw_safetensors_free(&file);
    return status;
}

gw_status gw_host_copy_restore(gw_replica *replica, gw_piece weights, gw_piece optimizer,
                               gw_copy_progress progress, gw_error *error) {
    float *const moments[] = {replica->first_moments, replica->second_moments};
    GW_TRY(restore(replica, weights, weight_suffixes, (float *const[]){replica->weights, NULL},
                   progress, error));
    return optimizer.size ? restore(replica, optimizer, moment_suffixes, moments, progress, error)
                          : GW_OK;
}
