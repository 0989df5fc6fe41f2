/* Keeps the calls that a loop has accepted from harming each other, by saying nothing or by reading
 * nothing. It is told what they do, and given a round every second while there are any. Time counts
 * in rounds, so a stall of this process is nobody else's fault. Starts as zeros; takes no locks. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "common/base/error.h"
#include "common/base/numbers.h"

enum {
    GW_WARDEN_ROUND_MS = 1000,
    GW_SILENT_ROUNDS = 10, /* before a call's first message */
    GW_SILENT_CALL_LIMIT = 4096,
    GW_CLOSING_ROUNDS = 30 /* in which a call that has been answered reads nothing */
};

/* Of copied messages: what all calls that have stopped reading may hold, and what all calls may. */
#define GW_STALLED_LIMIT_BYTES (128 * GW_MIB)
#define GW_UNREAD_LIMIT_BYTES (1024 * GW_MIB)

/* Lives in its call. The warden has let it go by the time that it calls `expel`. */
typedef struct gw_ward {
    void (*expel)(void *context, const gw_error *why);
    void *context;
    struct gw_warden *warden; /* NULL if it has none, and then nothing that it does counts */
    struct gw_ward *older, *newer;
    bool is_silent, is_closing;
    unsigned silent_rounds, stalled_rounds;
    size_t unread_bytes;
} gw_ward;

typedef struct gw_warden {
    gw_ward *oldest, *newest;
    size_t silent_count, unread_bytes;
} gw_warden;

void gw_warden_admit(gw_warden *warden, gw_ward *ward);
void gw_warden_make_round(gw_warden *warden);

void gw_ward_release(gw_ward *ward);
void gw_ward_spoke(gw_ward *ward);
void gw_ward_closed(gw_ward *ward);

/* A message has been queued for it, which may expel any ward; or one has left, or been dropped. */
void gw_ward_owe(gw_ward *ward, size_t bytes);
void gw_ward_settle(gw_ward *ward, size_t bytes, bool was_read);
