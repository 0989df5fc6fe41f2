/* Which piece a receiver asks which link for. A state machine without sockets, clocks or files.
 *
 * A peer is asked for whatever it has. A source is asked only for this receiver's part, and only
 * when the peers have nothing more for it, so each piece leaves the sources once. Every link has a
 * window of its own, which spreads the work by speed. Three rules route around trouble:
 *  - what only a slow peer has counts as missing from the peers;
 *  - once it has had too little to do for a while, a receiver takes others' parts from the sources;
 *  - a link with nothing to do is asked for what a stalled one owes. */
#pragma once

#include "common/artifact/bits.h"
#include "common/base/error.h"

enum {
    GW_LINK_LIMIT = 8,
    GW_WINDOW_LIMIT = 128 /* pieces that one link may owe */
};

typedef struct gw_request {
    uint32_t piece;
    int64_t asked_us;
} gw_request;

typedef struct gw_picker_link {
    bool is_open, is_source;
    uint64_t *offered;
    gw_request owed[GW_WINDOW_LIMIT]; /* the oldest first */
    uint32_t owed_count;
    int64_t delivered_us; /* when it last did */
    int64_t pace_us;      /* between pieces while it owes some; 0 until it is known */
    int64_t quickest_us;  /* from a request to its piece */
} gw_picker_link;

typedef struct gw_picker {
    uint32_t piece_count, piece_bytes;
    size_t in_flight_bytes; /* over all links, of which each may owe one piece; may be lowered */
    uint64_t *lacking, *asked;
    uint32_t marked;      /* pieces known to be held or lacking */
    uint32_t part, parts; /* with no parts, sources are not asked */
    int64_t busy_us;      /* when its part, or its peers, last kept it busy */
    uint64_t seed, draws;
    gw_picker_link links[GW_LINK_LIMIT];
} gw_picker;

/* Takes one that is all zeros. Free it even after a failure. */
gw_status gw_picker_init(gw_picker *picker, uint32_t piece_count, uint32_t piece_bytes,
                         uint64_t seed, gw_error *error);
void gw_picker_free(gw_picker *picker);

/* May come before gw_picker_init. */
void gw_picker_assign(gw_picker *picker, uint32_t part, uint32_t parts, int64_t now_us);

/* Says of each piece, in order, whether it has to be fetched. */
void gw_picker_mark(gw_picker *picker, bool is_lacking, int64_t now_us);

/* A piece that had arrived was damaged after all. */
void gw_picker_lose(gw_picker *picker, uint32_t piece);

void gw_picker_open(gw_picker *picker, uint32_t link, bool is_source);
void gw_picker_close(gw_picker *picker, uint32_t link);
void gw_picker_offer(gw_picker *picker, uint32_t link, uint32_t piece, bool is_offered);

/* Whether the link should now be asked for a piece, and for which. */
bool gw_picker_next(gw_picker *picker, uint32_t link, int64_t now_us, uint32_t *piece);

typedef enum gw_arrival {
    GW_ARRIVAL_WANTED, /* from here on it counts as held */
    GW_ARRIVAL_REPEATED,
    GW_ARRIVAL_UNASKED
} gw_arrival;

gw_arrival gw_picker_arrived(gw_picker *picker, uint32_t link, uint32_t piece, int64_t now_us);
