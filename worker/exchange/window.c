#include "worker/exchange/window.h"

#include "common/base/numbers.h"

#define ALL_WINDOWS_BYTES (16 * GW_MIB) /* of one server, beside its shard */
#define LEAST_CHUNKS 3
#define SUM_RATIO 1.5 /* of a partial sum's size to one slot's, roughly */
#define PING_EVERY_US 50000

/* Streams divide a worker's link as their windows do, so a larger shard needs a larger one. The
 * limit is for a busy server, whose link seems long: it may have to hold all its windows. */
gw_window gw_window_for(const gw_layout *layout, uint32_t server, uint32_t workers,
                        bool carries_sums) {
    uint64_t shard = 0, all = 1;
    for (uint32_t i = 0; i < layout->chunk_count; i++) {
        all += layout->chunks[i].bytes;
        shard += layout->chunks[i].server == server ? layout->chunks[i].bytes : 0;
    }
    double weight = GW_CLAMP((double)shard * layout->server_count / (double)all, 0.5, 4);
    weight *= carries_sums && layout->codec != GW_CODEC_NONE ? SUM_RATIO : 1;
    return (gw_window){.chunk_bytes = (uint64_t)(weight * layout->most_chunk_bytes),
                       .limit_bytes = (ALL_WINDOWS_BYTES + shard) / GW_MAX(workers, 1)};
}

/* Twice what the link holds, so that a rate which only the window limits doubles with each trip. */
uint64_t gw_window_bytes(const gw_window *window) {
    double held = window->rate * (double)(window->least_delay_us + window->encoding_us);
    double wanted = 2 * held + (double)(LEAST_CHUNKS * window->chunk_bytes);
    return (uint64_t)GW_MIN(wanted, (double)GW_MAX(window->limit_bytes, 2 * window->chunk_bytes));
}

/* It closes only while a receipt is owed. */
bool gw_window_is_open(const gw_window *window) {
    return window->chunk_bytes == 0 || window->asked_bytes <= window->added_bytes ||
           window->taken_bytes - window->added_bytes < gw_window_bytes(window);
}

/* Only on an empty link does a ping wait behind nothing. */
bool gw_window_wants_ping(gw_window *window, int64_t now_us) {
    if (!window->is_connected || window->taken_bytes > window->added_bytes ||
        now_us - window->pinged_us < PING_EVERY_US)
        return false;
    window->pinged_us = now_us;
    return true;
}

/* Every result is a receipt too, so a worker that keeps pace with the others seldom has to ask.
 * With only two receipts for a window, the one that is timed sees half of it, and it hardly grows.
 */
bool gw_window_take(gw_window *window, uint64_t bytes, int64_t now_us) {
    window->is_starting |= window->taken_bytes == window->added_bytes;
    window->taken_bytes += bytes;
    uint64_t unasked = window->taken_bytes - GW_MAX(window->asked_bytes, window->added_bytes);
    if (window->chunk_bytes == 0 || 3 * unasked < gw_window_bytes(window))
        return false;
    window->asked_bytes = window->taken_bytes;
    if (window->timed_us == 0) {
        window->timed_us = now_us;
        window->timed_bytes = window->taken_bytes;
        window->added_before_bytes = window->added_bytes;
    }
    return true;
}

/* The rate follows a rise quickly and a fall slowly, since a straggler makes a link seem slow. The
 * first receipt after a pause shows no fall: it is for a third of the window, in a whole trip. */
static void take_receipt(gw_window *window, uint64_t added_bytes, int64_t now_us) {
    window->added_bytes = GW_CLAMP(added_bytes, window->added_bytes, window->taken_bytes);
    if (window->timed_us == 0 || window->added_bytes < window->timed_bytes)
        return;
    int64_t delay_us = GW_MAX(now_us - window->timed_us, 1);
    double rate = (double)(window->added_bytes - window->added_before_bytes) / (double)delay_us;
    if (rate > window->rate || !window->is_starting)
        window->rate += (rate - window->rate) / (rate > window->rate ? 2 : 8);
    window->is_starting = false;
    window->timed_us = 0;
}

/* The greeting's trip included making the connection, so another follows it. */
bool gw_window_hear(gw_window *window, uint64_t added_bytes, uint64_t pong, int64_t now_us) {
    take_receipt(window, added_bytes, now_us);
    if (pong == 0 || pong > (uint64_t)now_us)
        return false;
    if (!window->is_connected)
        return window->is_connected = true;
    int64_t delay_us = now_us - (int64_t)pong + 1;
    if (window->least_delay_us == 0 || delay_us < window->least_delay_us)
        window->least_delay_us = delay_us;
    return false;
}
