/* The pieces that arrived last, kept in memory so that relaying them needs no disk.
 * Owned by the loop's thread. */
#pragma once

#include "common/artifact/storage.h"

/* One piece, for as long as anyone holds it. */
typedef struct gw_copy {
    uint32_t piece, holders;
    uint8_t *bytes;
    size_t size, capacity;
    struct gw_recent *home;
    struct gw_copy *next_spare;
} gw_copy;

/* Starts as zeros. */
typedef struct gw_recent {
    gw_copy *copies[128]; /* a ring */
    size_t oldest, end, bytes;
    bool is_frugal;  /* keeps a third as much */
    gw_copy *spares; /* aligned blocks that come and go would leave the heap full of holes */
} gw_recent;

gw_copy *gw_copy_create(gw_recent *home, const gw_listing *listing, uint32_t piece,
                        gw_error *error);
void gw_copy_release(gw_copy *copy); /* takes NULL */

void gw_recent_keep(gw_recent *recent, gw_copy *copy);

/* For the caller to release; or NULL. A suspect copy is forgotten instead. */
gw_copy *gw_recent_find(gw_recent *recent, uint32_t piece, bool is_suspect);
void gw_recent_clear(gw_recent *recent);
