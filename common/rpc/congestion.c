#include "common/rpc/congestion.h"

enum {
    BUSY_PERCENT = 75,
    BUSY_PACKETS = 100, /* on a very long link, heartbeats alone are always on their way */
    CRIPPLED_WINDOW_PACKETS = 32, /* which CUBIC has if about one packet in 700 is lost */

    /* BBR all but stops a connection for 200 ms once its least round trip is 10 s old, to time it
     * on an empty link. A step waits for its slowest connection, so with dozens of them most steps
     * would be held up; and each step empties the links anyway. BBR that begins anew takes the
     * least round trip from TCP, and keeps the congestion window. */
    OLDEST_BBR_MS = 7000
};

gw_congestion_change gw_congestion_look(gw_congestion *congestion, gw_tcp_reading reading) {
    gw_tcp_reading last = congestion->last;
    congestion->last = reading;
    bool had_cubic = congestion->has_cubic;
    bool is_busy =
        100 * (reading.busy_ms - last.busy_ms) >= BUSY_PERCENT * (reading.now_ms - last.now_ms) &&
        reading.sent_packets - last.sent_packets >= BUSY_PACKETS;
    congestion->is_lossy |= had_cubic && reading.resent_packets != last.resent_packets &&
                            reading.window_packets < CRIPPLED_WINDOW_PACKETS;
    congestion->has_cubic = is_busy && !congestion->is_lossy;
    if (congestion->has_cubic)
        return had_cubic ? GW_CONGESTION_STAYS : GW_CONGESTION_TO_CUBIC;
    if (!had_cubic && reading.now_ms - congestion->bbr_since_ms < OLDEST_BBR_MS)
        return GW_CONGESTION_STAYS;
    congestion->bbr_since_ms = reading.now_ms;
    return GW_CONGESTION_TO_NEW_BBR;
}
