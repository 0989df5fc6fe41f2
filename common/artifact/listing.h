/* What an artifact holds, and how its files are cut into pieces. With the pieces' digests it is the
 * artifact's manifest. Immutable once finished, so any thread may read it. */
#pragma once

#include "common/base/numbers.h"
#include "common/wire/protocol.h"

#define GW_ENTRY_LIMIT 100000
#define GW_ENTRY_PATH_LIMIT 1024
#define GW_LISTING_LIMIT_BYTES (8 * GW_MIB)
#define GW_PIECE_LIMIT_BYTES (2 * GW_MIB)
#define GW_FULL_PIECE_LIMIT ((uint32_t)1 << 19)
#define GW_ARTIFACT_LIMIT_BYTES (GW_PIECE_LIMIT_BYTES * GW_FULL_PIECE_LIMIT)

typedef struct gw_entry {
    char *path;
    Gw__EntryKind kind;
    uint64_t size;
    uint64_t offset; /* among the bytes of all files */
    uint64_t stamp;  /* of a scanned file: another one means that the file has changed */
} gw_entry;

/* Starts as zeros. Free it even after a failure. */
typedef struct gw_listing {
    gw_entry *entries;
    size_t count, capacity, file_count;
    uint64_t bytes;
    uint32_t piece_bytes, piece_count; /* the most that one has, and how many there are */
    uint64_t *piece_offsets;           /* with the end after the last */
    gw_piece packed;                   /* as a Listing message */

    /* Not every user may read all of its source. That is no part of its content, so it travels
     * beside `packed`. */
    bool is_private;
} gw_listing;

/* Copies the path. Refuses one that could lead out of a directory. */
gw_status gw_listing_add(gw_listing *listing, gw_entry entry, gw_error *error);

/* Puts the entries in order, and cuts them into pieces. */
gw_status gw_listing_finish(gw_listing *listing, gw_error *error);

/* A finished listing from what a peer sent. */
gw_status gw_listing_unpack(gw_listing *listing, gw_reader packed, gw_error *error);
void gw_listing_free(gw_listing *listing);

/* The first path in which they differ, or NULL. */
const char *gw_listing_difference(const gw_listing *a, const gw_listing *b);

const gw_entry *gw_listing_find(const gw_listing *listing, const char *path);

/* The file with the byte at `offset`, which must exist. */
const gw_entry *gw_listing_entry_at(const gw_listing *listing, uint64_t offset);

static inline uint64_t gw_piece_offset(const gw_listing *listing, uint32_t piece) {
    return listing->piece_offsets[piece];
}

static inline size_t gw_piece_size(const gw_listing *listing, uint32_t piece) {
    return listing->piece_offsets[piece + 1] - listing->piece_offsets[piece];
}

/* The file in which a piece begins. */
static inline const gw_entry *gw_piece_entry(const gw_listing *listing, uint32_t piece) {
    return gw_listing_entry_at(listing, gw_piece_offset(listing, piece));
}

/* For messages: the file that a piece lies in, or the run of small ones that share it. */
typedef struct gw_piece_label {
    char text[256];
} gw_piece_label;

gw_piece_label gw_piece_label_of(const gw_listing *listing, uint32_t piece);

/* The address of the content. Caches are named by it: docs/protocol.md fixes the formula. */
gw_status gw_listing_identify(const gw_listing *listing, const gw_sha256 *digests,
                              gw_sha256_text *id, gw_error *error);
