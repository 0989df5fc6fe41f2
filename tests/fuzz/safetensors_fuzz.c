#include <stdlib.h>

#include "common/formats/safetensors.h"
#include "tests/fuzz/fuzz.h"

/* As a caller does: by its shape, with room for no more than the file can hold. */
static void read_tensor(const gw_stored_tensor *tensor, size_t file_bytes) {
    size_t count = 1;
    for (uint32_t i = 0; i < tensor->dimensions; i++)
        if (__builtin_mul_overflow(count, tensor->shape[i], &count))
            return;
    gw_error error = {0};
    if (!is_accepted(gw_stored_tensor_check(tensor, count, &error), &error))
        return;
    GW_ASSERT(count <= file_bytes / 2);
    float *values = malloc(count * sizeof *values + 1);
    GW_ASSERT(values && gw_stored_tensor_read(tensor, values, count, &error) == GW_OK);
    free(values);
}

static void read_file(const uint8_t *bytes, size_t size) {
    gw_safetensors file;
    gw_error error = {0};
    bool is_sound = is_accepted(gw_safetensors_parse(&file, bytes, size, &error), &error);
    for (size_t i = 0; is_sound && i < file.count; i++) {
        const gw_stored_tensor *tensor = &file.tensors[i];
        GW_ASSERT(tensor->bytes >= bytes + 8 && tensor->bytes + tensor->size <= bytes + size);
        read_tensor(tensor, size);
    }
    gw_safetensors_free(&file);
}

/* Few changes to a header keep its length, so the input is read again with that put right. The
 * seeds' data begins with a zero byte. */
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    read_file(bytes, size);
    if (size <= 8)
        return 0;
    uint8_t *mended = malloc(size);
    uint64_t header_bytes = strnlen((const char *)bytes + 8, size - 8);
    GW_ASSERT(mended);
    memcpy(mended, bytes, size);
    memcpy(mended, &header_bytes, sizeof header_bytes);
    read_file(mended, size);
    free(mended);
    return 0;
}
