#include "common/sum/chunk_sum.h"
#include "tests/support/check.h"
#include "tests/support/plans.h"

static gw_shard *make_shard(uint64_t hold_bytes) {
    Gw__Plan plan = small_plan();
    gw_shard *shard;
    assert_ok(gw_shard_create(&plan, (gw_shard_scope){0}, hold_bytes, &shard, &error));
    return shard;
}

static gw_contribution from_slot(uint32_t slot, uint32_t chunk) {
    return (gw_contribution){.job_id = 7,
                             .generation = 3,
                             .step = 1,
                             .weight = 10 + slot,
                             .chunk = chunk,
                             .slot = slot,
                             .worker = slot % 2,
                             .slot_count = 1,
                             .payload.remaining = CHUNK_BYTES};
}

static gw_offer_outcome offer(gw_shard *shard, gw_contribution *contribution) {
    gw_offer_outcome outcome;
    assert_ok(gw_shard_offer(shard, contribution, &outcome, &error));
    return outcome;
}

TEST(early_contributions_wait_for_their_turn) {
    gw_shard *shard = make_shard(1 << 20);
    gw_contribution slots[] = {from_slot(0, 2), from_slot(1, 2), from_slot(2, 2)};
    assert_null(offer(shard, &slots[2]).due);
    assert_null(offer(shard, &slots[1]).due);
    assert_ptr_equal(offer(shard, &slots[0]).due, &slots[0]);
    assert_ptr_equal(slots[0].next, &slots[1]);
    assert_ptr_equal(slots[1].next, &slots[2]);
    assert_true(slots[0].first && !slots[1].first && !slots[1].last && slots[2].last);
    assert_int_equal(slots[2].total_weight, 10 + 11 + 12);
    gw_shard_destroy(shard);
}

TEST(repeated_and_stale_contributions_are_ignored) {
    gw_shard *shard = make_shard(1 << 20);
    gw_contribution slots[] = {from_slot(0, 0), from_slot(1, 0), from_slot(2, 0)}, again = slots[2];
    offer(shard, &slots[2]);
    assert_true(offer(shard, &again).ignored); /* while it is held */
    offer(shard, &slots[0]);
    again = from_slot(0, 0);
    assert_true(offer(shard, &again).ignored); /* once it is added */
    offer(shard, &slots[1]);
    assert_true(offer(shard, &again).ignored); /* in the next step */
    again.step = 2;
    assert_ptr_equal(offer(shard, &again).due, &again);
    assert_int_equal(again.total_weight, 10);
    gw_shard_destroy(shard);
}

TEST(a_full_hold_stops_the_early_worker_but_never_the_awaited_one) {
    gw_shard *shard = make_shard((uint64_t)2 * CHUNK_BYTES);
    gw_contribution early[] = {from_slot(1, 0), from_slot(1, 2)}, awaited = from_slot(0, 0);
    offer(shard, &early[0]);
    assert_true(gw_shard_has_room_for(shard, 1));
    offer(shard, &early[1]);
    assert_false(gw_shard_has_room_for(shard, 1));
    assert_true(gw_shard_has_room_for(shard, 0));
    offer(shard, &awaited);
    assert_false(gw_shard_added(shard, &awaited));
    assert_true(gw_shard_added(shard, &early[0]));
    assert_true(gw_shard_has_room_for(shard, 1));
    assert_ptr_equal(gw_shard_abandon(shard), &early[1]);
    gw_shard_destroy(shard);
}

TEST(contributions_that_break_the_plan_are_refused) {
    gw_shard *shard = make_shard(1 << 20);
    gw_offer_outcome outcome;
    gw_contribution wrong[] = {from_slot(0, 1), from_slot(0, 99), from_slot(3, 0), from_slot(1, 0),
                               from_slot(0, 0), from_slot(0, 0),  from_slot(0, 0)};
    wrong[3].worker = 0;
    wrong[4].payload.remaining--;
    wrong[5].codec = GW_CODEC_INT8;
    wrong[6].step = 2;
    static const char *const reasons[] = {
        "not this server's", "not this server's", "not this worker's", "not this worker's",
        "1023 bytes",        "codec is none",     "came before"};
    for (size_t i = 0; i < GW_COUNT(wrong); i++)
        assert_fails(gw_shard_offer(shard, &wrong[i], &outcome, &error), GW_INVALID, reasons[i]);
    gw_shard_destroy(shard);
}

/* The mean of three slots that hold one value each in their first place. */
static float mean_of(const float values[3], const uint64_t weights[3], gw_chunk_sum *sum) {
    static float memory[CHUNK_VALUES], payload[CHUNK_VALUES];
    gw_shard *shard = make_shard(0);
    *sum = (gw_chunk_sum){{memory}, (uint8_t *)memory};
    for (uint32_t slot = 0; slot < 3; slot++) {
        gw_piece piece = {(uint8_t *)payload, sizeof payload};
        gw_contribution contribution = from_slot(slot, 0);
        payload[0] = values[slot];
        contribution.weight = weights[slot];
        contribution.payload = gw_reader_of(&piece);
        gw_chunk_sum_add(sum, gw_shard_layout(shard), 0, offer(shard, &contribution).due,
                         &contribution);
    }
    gw_shard_destroy(shard);
    return memory[0];
}

TEST(the_mean_is_weighted_and_a_weight_of_zero_counts_for_nothing) {
    gw_chunk_sum sum;
    assert_near(mean_of((float[]){1, 2, 7}, (uint64_t[]){1, 2, 5}, &sum), 5, 0);
    assert_near(mean_of((float[]){NAN, 3, NAN}, (uint64_t[]){0, 4, 0}, &sum), 3, 0);
    assert_true(sum.is_finite);
    assert_near(mean_of((float[]){1, 2, 3}, (uint64_t[]){0, 0, 0}, &sum), 0, 0);
}

TEST(the_first_slot_that_spoils_a_sum_is_named) {
    gw_chunk_sum sum;
    mean_of((float[]){1, INFINITY, NAN}, (uint64_t[]){1, 1, 1}, &sum);
    assert_false(sum.is_finite);
    assert_int_equal(sum.origin.slot, 1);
    assert_int_equal(sum.origin.tensor, 2);
}
