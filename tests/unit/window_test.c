/* A window against a link with a set rate and delay, on a virtual clock. */
#include "worker/exchange/window.h"

#include "common/base/numbers.h"
#include "tests/support/check.h"

enum {
    CHUNK_BYTES = 32768,
    LIMIT_BYTES = 16 << 20,
    CHUNKS = 4000
};

typedef struct outcome {
    double busy_share;   /* of the link, over the second half */
    uint64_t most_bytes; /* on their way */
} outcome;

/* The server answers only where it is asked to, as when it waits for a slower worker. */
static outcome send_over(double bytes_per_us, int64_t trip_us) {
    static int64_t left_us[CHUNKS];
    static bool is_answered[CHUNKS];
    gw_window window = {.chunk_bytes = CHUNK_BYTES, .limit_bytes = LIMIT_BYTES};
    assert_true(gw_window_hear(&window, 0, 1, 1 + 3 * trip_us)); /* the greeting's, with TCP's */
    assert_false(gw_window_hear(&window, 0, (uint64_t)(1 + 3 * trip_us), 1 + 4 * trip_us));

    int64_t now_us = 1 + 4 * trip_us, chunk_us = (int64_t)(CHUNK_BYTES / bytes_per_us);
    outcome out = {0};
    for (uint64_t sent = 0, heard = 0; sent < CHUNKS;) {
        if (gw_window_is_open(&window)) {
            is_answered[sent] = gw_window_take(&window, CHUNK_BYTES, now_us);
            left_us[sent] = GW_MAX(now_us, sent ? left_us[sent - 1] : 0) + chunk_us;
            sent++;
            out.most_bytes = GW_MAX(out.most_bytes, (sent - heard) * CHUNK_BYTES);
            continue;
        }
        while (heard < sent && !is_answered[heard])
            heard++;
        assert_true(heard < sent); /* or it would be closed for ever */
        now_us = GW_MAX(now_us, left_us[heard] + trip_us);
        heard++;
        gw_window_hear(&window, heard * CHUNK_BYTES, 0, now_us);
    }
    int64_t half_us = left_us[CHUNKS - 1] - left_us[CHUNKS / 2 - 1];
    out.busy_share = 0.5 * CHUNKS * (double)chunk_us / (double)half_us;
    return out;
}

TEST(a_window_fills_any_link_with_little_more_than_the_link_holds) {
    static const double rates[] = {1.25, 12.5, 125};
    static const int64_t trips_us[] = {50, 2000, 40000};
    for (size_t i = 0; i < GW_COUNT(rates) * GW_COUNT(trips_us); i++) {
        double rate = rates[i / GW_COUNT(trips_us)];
        int64_t trip_us = trips_us[i % GW_COUNT(trips_us)];
        outcome out = send_over(rate, trip_us);
        assert_in_range((int)(100 * out.busy_share), 95, 100);
        assert_true((double)out.most_bytes <= 2.5 * rate * (double)trip_us + 5 * CHUNK_BYTES);
    }
}

/* Each burst fills the window once, and all of it is answered at the link's rate. */
TEST(bursts_between_pauses_leave_the_window_as_large_as_it_was) {
    enum {
        BYTES_PER_US = 10,
        TRIP_US = 80000
    };
    gw_window window = {.chunk_bytes = CHUNK_BYTES,
                        .limit_bytes = LIMIT_BYTES,
                        .rate = BYTES_PER_US,
                        .least_delay_us = TRIP_US};
    for (int64_t now_us = 1; now_us < 100000000; now_us += 5000000) {
        uint64_t before = window.taken_bytes;
        while (gw_window_is_open(&window))
            gw_window_take(&window, CHUNK_BYTES, now_us);
        for (uint64_t bytes = CHUNK_BYTES; before + bytes <= window.taken_bytes;
             bytes += CHUNK_BYTES)
            gw_window_hear(&window, before + bytes, 0,
                           now_us + TRIP_US + (int64_t)bytes / BYTES_PER_US);
    }
    assert_true(gw_window_bytes(&window) >= 2UL * BYTES_PER_US * TRIP_US);
}

TEST(a_link_that_holds_more_than_the_limit_gets_the_limit) {
    assert_int_equal(send_over(125, 200000).most_bytes, LIMIT_BYTES);
}

TEST(a_server_that_gives_no_receipts_is_never_waited_for) {
    gw_window window = {0};
    for (int64_t i = 1; i < CHUNKS; i++) {
        assert_false(gw_window_take(&window, CHUNK_BYTES, i));
        assert_true(gw_window_is_open(&window));
    }
}

TEST(a_receipt_for_more_than_was_sent_buys_nothing) {
    gw_window window = {.chunk_bytes = CHUNK_BYTES, .limit_bytes = LIMIT_BYTES};
    gw_window_hear(&window, UINT64_MAX, UINT64_MAX, 1);
    int taken = 0;
    for (; taken < CHUNKS && gw_window_is_open(&window); taken++)
        gw_window_take(&window, CHUNK_BYTES, 2);
    assert_int_equal(taken, 3);
}
