#include "common/rpc/call_limiter.h"
#include "tests/support/check.h"

static gw_call_limiter limiter;
static gw_limited_call calls[GW_SILENT_CALL_LIMIT + 2];
static size_t evicted;

static void evict(void *context, const gw_error *why) {
    error = *why;
    evicted++;
}

static void admit(size_t index, bool speaks) {
    calls[index] = (gw_limited_call){evict};
    gw_call_limiter_add(&limiter, &calls[index]);
    if (speaks)
        gw_limited_call_received(&calls[index]);
}

static void tick(int count) {
    while (count-- > 0)
        gw_call_limiter_tick(&limiter);
}

int set_up(void **state) {
    limiter = (gw_call_limiter){0};
    evicted = 0;
    return 0;
}

TEST(only_a_call_that_has_never_spoken_is_ended_for_silence) {
    admit(0, true);
    admit(1, false);
    tick(10);
    assert_int_equal(evicted, 0);
    tick(1000);
    assert_true(evicted == 1 && calls[0].limiter && !calls[1].limiter);
    assert_contains(error.message, "said nothing for 10 s");
}

TEST(the_oldest_silent_call_makes_room_for_a_new_one) {
    for (size_t i = 0; i < GW_COUNT(calls); i++)
        admit(i, i == 0);
    assert_true(evicted == 1 && !calls[1].limiter);
    assert_int_equal(limiter.silent_count, 4096);
}

TEST(an_answered_call_stays_for_as_long_as_it_reads) {
    admit(0, true);
    gw_limited_call_queued(&calls[0], 100);
    gw_limited_call_closed(&calls[0]);
    for (int i = 0; i < 5; i++) {
        gw_limited_call_dequeued(&calls[0], 10, true);
        tick(30);
    }
    assert_int_equal(evicted, 0);
    tick(1);
    assert_true(evicted == 1 && limiter.unread_bytes == 0);
}

TEST(stalled_calls_share_a_limit_that_spares_the_small_and_the_moving) {
    static const size_t mebibytes[] = {1, 60, 60, 60, 60};
    for (size_t i = 0; i < GW_COUNT(mebibytes); i++) {
        admit(i, true);
        gw_limited_call_queued(&calls[i], mebibytes[i] * GW_MIB);
    }
    for (int i = 0; i < 100; i++) {
        gw_limited_call_dequeued(&calls[1], 1, true);
        tick(1);
    }
    assert_true(evicted == 1 && !calls[2].limiter); /* which leaves 121 MiB */
    assert_contains(error.message, "left unread 60 MiB");
}

TEST(the_largest_backlog_goes_once_all_together_pass_a_gibibyte) {
    for (size_t i = 0; i < 33; i++) {
        assert_int_equal(evicted, 0);
        admit(i, true);
        gw_limited_call_queued(&calls[i], (i == 7 ? 60 : 31) * GW_MIB);
    }
    assert_true(evicted == 1 && !calls[7].limiter);
    assert_int_equal(limiter.unread_bytes, 31 * GW_MIB * 32);
}
