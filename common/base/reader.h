/* Reads bytes that lie in several pieces of any length and alignment, as a network delivers them.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct gw_piece {
    const uint8_t *bytes;
    size_t size;
} gw_piece;

/* A view, which may be copied to read the same bytes again. */
typedef struct gw_reader {
    const gw_piece *piece;
    size_t offset;    /* within `piece` */
    size_t remaining; /* in all */
} gw_reader;

static inline gw_reader gw_reader_of(const gw_piece *piece) {
    return (gw_reader){.piece = piece, .remaining = piece->size};
}

/* The unread bytes that lie together, without consuming them. Empty only at the end. */
gw_piece gw_reader_peek(gw_reader *reader);

/* Consumes `size` bytes, which must remain, and copies them unless `out` is NULL. */
void gw_reader_take(gw_reader *reader, void *out, size_t size);
