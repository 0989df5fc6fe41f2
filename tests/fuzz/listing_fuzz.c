#include <stdio.h>

#include "common/artifact/listing.h"
#include "tests/fuzz/fuzz.h"

static void check_entries(const gw_listing *listing) {
    uint64_t offset = 0;
    for (size_t i = 0; i < listing->count; i++) {
        const gw_entry *entry = &listing->entries[i];
        char path[GW_ENTRY_PATH_LIMIT + 3];
        GW_ASSERT((size_t)snprintf(path, sizeof path, "/%s/", entry->path) < sizeof path);
        GW_ASSERT(!strstr(path, "//") && !strstr(path, "/./") && !strstr(path, "/../"));
        GW_ASSERT(entry->offset == offset && gw_listing_find(listing, entry->path) == entry);
        GW_ASSERT(entry->size == 0 || gw_listing_entry_at(listing, offset) == entry);
        offset += entry->size;
    }
    GW_ASSERT(offset == listing->bytes && offset <= GW_ARTIFACT_LIMIT_BYTES);
}

/* They cover all the bytes, and each fits the buffer that a receiver has for it. */
static void check_pieces(const gw_listing *listing) {
    GW_ASSERT(gw_piece_offset(listing, 0) == 0 && listing->piece_bytes <= GW_PIECE_LIMIT_BYTES);
    GW_ASSERT(gw_piece_offset(listing, listing->piece_count) == listing->bytes);
    for (uint32_t i = 0; i < listing->piece_count; i++)
        GW_ASSERT(gw_piece_size(listing, i) > 0 &&
                  gw_piece_size(listing, i) <= listing->piece_bytes);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    /* As a network delivers them: in two parts. */
    gw_piece parts[] = {{bytes, size / 3}, {bytes + size / 3, size - size / 3}};
    gw_reader packed = {parts, .remaining = size};
    gw_listing listing = {0};
    gw_error error = {0};
    if (is_accepted(gw_listing_unpack(&listing, packed, &error), &error)) {
        check_entries(&listing);
        check_pieces(&listing);
    }
    gw_listing_free(&listing);
    return 0;
}
