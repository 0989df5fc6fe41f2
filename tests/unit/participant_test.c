#include "tests/support/check.h"
#include "tests/support/plans.h"
#include "worker/exchange/meter.h"
#include "worker/exchange/participant.h"

static gw_participant p;
static const float gradient[512];

static void start_step(uint64_t worker, uint32_t in_flight) {
    Gw__Plan plan = small_plan();
    plan.in_flight = in_flight;
    assert_ok(gw_participant_init(&p, &plan, worker, &error));
    assert_ok(gw_participant_next(&p, &error));
    assert_ok(gw_participant_begin(&p, p.step.slots[0], 64, &error));
}

static gw_handle push(size_t tensor) {
    gw_handle handle;
    assert_ok(gw_participant_push(&p, tensor, (gw_gradient){gradient}, &handle, &error));
    return handle;
}

typedef struct taken {
    bool any;
    gw_outgoing_chunk outgoing;
    Gw__Contribution header;
    gw_run run;
} taken;

static taken take(uint32_t server) {
    taken t = {0};
    t.any = gw_participant_take(&p, server, &t.outgoing, &t.header, &t.run);
    return t;
}

static Gw__Result result_for(uint32_t chunk) {
    return (Gw__Result){.job_id = 7, .generation = 3, .step = 1, .chunk = chunk};
}

static bool is_wanted(Gw__Result result) {
    bool wanted;
    assert_ok(
        gw_participant_check_result(&p, result.chunk % 2, &result, CHUNK_BYTES, &wanted, &error));
    return wanted;
}

/* Sends the next bucket, and receives its results. */
static void exchange_bucket(void) {
    for (uint32_t server = 0; server < 2; server++) {
        taken t = take(server);
        Gw__Result result = result_for(t.header.chunk);
        gw_participant_sent(&p, 1, &t.outgoing);
        assert_true(is_wanted(result));
        gw_participant_take_result(&p, result.chunk);
        gw_participant_stored(&p, &result, 100 + result.chunk);
    }
}

TEST(the_bucket_that_was_whole_first_leaves_first) {
    start_step(WORKER_B, 3);
    assert_false(take(0).any);
    push(0);
    push(2);
    assert_int_equal(take(0).header.chunk, 4);
    assert_int_equal(take(0).header.chunk, 0);
    assert_false(take(0).any);
    taken second_half = take(1);
    assert_ptr_equal(second_half.run.values, gradient + 256);
    assert_true(second_half.header.slot == 1 && second_half.header.weight == 64);
    gw_participant_free(&p);
}

TEST(buckets_in_flight_are_bounded_and_a_slow_server_holds_up_no_other_within_the_bound) {
    start_step(WORKER_B, 2);
    assert_ok(gw_participant_flush(&p, NULL, &error));
    taken fast[] = {take(0), take(0)};
    gw_participant_sent(&p, 1, &fast[0].outgoing);
    gw_participant_sent(&p, 1, &fast[1].outgoing);
    assert_true(fast[1].any);
    assert_false(take(0).any);
    taken slow = take(1);
    gw_participant_sent(&p, 1, &slow.outgoing);
    assert_int_equal(take(0).header.chunk, 4);
    gw_participant_free(&p);
}

TEST(a_stream_carries_one_slot_whole_before_the_next_without_waiting_for_results) {
    start_step(WORKER_A, 1024);
    gw_handle flush;
    assert_ok(gw_participant_flush(&p, &flush, &error));
    assert_ok(gw_participant_begin(&p, 2, 64, &error));
    push(2);
    for (int chunk = 0; chunk < 6; chunk++) {
        assert_int_not_equal(gw_participant_test(&p, flush), GW_HANDLE_DONE);
        taken t = take((uint32_t)chunk % 2);
        assert_int_equal(t.header.slot, 0);
        assert_null(t.run.values); /* what was not pushed counts as zeros */
        assert_false(is_wanted(result_for(t.header.chunk)));
        gw_participant_sent(&p, 1, &t.outgoing);
    }
    assert_int_equal(gw_participant_test(&p, flush), GW_HANDLE_DONE);
    assert_int_equal(take(0).header.slot, 2);
    gw_participant_free(&p);
}

