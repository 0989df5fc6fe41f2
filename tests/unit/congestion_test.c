/* Which congestion control a connection on a long link gets, look by look. */
#include "common/rpc/congestion.h"

#include "tests/support/check.h"

static gw_congestion congestion;

static gw_congestion_change look(int64_t busy_ms, uint32_t sent, uint32_t resent, uint32_t window) {
    gw_tcp_reading last = congestion.last;
    return gw_congestion_look(&congestion,
                              (gw_tcp_reading){last.now_ms + GW_CONGESTION_LOOK_MS,
                                               last.busy_ms + busy_ms, last.sent_packets + sent,
                                               last.resent_packets + resent, window});
}

int set_up(void **state) {
    congestion = (gw_congestion){.last.sent_packets = UINT32_MAX - 50};
    return 0;
}

TEST(bursts_keep_a_bbr_that_is_never_ten_seconds_old) {
    for (int64_t i = 0, age_ms = 0; i < 100; i++) {
        gw_congestion_change change = look(1000, 500, 0, 80);
        age_ms += GW_CONGESTION_LOOK_MS;
        assert_int_not_equal(change, GW_CONGESTION_TO_CUBIC);
        assert_true(age_ms < 10000);
        age_ms = change == GW_CONGESTION_TO_NEW_BBR ? 0 : age_ms;
    }
}

TEST(a_connection_has_cubic_while_it_is_busy_even_if_a_queue_overflows) {
    assert_int_equal(look(1900, 4000, 40, 400), GW_CONGESTION_TO_CUBIC);
    for (int i = 0; i < 10; i++)
        assert_int_equal(look(1900, 4000, 40, 150), GW_CONGESTION_STAYS);
    assert_int_equal(look(200, 400, 0, 10), GW_CONGESTION_TO_NEW_BBR);
    assert_int_equal(look(2000, 4000, 0, 400), GW_CONGESTION_TO_CUBIC);
}

TEST(losses_that_cripple_cubic_bring_bbr_back_for_good) {
    assert_int_equal(look(2000, 1500, 15, 300), GW_CONGESTION_TO_CUBIC);
    assert_int_equal(look(2000, 300, 3, 14), GW_CONGESTION_TO_NEW_BBR);
    for (int i = 0; i < 100; i++)
        assert_int_not_equal(look(2000, 1500, 0, 300), GW_CONGESTION_TO_CUBIC);
}

TEST(heartbeats_do_not_make_a_connection_busy) {
    assert_int_equal(look(2000, 8, 0, 10), GW_CONGESTION_STAYS);
}
