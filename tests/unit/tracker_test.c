/* Traces through the planner of transfers. Member N is peer N, at the address h:N. What each was
 * last told is written down as text, such as "a 0/2 from 1 with 3", and compared whole. */
#include "common/base/text.h"
#include "server/coordinator/core/tracker.h"
#include "tests/support/check.h"

enum {
    MEMBER_LIMIT = 80
};

#define A "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa"
#define B "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb"

static gw_tracker *tracker;
static gw_effects effects;
static int64_t now_ms;
static char told[MEMBER_LIMIT][512];
static unsigned plans_sent;

int set_up(void **state) {
    memset(told, 0, sizeof told);
    now_ms = 0;
    assert_ok(gw_tracker_create(&tracker, &error));
    return 0;
}

int tear_down(void **state) {
    gw_tracker_destroy(tracker);
    gw_effects_free(&effects);
    effects = (gw_effects){0};
    return 0;
}

static void write_down(const Gw__TransferPlan *plan, char *out, size_t size) {
    gw_format(out, size, "%.1s %u/%u", plan->id[0] ? plan->id : "?", plan->part, plan->parts);
    for (size_t i = 0; i < plan->n_sources; i++)
        gw_append(out, size, "%s %s", i ? "" : " from", plan->sources[i] + 2);
    for (size_t i = 0; i < plan->n_peers; i++)
        gw_append(out, size, "%s %s", i ? "" : " with", plan->peers[i] + 2);
    if (plan->n_served)
        gw_append(out, size, " served %zu of %u", plan->n_served, plan->receivers);
    gw_append(out, size, "%s%s%s", plan->has_source ? "" : " sourceless",
              plan->is_counted ? " counted" : "", plan->is_over ? " over" : "");
}

static void carry_out(void) {
    plans_sent = 0;
    for (size_t i = 0; i < effects.count; i++) {
        const gw_effect *effect = &effects.items[i];
        const uint8_t *bytes = gw_effect_bytes(&effects, effect);
        if (effect->kind == GW_EFFECT_CLOSE)
            gw_append(told[effect->peer], sizeof *told, "; closed%s%s", bytes[0] ? ": " : "",
                      bytes);
        if (effect->kind != GW_EFFECT_SEND)
            continue;
        Gw__TransferPlan *plan = gw__transfer_plan__unpack(NULL, effect->size, bytes);
        write_down(plan, told[effect->peer], sizeof *told);
        gw_wire_free(plan);
        plans_sent++;
    }
    gw_effects_clear(&effects);
}

static void say(gw_peer peer, Gw__Standing standing) {
    char address[16];
    gw_format(address, sizeof address, "h:%d", (int)peer);
    standing.name = standing.name ? standing.name : "m";
    standing.address = standing.address ? standing.address : address;
    standing.id = standing.id ? standing.id : "";
    gw_tracker_received(tracker, peer, &standing, (gw_moment){now_ms, &effects});
    carry_out();
}

#define SAY(peer, ...) say(peer, (Gw__Standing){__VA_ARGS__})

static void offer(gw_peer peer, char *id, uint32_t receivers) {
    SAY(peer, .is_source = true, .is_whole = id != NULL, .id = id, .receivers = receivers);
}

static void ask(gw_peer peer) {
    SAY(peer, .id = NULL);
}

static void finish(gw_peer peer, char *id) {
    SAY(peer, .is_whole = true, .id = id, .copy_id = 100 + peer);
}

static void lose(gw_peer peer) {
    gw_tracker_peer_lost(tracker, peer, (gw_moment){now_ms, &effects});
    carry_out();
}

static void pass(int64_t time_ms) {
    gw_tracker_tick(tracker, (gw_moment){now_ms += time_ms, &effects});
    carry_out();
}

TEST(receivers_get_parts_and_the_id_follows) {
    ask(2);
    assert_string_equal(told[2], "? 0/1 sourceless");
    offer(1, NULL, 2);
    ask(3);
    assert_string_equal(told[2], "? 0/2 from 1 with 3");
    offer(1, A, 2);
    assert_string_equal(told[3], "a 1/2 from 1 with 2");
    offer(1, A, 2);
    assert_int_equal(plans_sent, 0);
    finish(2, A);
    assert_string_equal(told[1], "a 0/1 served 1 of 2");
    assert_string_equal(told[2], "a 0/1 counted");
    assert_string_equal(told[3], "a 0/1 from 1 with 2");
    finish(3, A);
    assert_string_equal(told[1], "a 0/0 served 2 of 2 over; closed");
    assert_string_equal(told[3], "a 0/0 counted over; closed");
    offer(4, B, 1);
    assert_string_equal(told[4], "b 0/0");
}

TEST(the_ring_closes_over_a_lost_member) {
    offer(1, A, 9);
    for (gw_peer peer = 2; peer <= 10; peer++)
        ask(peer);
    assert_string_equal(told[2], "a 0/9 from 1 with 10 8");
    assert_string_equal(told[6], "a 4/9 from 1 with 5 3");
    lose(5);
    assert_string_equal(told[6], "a 3/8 from 1 with 4 2");
}

