#include "common/base/memory.h"

#include <string.h>

#include "common/base/numbers.h"
#include "common/base/text.h"

enum {
    CACHE_LINE_BYTES = 64
};

static void *checked(void *memory, size_t count, size_t item_bytes, gw_error *error) {
    if (!memory)
        gw_error_set(error, GW_EXHAUSTED, "out of memory: could not allocate %s",
                     gw_bytes_text((double)count * (double)item_bytes).text);
    return memory;
}

void *gw_allocate(size_t count, size_t item_bytes, gw_error *error) {
    return checked(calloc(GW_MAX(count, 1), item_bytes), count, item_bytes, error);
}

void *gw_allocate_aligned(size_t bytes, gw_error *error) {
    void *memory = NULL;
    if (posix_memalign(&memory, CACHE_LINE_BYTES, GW_MAX(bytes, 1)) != 0)
        memory = NULL;
    return checked(memory, bytes, 1, error);
}

void *gw_duplicate(const void *items, size_t count, size_t item_bytes, gw_error *error) {
    void *copy = gw_allocate(count, item_bytes, error);
    if (copy && count)
        memcpy(copy, items, count * item_bytes);
    return copy;
}

gw_status gw_reserve(void *items_address, size_t *capacity, size_t wanted, size_t item_bytes,
                     gw_error *error) {
    if (wanted <= *capacity)
        return GW_OK;
    size_t grown = GW_MAX(wanted, 2 * *capacity);
    void *items;
    memcpy(&items, items_address, sizeof items);
    items = checked(reallocarray(items, grown, item_bytes), grown, item_bytes, error);
    if (!items)
        return GW_EXHAUSTED;
    memcpy(items_address, &items, sizeof items);
    *capacity = grown;
    return GW_OK;
}
