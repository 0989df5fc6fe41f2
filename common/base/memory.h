/* Allocation that reports failure as an error, since input decides most sizes. */
#pragma once

#include <stdlib.h>

#include "common/base/error.h"

/* Zeroed memory for free(), or NULL with `error` set. A count of 0 is allowed. */
void *gw_allocate(size_t count, size_t item_bytes, gw_error *error);

/* Uninitialised memory on a cache line's boundary, for free(). */
void *gw_allocate_aligned(size_t bytes, gw_error *error);

void *gw_duplicate(const void *items, size_t count, size_t item_bytes, gw_error *error);

/* Points `pointer` at `count` zeroed items, and evaluates to a status. */
#define GW_NEW(pointer, count, error)                                                              \
    (((pointer) = (__typeof__(pointer))gw_allocate(count, sizeof(__typeof__(*(pointer))), error))  \
         ? GW_OK                                                                                   \
         : GW_EXHAUSTED)

/* Frees what a pointer owns, and sets the pointer to NULL. */
#define GW_DROP(pointer, release) (release(pointer), (pointer) = NULL)

/* Grows the array that `items_address` points at until it has room for `wanted` items. */
gw_status gw_reserve(void *items_address, size_t *capacity, size_t wanted, size_t item_bytes,
                     gw_error *error);
