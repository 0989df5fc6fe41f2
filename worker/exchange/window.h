/* How much a worker keeps on its way to one server: enough to fill the link, and no more, since the
 * rest would only wait in queues and in the server's memory. It is told the time, and takes no
 * locks.
 *
 * Bytes count from when they are taken for sending until the server's receipt says that it has
 * added them. A server always gets to add the lowest missing slot, so this cannot deadlock. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/manifest/layout.h"

/* Starts as zeros, with `chunk_bytes` set. Without that it is always open. */
typedef struct gw_window {
    uint64_t chunk_bytes;
    uint64_t limit_bytes;                           /* though two chunks are always allowed */
    uint64_t taken_bytes, added_bytes, asked_bytes; /* the last had been taken when it last asked */

    /* One receipt at a time is timed: that for `timed_bytes`. */
    int64_t timed_us; /* since when, or 0 */
    uint64_t timed_bytes, added_before_bytes;
    bool is_starting; /* the link has been empty since the last timed receipt */
    double rate;      /* in bytes a microsecond */

    int64_t pinged_us, least_delay_us; /* of a round trip; 0 until it is known */
    bool is_connected;
    int64_t encoding_us; /* that a chunk spends in the window before it reaches the link */
} gw_window;

/* `carries_sums` is for a stream of partial sums, which are larger than one slot's chunks. */
gw_window gw_window_for(const gw_layout *layout, uint32_t server, uint32_t workers,
                        bool carries_sums);
uint64_t gw_window_bytes(const gw_window *window);
bool gw_window_is_open(const gw_window *window);

/* Before a chunk is taken: whether to send a ping first, with `now_us` as its number. */
bool gw_window_wants_ping(gw_window *window, int64_t now_us);

/* Returns whether the chunk is to ask for a receipt. */
bool gw_window_take(gw_window *window, uint64_t bytes, int64_t now_us);

/* For every Result. Returns whether to send a ping. */
bool gw_window_hear(gw_window *window, uint64_t added_bytes, uint64_t pong, int64_t now_us);