TEST(a_handle_goes_from_queued_to_done_and_can_be_cancelled_only_while_queued) {
    start_step(WORKER_B, 1);
    gw_handle first = push(2), second = push(1), third = push(0);
    assert_int_equal(gw_participant_test(&p, first), GW_HANDLE_QUEUED);
    exchange_bucket();
    assert_int_equal(gw_participant_test(&p, first), GW_HANDLE_DONE);
    assert_true(gw_participant_cancel(&p, second));
    assert_int_equal(gw_participant_test(&p, second), GW_HANDLE_CANCELLED);
    for (uint32_t server = 0; server < 2; server++) {
        taken t = take(server);
        assert_true(t.any && !t.run.values);
        gw_participant_sent(&p, 1, &t.outgoing);
    }
    take(0);
    assert_int_equal(gw_participant_test(&p, third), GW_HANDLE_IN_PROGRESS);
    assert_false(gw_participant_cancel(&p, third));
    assert_int_equal(gw_participant_test(&p, (gw_handle){{9, 0}}), GW_HANDLE_FAILED);
    gw_participant_free(&p);
}

TEST(the_report_waits_for_every_result_and_only_its_own_commit_ends_the_step) {
    start_step(WORKER_B, 1);
    Gw__Report report;
    Gw__Commit commit = {.job_id = 7, .generation = 3, .step = 1, .loss = 2.5};
    assert_ok(gw_participant_ask_commit(&p, &error));
    for (int bucket = 0; bucket < 3; bucket++) {
        assert_false(gw_participant_take_report(&p, &report));
        assert_false(gw_participant_committed(&p, &commit));
        exchange_bucket();
    }
    assert_true(gw_participant_take_report(&p, &report));
    assert_int_equal(report.digest, 100 + 101 + 102 + 103 + 104 + 105);
    assert_false(gw_participant_take_report(&p, &report));
    assert_false(
        gw_participant_committed(&p, &(Gw__Commit){.job_id = 7, .generation = 2, .step = 1}));
    assert_true(gw_participant_committed(&p, &commit));
    assert_true(p.outcome.finite && p.outcome.loss == 2.5);
    gw_participant_free(&p);
}

TEST(stale_and_repeated_results_are_ignored_and_malformed_ones_refused) {
    start_step(WORKER_B, 1);
    push(2);
    take(0);
    Gw__Result result = result_for(0), old_plan = result;
    old_plan.generation--;
    assert_false(is_wanted(old_plan));
    bool wanted;
    assert_fails(gw_participant_check_result(&p, 0, &result, 4, &wanted, &error), GW_FAILED,
                 "does not fit");
    assert_true(is_wanted(result));
    gw_participant_take_result(&p, result.chunk);
    gw_participant_stored(&p, &result, 0);
    assert_false(is_wanted(result));
    gw_participant_free(&p);
}

TEST(calls_out_of_order_say_what_is_missing) {
    start_step(WORKER_A, 1);
    push(1);
    assert_fails(gw_participant_push(&p, 1, (gw_gradient){gradient}, NULL, &error), GW_INVALID,
                 "already pushed");
    assert_fails(gw_participant_begin(&p, 2, 1, &error), GW_INVALID, "slot 0 is still open");
    assert_fails(gw_participant_ask_commit(&p, &error), GW_INVALID, "slot 2 has not been begun");
    assert_fails(gw_participant_next(&p, &error), GW_INVALID, "step 1 has not been committed");
    assert_ok(gw_participant_flush(&p, NULL, &error));
    assert_fails(gw_participant_push(&p, 0, (gw_gradient){gradient}, NULL, &error), GW_INVALID,
                 "no slot is open");
    assert_fails(gw_participant_begin(&p, 1, 1, &error), GW_INVALID, "not the next");
    gw_participant_free(&p);
}

TEST(communication_is_hidden_until_the_caller_waits) {
    gw_meter meter = {0};
    gw_chunk chunk = {.values = 1000, .bytes = 2000};
    assert_ok(gw_meter_begin_plan(&meter, 1, &error));
    gw_meter_leaving(&meter, &chunk, true, 1000000);
    gw_meter_sent(&meter, chunk.bytes);
    gw_meter_left(&meter, true, 2000000);
    gw_meter_waiting(&meter, true, 4000000);
    gw_meter_result(&meter, &chunk, true, 4500000);
    gw_meter_waiting(&meter, false, 5000000);
    const gw_statistics *statistics = gw_meter_read(&meter, 9000000);
    assert_near(statistics->hidden_share, 0.75, 1e-12);
    assert_near(statistics->bucket_seconds[0], 3.5, 1e-12);
    assert_near(statistics->bytes_per_second, 500, 1e-9);
    assert_int_equal(statistics->bytes_raw, 4000);
    gw_meter_free(&meter);
}
