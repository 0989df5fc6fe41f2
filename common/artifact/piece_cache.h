/* The pieces that arrived last, kept in memory so that relaying them needs no disk.
 * Owned by the loop's thread. */
#pragma once

#include "common/artifact/storage.h"

/* One piece, for as long as anyone holds it. */
typedef struct gw_piece_buffer {
    uint32_t piece, holders;
    uint8_t *bytes;
    size_t size, capacity;
    struct gw_piece_cache *home;
    struct gw_piece_buffer *next_spare;
} gw_piece_buffer;

/* Starts as zeros. */
typedef struct gw_piece_cache {
    gw_piece_buffer *buffers[128]; /* a ring */
    size_t oldest, end, bytes;
    gw_piece_buffer
        *spares; /* aligned blocks that come and go would leave the heap full of holes */
} gw_piece_cache;

gw_piece_buffer *gw_piece_buffer_create(gw_piece_cache *home, const gw_listing *listing,
                                        uint32_t piece, gw_error *error);
void gw_piece_buffer_release(gw_piece_buffer *buffer); /* takes NULL */

/* With `keeps_less`, the cache takes a third of its usual memory. */
void gw_piece_cache_keep(gw_piece_cache *cache, gw_piece_buffer *buffer, bool keeps_less);

/* Returns a buffer for the caller to release, or NULL. A suspect piece is dropped instead. */
gw_piece_buffer *gw_piece_cache_find(gw_piece_cache *cache, uint32_t piece, bool is_suspect);
void gw_piece_cache_clear(gw_piece_cache *cache);
