/* Measures a node's link in both directions, from the Exchange streams of one plan. It is told the
 * time, and takes no locks.
 *
 * Every message carries the time at which it was sent. The least difference to the time of arrival
 * is the offset of the two clocks plus the path's latency, and whatever a message takes beyond that
 * is its transit. So time in which a node computes, or waits for another, does not count. The
 * receiver sends its totals back, and that gives the sender the rate of its own direction.
 *
 * A stream is as slow as the slower of its two ends. A link's rate is therefore that of all its
 * streams together, or that of the fastest stream if that is more. It is still a lower bound. */
#pragma once

#include "common/base/thread_load.h"
#include "common/wire/protocol.h"

enum {
    GW_BUSY_PERIOD_LIMIT = 32
};

typedef struct gw_period {
    double from_us, to_us;
} gw_period;

/* One direction of the link, since the last reading. */
typedef struct gw_link_direction {
    gw_period periods[GW_BUSY_PERIOD_LIMIT + 1]; /* with bytes in transit; apart, and in order */
    uint32_t period_count;
    double bytes;
} gw_link_direction;

/* Starts as zeros, and then measures nothing. */
typedef struct gw_link_meter {
    struct gw_metered_stream *streams;
    uint32_t stream_count;
    gw_link_direction sent, received;
    uint64_t steps, chunks;
    int64_t began_us;
    gw_thread_load began_load;
    Gw__LinkReading reading;
    bool has_reading; /* that has not been taken */
} gw_link_meter;

/* `position` is as in a LinkReading, and `load` is the network thread's. */
gw_status gw_link_meter_init(gw_link_meter *meter, const Gw__Plan *plan, uint32_t position,
                             uint32_t stream_count, int64_t now_us, gw_thread_load load,
                             gw_error *error);
void gw_link_meter_free(gw_link_meter *meter);

/* Only the streams that cross the link are measured. The other functions ignore the rest. */
void gw_link_meter_watch(gw_link_meter *meter, uint32_t stream);

/* Returns the `timing` of a message that is about to be sent: `storage`, or NULL. */
Gw__Timing *gw_link_meter_stamp(const gw_link_meter *meter, uint32_t stream, int64_t now_us,
                                Gw__Timing *storage);

/* For every message that arrives. `timing` may be NULL. */
void gw_link_meter_hear(gw_link_meter *meter, uint32_t stream, const Gw__Timing *timing,
                        size_t payload_bytes, int64_t now_us);

/* While this end does not read a stream, its messages wait for another node and not for the link.
 */
void gw_link_meter_pause(gw_link_meter *meter, uint32_t stream, bool is_paused, int64_t now_us);

/* At the end of each step. Returns whether it is time for gw_link_meter_read. */
bool gw_link_meter_count_step(gw_link_meter *meter, int64_t now_us);
void gw_link_meter_read(gw_link_meter *meter, int64_t now_us, gw_thread_load load);

/* Returns each reading once, and otherwise NULL. It points into the meter. */
Gw__LinkReading *gw_link_meter_take(gw_link_meter *meter);