TEST(one_who_came_unexpected_is_waited_for_until_it_is_lost) {
    offer(1, A, 1);
    ask(2);
    ask(3);
    finish(2, A);
    assert_string_equal(told[1], "a 0/1 served 1 of 1");
    lose(3);
    assert_string_equal(told[1], "a 0/0 served 1 of 1 over; closed");
}

TEST(a_copy_counts_once_and_stays_counted) {
    offer(1, A, 2);
    finish(2, A);
    lose(2);
    SAY(3, .is_whole = true, .id = A, .copy_id = 102);
    assert_string_equal(told[1], "a 0/0 served 1 of 2");
}

TEST(a_further_source_serves_once_it_is_known_to_have_the_same) {
    offer(1, A, 1);
    ask(2);
    offer(3, NULL, 1);
    offer(4, NULL, 7);
    assert_string_equal(told[2], "a 0/1 from 1");
    offer(3, A, 1);
    offer(4, B, 7);
    assert_string_equal(told[2], "a 0/1 from 1 3");
    assert_contains(told[4], "closed: other content is being shared as m (aaaaaaaaaaaa at h:1,");
    finish(2, A);
    assert_string_equal(told[3], "a 0/0 served 1 of 1 over; closed");
}

TEST(finished_receivers_serve_those_who_come_later) {
    offer(1, A, 9);
    for (gw_peer peer = 2; peer <= 4; peer++)
        finish(peer, A);
    ask(5);
    assert_string_equal(told[5], "a 0/1 from 1 2 with 4 3");
    lose(1);
    assert_string_equal(told[5], "a 0/1 from 2 with 4 3 sourceless");
}

TEST(copies_of_earlier_content_do_not_count_for_the_next) {
    offer(1, A, 2);
    finish(2, A);
    lose(2);
    ask(3);
    lose(1);
    offer(4, NULL, 2);
    assert_string_equal(told[4], "? 0/1");
    offer(4, B, 2);
    finish(3, B);
    assert_string_equal(told[4], "b 0/0 served 1 of 2");
}

TEST(a_copy_of_other_content_does_not_count_while_the_source_is_hashing) {
    offer(1, NULL, 1);
    finish(2, B);
    assert_string_equal(told[1], "? 0/0");
    offer(1, A, 1);
    assert_string_equal(told[1], "a 0/0");
    assert_contains(told[2], "closed: other content");
}

TEST(the_sources_that_are_there_say_how_many_are_waited_for) {
    offer(1, A, 9);
    finish(2, A);
    offer(3, A, 2);
    assert_string_equal(told[3], "a 0/0 served 1 of 9");
    lose(1);
    assert_string_equal(told[3], "a 0/0 served 1 of 2");
    lose(3);
    finish(4, A);
    assert_string_equal(told[2], "a 0/0 sourceless counted over; closed");
}

TEST(after_a_restart_nobody_is_let_go_before_all_could_return) {
    SAY(2, .is_whole = true, .id = A, .copy_id = 102, .is_returning = true, .receivers = 2);
    SAY(1, .is_source = true, .is_whole = true, .id = A, .is_returning = true, .receivers = 2,
        .served = (uint64_t[]){7}, .n_served = 1);
    pass(900);
    assert_string_equal(told[1], "a 0/0 served 2 of 2");
    assert_string_equal(told[2], "a 0/0");
    SAY(3, .id = A, .is_returning = true, .receivers = 2);
    pass(1000);
    assert_string_equal(told[2], "a 0/1 counted");
    finish(3, A);
    assert_string_equal(told[1], "a 0/0 served 3 of 2 over; closed");
}

TEST(a_source_that_changes_ends_the_transfer_unless_another_has_it_all) {
    Gw__Fault fault = gw_fault_from_error(&(gw_error){GW_INVALID, "w changed"});
    offer(1, A, 2);
    offer(2, A, 2);
    ask(3);
    SAY(1, .is_source = true, .fault = &fault);
    assert_string_equal(told[3], "a 0/1 from 2");
    SAY(2, .is_source = true, .fault = &fault);
    assert_string_equal(told[3], "a 0/1 from 2; closed: the source at h:2: w changed");
}

TEST(a_large_transfer_is_planned_once_a_tick) {
    offer(1, A, 99);
    for (gw_peer peer = 2; peer < MEMBER_LIMIT; peer++)
        ask(peer);
    assert_int_equal(plans_sent, 0);
    pass(100);
    assert_int_equal(plans_sent, 79);
    assert_string_equal(told[79], "a 77/78 from 1 with 78 70");
    pass(100);
    assert_int_equal(plans_sent, 0);
}

TEST(a_bad_standing_is_refused_and_troubles_nobody) {
    offer(1, A, 1);
    SAY(2, .name = "");
    SAY(3, .address = "no port");
    SAY(4, .id = "../x");
    assert_contains(told[2], "closed: its name or its address is empty");
    assert_contains(told[3], "no port");
    assert_contains(told[4], "closed: '../x' is not the id");
    assert_string_equal(told[1], "a 0/0");
}
