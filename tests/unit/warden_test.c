#include "common/rpc/warden.h"
#include "tests/support/check.h"

static gw_warden warden;
static gw_ward wards[GW_SILENT_CALL_LIMIT + 2];
static size_t expelled;

static void expel(void *context, const gw_error *why) {
    error = *why;
    expelled++;
}

static void admit(size_t index, bool speaks) {
    wards[index] = (gw_ward){expel};
    gw_warden_admit(&warden, &wards[index]);
    if (speaks)
        gw_ward_spoke(&wards[index]);
}

static void make_rounds(int count) {
    while (count-- > 0)
        gw_warden_make_round(&warden);
}

int set_up(void **state) {
    warden = (gw_warden){0};
    expelled = 0;
    return 0;
}

TEST(only_a_call_that_has_never_spoken_is_ended_for_silence) {
    admit(0, true);
    admit(1, false);
    make_rounds(10);
    assert_int_equal(expelled, 0);
    make_rounds(1000);
    assert_true(expelled == 1 && wards[0].warden && !wards[1].warden);
    assert_contains(error.message, "said nothing for 10 s");
}

TEST(the_oldest_silent_call_makes_room_for_a_new_one) {
    for (size_t i = 0; i < GW_COUNT(wards); i++)
        admit(i, i == 0);
    assert_true(expelled == 1 && !wards[1].warden);
    assert_int_equal(warden.silent_count, 4096);
}

TEST(an_answered_call_stays_for_as_long_as_it_reads) {
    admit(0, true);
    gw_ward_owe(&wards[0], 100);
    gw_ward_closed(&wards[0]);
    for (int i = 0; i < 5; i++) {
        gw_ward_settle(&wards[0], 10, true);
        make_rounds(30);
    }
    assert_int_equal(expelled, 0);
    make_rounds(1);
    assert_true(expelled == 1 && warden.unread_bytes == 0);
}

TEST(stalled_calls_share_a_limit_that_spares_the_small_and_the_moving) {
    static const size_t mebibytes[] = {1, 60, 60, 60, 60};
    for (size_t i = 0; i < GW_COUNT(mebibytes); i++) {
        admit(i, true);
        gw_ward_owe(&wards[i], mebibytes[i] * GW_MIB);
    }
    for (int i = 0; i < 100; i++) {
        gw_ward_settle(&wards[1], 1, true);
        make_rounds(1);
    }
    assert_true(expelled == 1 && !wards[2].warden); /* which leaves 121 MiB */
    assert_contains(error.message, "left unread 60 MiB");
}

TEST(the_largest_backlog_goes_once_all_together_pass_a_gibibyte) {
    for (size_t i = 0; i < 33; i++) {
        assert_int_equal(expelled, 0);
        admit(i, true);
        gw_ward_owe(&wards[i], (i == 7 ? 60 : 31) * GW_MIB);
    }
    assert_true(expelled == 1 && !wards[7].warden);
    assert_int_equal(warden.unread_bytes, 31 * GW_MIB * 32);
}
