/* Chooses the congestion control of one TCP connection on a long link. It is told what the
 * connection has done, and takes no locks.
 *
 * CUBIC fills a link best while it has data all the time and loses none. But it starts slowly again
 * after every pause, and takes each lost packet for congestion. BBR does neither. So a connection
 * has CUBIC while it is busy and BBR otherwise, and BBR for good once losses have crippled CUBIC.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define GW_CONGESTION_LOOK_MS 2000

/* As TCP counts them. All but the window are totals, and the counts may wrap around. */
typedef struct gw_tcp_reading {
    int64_t now_ms, busy_ms; /* the latter with data that was not yet acknowledged */
    uint32_t sent_packets, resent_packets, window_packets;
} gw_tcp_reading;

/* Starts as zeros with both times set. Any first algorithm but BBR counts as CUBIC. */
typedef struct gw_congestion {
    gw_tcp_reading last;
    int64_t bbr_since_ms;
    bool has_cubic, is_lossy;
} gw_congestion;

typedef enum gw_congestion_change {
    GW_CONGESTION_STAYS,
    GW_CONGESTION_TO_CUBIC,
    GW_CONGESTION_TO_NEW_BBR /* also for a connection that has BBR, which is to begin anew */
} gw_congestion_change;

/* Call it every GW_CONGESTION_LOOK_MS. */
gw_congestion_change gw_congestion_look(gw_congestion *congestion, gw_tcp_reading reading);
