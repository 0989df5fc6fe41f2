/* Receivers' pickers on a virtual clock, joined as the tracker joins them. Each node sends one
 * piece at a time, in the order in which it was asked, so time is counted in the pieces that a link
 * takes. */
#include "common/artifact/picker.h"

#include "tests/support/check.h"

enum {
    RECEIVERS = 8,
    SOURCE = RECEIVERS,
    PIECES = 512,
    PIECE_US = 8000,
    STEP_US = 1000,
    LINKS = 3 /* two peers, and the source */
};

typedef struct order {
    uint32_t receiver, link, piece;
} order;

typedef struct node {
    gw_picker picker;
    uint32_t held, sent;
    int64_t piece_us, busy_us;
    order orders[4 * PIECES];
    size_t served, placed;
} node;

static node nodes[RECEIVERS + 1];

static uint32_t sender_of(uint32_t receiver, uint32_t link) {
    return link == 2 ? SOURCE : (receiver + RECEIVERS - (link ? 3 : 1)) % RECEIVERS;
}

int set_up(void **state) {
    memset(nodes, 0, sizeof nodes);
    nodes[SOURCE].piece_us = PIECE_US;
    for (uint32_t i = 0; i < RECEIVERS; i++) {
        gw_picker *picker = &nodes[i].picker;
        nodes[i].piece_us = PIECE_US;
        assert_ok(gw_picker_init(picker, PIECES, GW_MIB, i, &error));
        gw_picker_assign(picker, i, RECEIVERS, 0);
        for (uint32_t link = 0; link < LINKS; link++)
            gw_picker_open(picker, link, link == 2);
        for (uint32_t piece = 0; piece < PIECES; piece++) {
            gw_picker_mark(picker, true, 0);
            gw_picker_offer(picker, 2, piece, true);
        }
    }
    return 0;
}

int tear_down(void **state) {
    for (uint32_t i = 0; i < RECEIVERS; i++)
        gw_picker_free(&nodes[i].picker);
    return 0;
}

static void serve(node *sender, int64_t now_us) {
    if (sender->served == sender->placed || (sender->busy_us += STEP_US) < sender->piece_us)
        return;
    order next = sender->orders[sender->served++ % GW_COUNT(sender->orders)];
    sender->busy_us = 0;
    sender->sent++;
    gw_arrival arrival =
        gw_picker_arrived(&nodes[next.receiver].picker, next.link, next.piece, now_us);
    assert_int_not_equal(arrival, GW_ARRIVAL_UNASKED);
    nodes[next.receiver].held += arrival == GW_ARRIVAL_WANTED;
    for (uint32_t i = 0; i < RECEIVERS * LINKS; i++)
        if (sender_of(i / LINKS, i % LINKS) == next.receiver)
            gw_picker_offer(&nodes[i / LINKS].picker, i % LINKS, next.piece, true);
}

/* Returns the time until all have everything, in copies. */
static double run(void) {
    for (int64_t now_us = 0; now_us < 20L * PIECES * PIECE_US; now_us += STEP_US) {
        uint32_t held = 0, piece;
        for (uint32_t i = 0; i < RECEIVERS * LINKS; i++) {
            node *sender = &nodes[sender_of(i / LINKS, i % LINKS)];
            while (gw_picker_next(&nodes[i / LINKS].picker, i % LINKS, now_us, &piece))
                sender->orders[sender->placed++ % GW_COUNT(sender->orders)] =
                    (order){i / LINKS, i % LINKS, piece};
        }
        for (uint32_t i = 0; i <= RECEIVERS; i++) {
            serve(&nodes[i], now_us);
            held += nodes[i].held;
        }
        if (held == RECEIVERS * PIECES)
            return (double)now_us / PIECES / PIECE_US;
    }
    FAIL("the transfer never ended");
}

TEST(each_piece_leaves_the_source_once_and_all_arrive_in_the_time_of_one_copy) {
    assert_near(run(), 1.05, 0.05);
    assert_int_equal(nodes[SOURCE].sent, PIECES);
}

/* Without the rules, the first would take over 12 copies, and the second for ever. */
TEST(a_peer_that_sends_slowly_or_not_at_all_is_routed_around) {
    static const int64_t times_us[] = {100L * PIECE_US, INT64_MAX};
    for (size_t i = 0; i < GW_COUNT(times_us); i++) {
        tear_down(state);
        set_up(state);
        nodes[3].piece_us = times_us[i];
        assert_near(run(), 1.4, 0.4);
        assert_in_range(nodes[SOURCE].sent, PIECES, 1.5 * PIECES);
    }
}

TEST(what_a_closed_link_owed_is_asked_of_another) {
    gw_picker *picker = &nodes[0].picker;
    uint32_t piece;
    for (uint32_t link = 0; link < 2; link++)
        gw_picker_offer(picker, link, 5, true);
    assert_true(gw_picker_next(picker, 0, 0, &piece));
    assert_false(gw_picker_next(picker, 1, 0, &piece));
    gw_picker_close(picker, 0);
    assert_true(gw_picker_next(picker, 1, 0, &piece));
    assert_int_equal(piece, 5);
}

TEST(the_window_grows_to_fill_a_link_with_a_long_delay) {
    enum {
        DELAY_PIECES = 5
    };
    gw_picker *picker = &nodes[0].picker;
    gw_picker_assign(picker, 0, 1, 0);
    int64_t arrivals_us[PIECES] = {0}, last_us = 0;
    for (uint32_t asked = 0, arrived = 0, piece; arrived < PIECES; arrived++) {
        int64_t now_us = arrived ? arrivals_us[arrived - 1] : 0;
        while (gw_picker_next(picker, 2, now_us, &piece))
            last_us = arrivals_us[asked++] =
                GW_MAX(last_us, now_us + (int64_t)DELAY_PIECES * PIECE_US) + PIECE_US;
        assert_in_range(arrived, 0, asked - 1);
        gw_picker_arrived(picker, 2, arrived, arrivals_us[arrived]);
    }
    assert_near((double)last_us / PIECES / PIECE_US, 1.05, 0.05);
}

TEST(a_budget_too_small_to_share_leaves_each_link_one_piece) {
    gw_picker *picker = &nodes[0].picker;
    uint32_t piece;
    picker->in_flight_bytes = GW_MIB;
    assert_true(gw_picker_next(picker, 2, 0, &piece));
    assert_false(gw_picker_next(picker, 2, 0, &piece));
}
