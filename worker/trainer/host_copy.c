#include "worker/trainer/host_copy.h"

#include <string.h>

#include "common/base/floats.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/base/thread.h"
#include "common/formats/safetensors.h"

/* The blocks that one file holds, each tensor by tensor. */
typedef struct block_range {
    gw_replica_block first, last;
} block_range;

static const block_range of_weights = {GW_WEIGHTS, GW_WEIGHTS};
static const block_range of_optimizer = {GW_FIRST_MOMENTS, GW_SECOND_MOMENTS};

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

static gw_status init_image(gw_tensor_file *image, const gw_replica *replica, block_range blocks,
                            gw_error *error) {
    const gw_parameters *parameters = replica->parameters;
    size_t count = 0, most = 2 * (size_t)parameters->tensor_count;
    gw_stored_tensor *stored = NULL;
    gw_stored_name *names = NULL;
    gw_status status = GW_NEW(stored, most, error) ? GW_EXHAUSTED : GW_NEW(names, most, error);
    for (gw_replica_block block = blocks.first; status == GW_OK && block <= blocks.last; block++) {
        for (uint32_t i = 0; i < parameters->tensor_count; i++) {
            const gw_parameter *tensor = &parameters->tensors[i];
            if (!gw_replica_name(replica, block, i, &names[count]))
                continue;
            stored[count] = (gw_stored_tensor){names[count].text, "F32", tensor->dimensions,
                                               .shape = {tensor->shape[0], tensor->shape[1]},
                                               .size = tensor->count * sizeof(float)};
            count++;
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
    if (init_image(&copy->weights, replica, of_weights, error) ||
        init_image(&copy->optimizer, replica, of_optimizer, error))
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

static void download(const gw_replica *replica, block_range blocks, gw_tensor_file *image,
                     gw_copy_progress progress) {
    uint8_t *to = image->bytes + image->header_bytes;
    for (gw_replica_block block = blocks.first; block <= blocks.last; block++) {
        for (uint32_t i = 0; i < replica->parameters->tensor_count; i++) {
            const gw_parameter *tensor = &replica->parameters->tensors[i];
            if (!gw_replica_name(replica, block, i, &(gw_stored_name){""}))
                continue;
            replica->device->table->download(replica->device, to,
                                             gw_replica_values(replica, block) + tensor->offset,
                                             tensor->count * sizeof(float));
            to += tensor->count * sizeof(float);
            progress.copied(progress.context);
        }
    }
}

gw_status gw_host_copy_take(gw_host_copy *copy, const gw_replica *replica,
                            gw_copy_progress progress, gw_error *error) {
    download(replica, of_weights, &copy->weights, progress);
    download(replica, of_optimizer, &copy->optimizer, progress);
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
static const uint8_t *find(const gw_safetensors *file, const gw_parameter *tensor, const char *name,
                           size_t *cursor) {
    for (size_t i = 0; i < file->count; i++) {
        const gw_stored_tensor *stored = &file->tensors[(*cursor)++ % file->count];
        if (strcmp(stored->name, name) == 0 && strcmp(stored->type, "F32") == 0 &&
            stored->size == tensor->count * sizeof(float))
            return stored->bytes;
    }
    return NULL;
}

static gw_status restore_block(gw_replica *replica, const gw_safetensors *file,
                               gw_replica_block block, gw_copy_progress progress, gw_error *error) {
    size_t cursor = 0;
    for (uint32_t i = 0; i < replica->parameters->tensor_count; i++) {
        gw_stored_name name;
        if (!gw_replica_name(replica, block, i, &name))
            continue;
        const uint8_t *values = find(file, &replica->parameters->tensors[i], name.text, &cursor);
        if (!values)
            return gw_fail(error, GW_INVALID, "it lacks the tensor %s, in fp32 and of its size",
                           name.text);
        GW_TRY(gw_replica_write(replica, gw_replica_values(replica, block), i, values, error));
        progress.copied(progress.context);
    }
    return GW_OK;
}

/* A job may go on with local steps from a checkpoint without them, or the other way round. The one
 * momentum is then of no use as the other. */
static bool has_other_momentum(const gw_replica *replica, const gw_safetensors *file) {
    gw_replica other = *replica;
    gw_stored_name name;
    other.options.is_outer = !other.options.is_outer;
    gw_replica_name(&other, GW_FIRST_MOMENTS, 0, &name);
    return find(file, replica->parameters->tensors, name.text, &(size_t){0}) != NULL;
}

static gw_status restore(gw_replica *replica, gw_piece bytes, block_range blocks,
                         gw_copy_progress progress, gw_error *error) {
    gw_safetensors file;
    gw_status status = gw_safetensors_parse(&file, bytes.bytes, bytes.size, error);
    if (status == GW_OK && blocks.first == GW_FIRST_MOMENTS && has_other_momentum(replica, &file)) {
        gw_replica_clear_moments(replica);
        blocks.first++;
    }
    for (gw_replica_block block = blocks.first; status == GW_OK && block <= blocks.last; block++)
        status = restore_block(replica, &file, block, progress, error);
    gw_safetensors_free(&file);
    return status;
}

gw_status gw_host_copy_restore(gw_replica *replica, gw_piece weights, gw_piece optimizer,
                               gw_copy_progress progress, gw_error *error) {
    GW_TRY(restore(replica, weights, of_weights, progress, error));
    return optimizer.size ? restore(replica, optimizer, of_optimizer, progress, error) : GW_OK;
}
