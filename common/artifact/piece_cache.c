#include "common/artifact/piece_cache.h"

#include "common/base/memory.h"

#define KEPT_LIMIT_BYTES (12 * GW_MIB)

gw_piece_buffer *gw_piece_buffer_create(gw_piece_cache *home, const gw_listing *listing,
                                        uint32_t piece, gw_error *error) {
    gw_piece_buffer *buffer = home->spares;
    if (buffer)
        home->spares = buffer->next_spare;
    else if (GW_NEW(buffer, 1, error) == GW_OK)
        buffer->bytes = gw_storage_buffer(listing->piece_bytes, error);
    if (!buffer || !buffer->bytes) {
        free(buffer);
        return NULL;
    }
    *buffer = (gw_piece_buffer){
        piece, 1, buffer->bytes, gw_piece_size(listing, piece), listing->piece_bytes, home};
    return buffer;
}

void gw_piece_buffer_release(gw_piece_buffer *buffer) {
    if (!buffer || --buffer->holders > 0)
        return;
    buffer->next_spare = buffer->home->spares;
    buffer->home->spares = buffer;
}

static gw_piece_buffer **place_at(gw_piece_cache *cache, size_t index) {
    return &cache->buffers[index % GW_COUNT(cache->buffers)];
}

static void forget(gw_piece_cache *cache, gw_piece_buffer **place) {
    cache->bytes -= *place ? (*place)->capacity : 0;
    gw_piece_buffer_release(*place);
    *place = NULL;
}

void gw_piece_cache_keep(gw_piece_cache *cache, gw_piece_buffer *buffer, bool keeps_less) {
    size_t limit_bytes = KEPT_LIMIT_BYTES / (keeps_less ? 3 : 1);
    while (cache->end - cache->oldest == GW_COUNT(cache->buffers) ||
           cache->bytes + buffer->capacity > limit_bytes)
        forget(cache, place_at(cache, cache->oldest++));
    *place_at(cache, cache->end++) = buffer;
    cache->bytes += buffer->capacity;
    buffer->holders++;
}

gw_piece_buffer *gw_piece_cache_find(gw_piece_cache *cache, uint32_t piece, bool is_suspect) {
    for (size_t i = cache->oldest; i < cache->end; i++) {
        gw_piece_buffer **place = place_at(cache, i);
        if (*place && (*place)->piece == piece && is_suspect) {
            forget(cache, place);
        } else if (*place && (*place)->piece == piece) {
            (*place)->holders++;
            return *place;
        }
    }
    return NULL;
}

void gw_piece_cache_clear(gw_piece_cache *cache) {
    while (cache->oldest < cache->end)
        forget(cache, place_at(cache, cache->oldest++));
    for (gw_piece_buffer *spare; (spare = cache->spares); free(spare)) {
        cache->spares = spare->next_spare;
        free(spare->bytes);
    }
}
