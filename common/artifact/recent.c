#include "common/artifact/recent.h"

#include "common/base/memory.h"

#define KEPT_LIMIT_BYTES (12 * GW_MIB)

gw_copy *gw_copy_create(gw_recent *home, const gw_listing *listing, uint32_t piece,
                        gw_error *error) {
    gw_copy *copy = home->spares;
    if (copy)
        home->spares = copy->next_spare;
    else if (GW_NEW(copy, 1, error) == GW_OK)
        copy->bytes = gw_storage_buffer(listing->piece_bytes, error);
    if (!copy || !copy->bytes) {
        free(copy);
        return NULL;
    }
    *copy =
        (gw_copy){piece, 1, copy->bytes, gw_piece_size(listing, piece), listing->piece_bytes, home};
    return copy;
}

void gw_copy_release(gw_copy *copy) {
    if (!copy || --copy->holders > 0)
        return;
    copy->next_spare = copy->home->spares;
    copy->home->spares = copy;
}

static gw_copy **place_at(gw_recent *recent, size_t index) {
    return &recent->copies[index % GW_COUNT(recent->copies)];
}

static void forget(gw_recent *recent, gw_copy **place) {
    recent->bytes -= *place ? (*place)->capacity : 0;
    gw_copy_release(*place);
    *place = NULL;
}

void gw_recent_keep(gw_recent *recent, gw_copy *copy) {
    size_t limit_bytes = KEPT_LIMIT_BYTES / (recent->is_frugal ? 3 : 1);
    while (recent->end - recent->oldest == GW_COUNT(recent->copies) ||
           recent->bytes + copy->capacity > limit_bytes)
        forget(recent, place_at(recent, recent->oldest++));
    *place_at(recent, recent->end++) = copy;
    recent->bytes += copy->capacity;
    copy->holders++;
}

gw_copy *gw_recent_find(gw_recent *recent, uint32_t piece, bool is_suspect) {
    for (size_t i = recent->oldest; i < recent->end; i++) {
        gw_copy **place = place_at(recent, i);
        if (*place && (*place)->piece == piece && is_suspect) {
            forget(recent, place);
        } else if (*place && (*place)->piece == piece) {
            (*place)->holders++;
            return *place;
        }
    }
    return NULL;
}

void gw_recent_clear(gw_recent *recent) {
    while (recent->oldest < recent->end)
        forget(recent, place_at(recent, recent->oldest++));
    for (gw_copy *spare; (spare = recent->spares); free(spare)) {
        recent->spares = spare->next_spare;
        free(spare->bytes);
    }
}
