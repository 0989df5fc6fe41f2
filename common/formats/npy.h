/* The header of NumPy's .npy format, versions 1 to 3, for arrays of integers. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/base/error.h"

/* Integers that lie one after another in a file. */
typedef struct gw_integer_array {
    uint64_t offset, count;
    uint32_t item_bytes; /* 1, 2, 4 or 8 */
    bool is_signed, is_big_endian;
} gw_integer_array;

bool gw_npy_has_magic(const uint8_t *bytes, size_t size);

/* Reads a file's first bytes. The rows of an array follow each other; one that is stored by columns
 * is refused. `offset + count * item_bytes` does not overflow, and is for the caller to compare
 * with the file's size. */
gw_status gw_npy_parse(const uint8_t *bytes, size_t size, gw_integer_array *array, gw_error *error);
