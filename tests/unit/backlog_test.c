/* A follower's backlog, driven event by event. It has fetched step 0. */
#include "worker/runtime/backlog.h"

#include <string.h>

#include "common/base/random.h"
#include "tests/support/check.h"
#include "tests/support/plans.h"

enum {
    CHUNKS = 6,
    STEP_BYTES = CHUNKS * CHUNK_BYTES,
    DIGEST = 5 /* of each result */
};

static gw_backlog backlog;
static uint64_t generation, committed, chain;
static int64_t now_ms;

static void pass_time(int64_t time_ms) {
    gw_backlog_set_time(&backlog, now_ms += time_ms);
}

static void plan(void) {
    Gw__Plan next = small_plan();
    Gw__PlannedServer server = GW__PLANNED_SERVER__INIT;
    next.servers = (Gw__PlannedServer *[]){&server, &server};
    next.generation = ++generation;
    next.step = committed + 1;
    next.chain = chain;
    gw_backlog_take_plan(&backlog, &next);
}

static void begin(uint64_t free_bytes) {
    gw_backlog_free(&backlog);
    committed = chain = 0;
    gw_backlog_begin(&backlog, &(Gw__Order){.number = 9}, free_bytes);
    plan();
}

/* Every byte of a result is its generation. */
static void result(uint64_t of_generation, uint64_t step, uint32_t chunk, uint64_t digest) {
    uint8_t bytes[CHUNK_BYTES];
    gw_piece payload = {memset(bytes, (int)of_generation, sizeof bytes), sizeof bytes};
    gw_backlog_take_result(&backlog, chunk % 2,
                           &(Gw__Result){.generation = of_generation, .step = step, .chunk = chunk},
                           gw_reader_of(&payload), digest);
}

static void results(uint64_t step, uint32_t count) {
    for (uint32_t chunk = 0; chunk < count; chunk++)
        result(generation, step, chunk, DIGEST);
}

static void commit(void) {
    chain = gw_random(chain, (uint64_t)CHUNKS * DIGEST);
    gw_backlog_take_commit(
        &backlog, &(Gw__Commit){.generation = generation, .step = ++committed, .chain = chain});
}

static void run_steps(uint32_t count, int64_t step_ms) {
    while (count-- > 0) {
        pass_time(step_ms);
        results(committed + 1, CHUNKS);
        commit();
    }
}

static const gw_replay *next(void) {
    const Gw__Commit *unused;
    return gw_backlog_next(&backlog, &unused);
}

TEST(a_step_is_replayed_once_it_has_its_commit_and_all_its_results) {
    begin(GW_GIB);
    results(1, CHUNKS);
    assert_null(next());
    commit();
    results(2, CHUNKS - 1);
    commit();
    assert_int_equal(next()->step.number, 1);
    assert_null(next());
    assert_true(gw_backlog_has_work(&backlog));

    plan();
    assert_true(gw_backlog_needs_plan(&backlog, generation - 1));
    result(generation - 1, 2, CHUNKS - 1, DIGEST);
    assert_false(gw_backlog_needs_plan(&backlog, generation - 1));
    assert_int_equal(next()->step.number, 2);
}

TEST(the_results_of_a_step_that_was_called_off_are_never_replayed) {
    begin(GW_GIB);
    results(1, CHUNKS - 1);
    plan();
    result(generation - 1, 1, CHUNKS - 1, DIGEST);
    run_steps(1, 10);
    uint8_t expected[STEP_BYTES];
    memset(expected, (int)generation, sizeof expected);
    assert_memory_equal(next()->results, expected, sizeof expected);
}

TEST(results_that_differ_from_the_committed_ones_end_the_following) {
    begin(GW_GIB);
    run_steps(1, 10);
    result(generation, 2, CHUNKS - 1, DIGEST + 1);
    run_steps(1, 10);
    assert_contains(backlog.fault.message, "other results for step 2");
    assert_int_equal(next()->step.number, 1);
    assert_null(next());
    assert_false(gw_backlog_has_work(&backlog));
}

TEST(a_follower_gives_up_when_results_are_late_or_fill_half_its_memory) {
    begin(GW_GIB);
    run_steps(1, 1000);
    pass_time(1000);
    commit();
    pass_time(5000 + 3 * 1000);
    assert_int_equal(backlog.fault.status, GW_OK);
    pass_time(1);
    assert_int_equal(backlog.fault.status, GW_TIMEOUT);

    begin(2UL * 10 * STEP_BYTES);
    run_steps(10, 10);
    assert_int_equal(backlog.fault.status, GW_OK);
    run_steps(1, 10);
    assert_contains(backlog.fault.message, "10 steps behind");
}

TEST(a_lost_server_matters_only_if_a_committed_step_lacks_its_results) {
    begin(GW_GIB);
    run_steps(1, 10);
    results(2, 3);
    gw_backlog_stream_ended(&backlog, generation, 1, &(gw_error){GW_UNREACHABLE, "it died"});
    assert_int_equal(backlog.fault.status, GW_OK);
    commit();
    assert_int_equal(backlog.fault.status, GW_UNREACHABLE);
    assert_contains(backlog.fault.message, "it died");
}

TEST(a_follower_is_near_when_the_rest_takes_half_a_step) {
    Gw__Following news;
    begin(GW_GIB);
    run_steps(6, 2000);
    for (int left = 6; left > 2; left--, pass_time(400)) {
        assert_non_null(next());
        assert_false(gw_backlog_take_news(&backlog, &news));
    }
    assert_non_null(next());
    assert_true(gw_backlog_take_news(&backlog, &news));
    assert_int_equal(news.remaining_ms, 400); /* beside the replay that has just begun */
    assert_false(gw_backlog_take_news(&backlog, &news));
}

TEST(the_replica_gets_half_the_bytes_of_the_results_or_an_eighth_of_the_time) {
    begin(GW_GIB);
    run_steps(2, 1000);
    int unlimited = 0;
    for (int look = 0; look < 80; look++) {
        uint64_t limit = gw_backlog_pull_limit(&backlog);
        unlimited += limit == UINT64_MAX;
        assert_true(limit == UINT64_MAX || limit == 3UL * STEP_BYTES / 2);
    }
    assert_int_equal(unlimited, 10);
    commit();
    assert_int_equal(gw_backlog_pull_limit(&backlog), 0);
    gw_backlog_free(&backlog);
}

/* The replica is three times a step's results, and there is room for six steps. */
TEST(the_replica_comes_faster_when_there_is_little_room_for_results) {
    begin(12UL * STEP_BYTES);
    run_steps(2, 1000);
    assert_int_equal(gw_backlog_pull_limit(&backlog), UINT64_MAX);
    assert_int_equal(gw_backlog_pull_limit(&backlog), 3UL * STEP_BYTES);
    gw_backlog_free(&backlog);
}
