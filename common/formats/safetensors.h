/* The safetensors format: an 8-byte length, a JSON header, and then the tensors' bytes. */
#pragma once

#include "common/base/files.h"

#define GW_WEIGHTS_FILE "model.safetensors"
#define GW_STORED_DIMENSION_LIMIT 8

typedef struct gw_stored_tensor {
    const char *name;
    const char *type; /* "F32", "BF16" and so on */
    uint32_t dimensions;
    uint64_t shape[GW_STORED_DIMENSION_LIMIT];
    const uint8_t *bytes; /* of any alignment */
    size_t size;
} gw_stored_tensor;

typedef struct gw_safetensors {
    gw_stored_tensor *tensors;
    size_t count;
    void *header;
    size_t header_bytes;
} gw_safetensors;

/* The tensors point into `bytes`, and are in the order of their data. Free the result even after a
 * failure. */
gw_status gw_safetensors_parse(gw_safetensors *file, const uint8_t *bytes, size_t size,
                               gw_error *error);
void gw_safetensors_free(gw_safetensors *file);

/* Checks that the tensor is F32, F16 or BF16, and has exactly `count` values. */
gw_status gw_stored_tensor_check(const gw_stored_tensor *tensor, size_t count, gw_error *error);

/* Checks the same, and converts the values. */
gw_status gw_stored_tensor_read(const gw_stored_tensor *tensor, float *out, size_t count,
                                gw_error *error);

/* Writes the header for tensors whose bytes the caller then writes in the same order. */
gw_status gw_safetensors_write_header(FILE *out, const gw_stored_tensor *tensors, size_t count,
                                      gw_error *error);
