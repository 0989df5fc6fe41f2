/* Which of the results that workers share counts, and for how long it is kept. */
#include "worker/runtime/shared_results.h"

#include "tests/support/check.h"

static gw_shared_results results;

int tear_down(void **state) {
    gw_shared_results_clear(&results);
    return 0;
}

static Gw__SharedResult result_of(uint64_t step, uint64_t key, size_t size) {
    static uint8_t content[16384];
    Gw__SharedResult message = GW__SHARED_RESULT__INIT;
    message.step = step;
    message.key = key;
    message.content = (ProtobufCBinaryData){size, content};
    return message;
}

static void send(Gw__SharedResult message) {
    gw_shared_results_add(&results, (gw_shared_result){&message, .is_own = true}, message.step);
}

static void receive(Gw__SharedResult message, uint64_t present_step) {
    gw_shared_results_add(&results, (gw_shared_result){&message, .is_settled = true}, present_step);
}

static const gw_shared_result *find(Gw__SharedResult wanted) {
    return gw_shared_results_find(&results, &wanted);
}

TEST(the_first_result_from_the_coordinator_replaces_this_workers_own) {
    send(result_of(5, 1, 10));
    assert_false(find(result_of(5, 1, 0))->is_settled);
    receive(result_of(5, 1, 20), 5);
    receive(result_of(5, 1, 10), 5);
    send(result_of(5, 1, 30));
    const gw_shared_result *found = find(result_of(5, 1, 0));
    assert_true(found->is_settled && found->is_own);
    assert_int_equal(found->message->content.len, 20);
}

TEST(a_result_of_another_history_does_not_count) {
    Gw__SharedResult other = result_of(5, 1, 10);
    other.chain = 9;
    receive(other, 5);
    assert_null(find(result_of(5, 1, 0)));
    assert_non_null(find(other));
}

TEST(results_are_kept_until_the_worker_has_passed_their_step) {
    receive(result_of(5, 1, 10), 3);
    receive(result_of(6, 1, 10), 3);
    receive(result_of(4, 1, 10), 6);
    assert_null(find(result_of(4, 1, 0)));
    assert_null(find(result_of(5, 1, 0)));
    assert_non_null(find(result_of(6, 1, 0)));
}

TEST(a_result_that_finds_no_room_is_not_waited_for) {
    for (uint64_t key = 0; key < 1024; key++) {
        assert_true(key > 900 || results.gap_step == 0);
        receive(result_of(7, key, 16384), 7);
    }
    assert_null(find(result_of(7, 1023, 0)));
    assert_int_equal(results.gap_step, 7);
    receive(result_of(8, 1023, 16384), 8);
    assert_non_null(find(result_of(8, 1023, 0)));
}
