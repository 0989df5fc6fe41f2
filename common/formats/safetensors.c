#include "common/formats/safetensors.h"

#include <jansson.h>
#include <string.h>

#include "common/base/floats.h"
#include "common/base/memory.h"

/* Room for about 100,000 tensors. Parsed JSON is many times its size. */
#define HEADER_LIMIT_BYTES (16 * GW_MIB)

static bool parse_entry(json_t *entry, const uint8_t *data, size_t data_size,
                        gw_stored_tensor *out) {
    json_t *shape;
    json_int_t begin, end;
    if (json_unpack(entry, "{s:s, s:o, s:[II!]}", "dtype", &out->type, "shape", &shape,
                    "data_offsets", &begin, &end) != 0 ||
        !json_is_array(shape) || json_array_size(shape) > GW_STORED_DIMENSION_LIMIT || begin < 0 ||
        end < begin || (uint64_t)end > data_size)
        return false;
    for (; out->dimensions < json_array_size(shape); out->dimensions++) {
        json_t *size = json_array_get(shape, out->dimensions);
        if (!json_is_integer(size) || json_integer_value(size) < 0)
            return false;
        out->shape[out->dimensions] = (uint64_t)json_integer_value(size);
    }
    out->bytes = data + begin;
    out->size = (size_t)(end - begin);
    return true;
}

static int by_place(const void *left, const void *right) {
    const gw_stored_tensor *one = left, *other = right;
    if (one->bytes != other->bytes)
        return one->bytes < other->bytes ? -1 : 1;
    return (one->size > other->size) - (one->size < other->size);
}

/* The format has no checksum, so this is all that can show a damaged offset. */
static gw_status check_cover(gw_safetensors *file, const uint8_t *data, const uint8_t *end,
                             gw_error *error) {
    qsort(file->tensors, file->count, sizeof *file->tensors, by_place);
    for (size_t i = 0; i < file->count; data += file->tensors[i++].size)
        if (file->tensors[i].bytes != data)
            return gw_fail(error, GW_INVALID, "tensor %s %s", file->tensors[i].name,
                           file->tensors[i].bytes < data ? "overlaps another" : "follows a gap");
    if (data != end)
        return gw_fail(error, GW_INVALID, "its last %td bytes belong to no tensor", end - data);
    return GW_OK;
}

gw_status gw_safetensors_parse(gw_safetensors *file, const uint8_t *bytes, size_t size,
                               gw_error *error) {
    *file = (gw_safetensors){0};
    uint64_t header_size = UINT64_MAX;
    if (size >= sizeof header_size)
        memcpy(&header_size, bytes, sizeof header_size);
    if (header_size > HEADER_LIMIT_BYTES || header_size > size - sizeof header_size)
        return gw_fail(
            error, GW_INVALID,
            "it is not a safetensors file, or was cut short (a Git LFS pointer, perhaps)");
    bytes += sizeof header_size;
    json_error_t fault;
    json_t *header = json_loadb((const char *)bytes, header_size, JSON_REJECT_DUPLICATES, &fault);
    file->header = header;
    file->header_bytes = header_size;
    if (!json_is_object(header))
        return gw_fail(error, GW_INVALID, "its header is not a JSON object: %s",
                       header ? "it is an array" : fault.text);
    GW_TRY(GW_NEW(file->tensors, json_object_size(header), error));

    const char *name;
    json_t *entry;
    json_object_foreach(header, name, entry) {
        if (strcmp(name, "__metadata__") == 0)
            continue;
        gw_stored_tensor *tensor = &file->tensors[file->count++];
        tensor->name = name;
        if (!parse_entry(entry, bytes + header_size, size - sizeof header_size - header_size,
                         tensor))
            return gw_fail(error, GW_INVALID, "tensor %s is malformed, or the file was cut short",
                           name);
    }
    return check_cover(file, bytes + header_size, bytes + (size - sizeof header_size), error);
}

void gw_safetensors_free(gw_safetensors *file) {
    json_decref(file->header);
    free(file->tensors);
    *file = (gw_safetensors){0};
}

gw_status gw_stored_tensor_check(const gw_stored_tensor *tensor, size_t count, gw_error *error) {
    bool f32 = strcmp(tensor->type, "F32") == 0;
    if (!f32 && strcmp(tensor->type, "BF16") != 0 && strcmp(tensor->type, "F16") != 0)
        return gw_fail(error, GW_INVALID, "tensor %s is of type %s, not F32, F16 or BF16",
                       tensor->name, tensor->type);
    if (count > tensor->size || tensor->size != count * (f32 ? 4 : 2))
        return gw_fail(error, GW_INVALID, "tensor %s has %zu bytes, which does not fit its shape",
                       tensor->name, tensor->size);
    return GW_OK;
}

gw_status gw_stored_tensor_read(const gw_stored_tensor *tensor, float *out, size_t count,
                                gw_error *error) {
    GW_TRY(gw_stored_tensor_check(tensor, count, error));
    bool f32 = strcmp(tensor->type, "F32") == 0, bf16 = strcmp(tensor->type, "BF16") == 0;
    if (f32)
        memcpy(out, tensor->bytes, tensor->size);
    for (size_t i = 0; i < count && !f32; i++) {
        uint16_t half;
        memcpy(&half, tensor->bytes + 2 * i, sizeof half);
        out[i] = bf16 ? gw_bf16_to_float(half) : gw_fp16_to_float(half);
    }
    return GW_OK;
}

static json_t *describe(const gw_stored_tensor *tensor, size_t offset) {
    json_t *shape = json_array();
    for (uint32_t i = 0; i < tensor->dimensions; i++)
        json_array_append_new(shape, json_integer((json_int_t)tensor->shape[i]));
    return json_pack("{s:s, s:o, s:[II]}", "dtype", tensor->type, "shape", shape, "data_offsets",
                     (json_int_t)offset, (json_int_t)offset + (json_int_t)tensor->size);
}

gw_status gw_safetensors_write_header(FILE *out, const gw_stored_tensor *tensors, size_t count,
                                      gw_error *error) {
    json_t *header = json_pack("{s:{s:s}}", "__metadata__", "format", "pt");
    int failed = 0;
    for (size_t i = 0, offset = 0; i < count; offset += tensors[i++].size)
        failed |= json_object_set_new(header, tensors[i].name, describe(&tensors[i], offset));
    char *text = failed ? NULL : json_dumps(header, JSON_COMPACT);
    json_decref(header);
    if (!text)
        return gw_fail(error, GW_EXHAUSTED, "out of memory: could not describe the tensors");
    uint64_t padded_size = GW_ROUND_UP(strlen(text), 8); /* with spaces, to align the data */
    fwrite(&padded_size, sizeof padded_size, 1, out);
    fprintf(out, "%-*s", (int)padded_size, text);
    free(text);
    return GW_OK;
}
