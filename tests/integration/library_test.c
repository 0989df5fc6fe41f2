/* The public library, against a real coordinator and servers that run in this process. Pushing
 * never waits, so one thread can play both ranks up to the commit. */
#include <gradwire/gradwire.h>

#include "common/base/numbers.h"
#include "common/base/thread.h"
#include "tests/support/check.h"
#include "tests/support/services.h"

enum {
    LARGE = 300001,
    SMALL = 3
};

static const gw_tensor manifest[] = {{"large", GW_FLOAT32, 1, {LARGE}},
                                     {"empty", GW_FLOAT32, 2, {0, 5}},
                                     {"small", GW_FLOAT32, 1, {SMALL}}};

typedef struct rank {
    gw_exchange_options options;
    gw_exchange *exchange;
    const gw_outcome *outcome;
    gw_error fault;
    float large[LARGE], small[SMALL], large_average[LARGE], small_average[SMALL];
} rank;

static rank ranks[2];
static gw_address_text address;

int set_up(void **state) {
    address = gw_services_start();
    return 0;
}

int tear_down(void **state) {
    for (int i = 0; i < 2; i++)
        gw_exchange_close(ranks[i].exchange);
    gw_services_stop();
    memset(ranks, 0, sizeof ranks);
    return 0;
}

static void on_both(void *(*run)(void *)) {
    gw_thread other = {0};
    assert_ok(gw_thread_start(&other, "rank", run, &ranks[1], &error));
    run(&ranks[0]);
    gw_thread_join(&other);
}

static void *open_rank(void *context) {
    rank *r = context;
    gw_exchange_open(&r->options, manifest, GW_COUNT(manifest), &r->exchange, &r->fault);
    return NULL;
}

static void *commit_rank(void *context) {
    rank *r = context;
    gw_exchange_commit(r->exchange, &r->outcome, &r->fault);
    return NULL;
}

static void expect_no_fault(void) {
    assert_string_equal(ranks[0].fault.message, "");
    assert_string_equal(ranks[1].fault.message, "");
}

/* Rank 0 has weight 1 and rank 1 weight 3; their values make every mean exact in bf16. */
static void begin_step(void) {
    for (uint32_t i = 0; i < 2; i++) {
        const gw_step *step;
        assert_ok(gw_exchange_next(ranks[i].exchange, &step, &error));
        assert_true(step->slot_count == 1 && step->slots[0] == i && step->job_slots == 2);
        assert_ok(gw_exchange_begin(ranks[i].exchange, i, 1 + 2 * i, &error));
        for (size_t at = 0; at < LARGE; at++)
            ranks[i].large[at] = (float)(at % 31) + 4 * (float)i;
        ranks[i].small[0] = 8;
    }
}

static void open_both(const char *codec, uint64_t timeout_ms) {
    for (uint32_t i = 0; i < 2; i++)
        ranks[i].options = (gw_exchange_options){sizeof(gw_exchange_options),
                                                 address.text,
                                                 "job",
                                                 i,
                                                 2,
                                                 codec,
                                                 .bucket_bytes = 256 * GW_KIB,
                                                 .timeout_ms = timeout_ms};
    on_both(open_rank);
    expect_no_fault();
    for (int i = 0; i < 2; i++) {
        assert_ok(gw_exchange_bind(ranks[i].exchange, 0, ranks[i].large_average, &error));
        assert_ok(gw_exchange_bind(ranks[i].exchange, 2, ranks[i].small_average, &error));
    }
    begin_step();
}

static gw_handle push(int i, size_t tensor) {
    gw_handle handle;
    assert_ok(gw_exchange_push(ranks[i].exchange, tensor, tensor ? ranks[i].small : ranks[i].large,
                               &handle, &error));
    return handle;
}

static void expect_large_mean(const float *average) {
    for (size_t at = 0; at < LARGE; at++)
        assert_near(average[at], (double)(at % 31) + 3, 0);
}

TEST(tensors_pushed_in_any_order_are_averaged_by_weight_and_a_missing_one_is_zeros) {
    open_both("bf16", 0);
    push(0, 0);
    push(0, 2);
    push(1, 0);
    assert_ok(gw_exchange_set_loss(ranks[0].exchange, 0, 6, &error));
    assert_ok(gw_exchange_set_loss(ranks[1].exchange, 1, 2, &error));
    on_both(commit_rank);
    expect_no_fault();
    for (int i = 0; i < 2; i++) {
        expect_large_mean(ranks[i].large_average);
        assert_near(ranks[i].small_average[0], 2, 0);
        assert_near(ranks[i].outcome->loss, 3, 0);
    }
    const gw_statistics *statistics = gw_exchange_statistics(ranks[0].exchange);
    assert_int_equal(statistics->bytes_raw, 4 * (LARGE + SMALL));
    assert_int_equal(statistics->bytes_sent, 2 * (LARGE + 1 + SMALL + 1));
    assert_int_equal(statistics->bucket_count, 5);
}

TEST(an_average_arrives_before_the_flush_and_may_replace_its_gradient) {
    open_both("none", 0);
    for (int step = 0; step < 20; step++) {
        assert_ok(gw_exchange_bind(ranks[0].exchange, 0, ranks[0].large, &error));
        push(0, 2);
        gw_handle handle = push(0, 0);
        assert_fails(gw_handle_wait(ranks[0].exchange, handle, 1, &error), GW_TIMEOUT,
                     "still waiting for");
        push(1, 0);
        push(1, 2);
        assert_ok(gw_handle_wait(ranks[0].exchange, handle, -1, &error));
        expect_large_mean(ranks[0].large);
        on_both(commit_rank);
        expect_no_fault();
        begin_step();
        assert_int_equal(gw_handle_test(ranks[0].exchange, handle), GW_HANDLE_FAILED);
    }
}

TEST(a_cancelled_push_counts_as_zeros) {
    open_both("none", 0);
    gw_handle handle = push(1, 2); /* its bucket also waits for the large tensor */
    push(0, 2);
    assert_true(gw_handle_cancel(ranks[1].exchange, handle));
    assert_ok(gw_handle_wait(ranks[1].exchange, handle, -1, &error));
    on_both(commit_rank);
    assert_near(ranks[1].small_average[0], 2, 0);
}

TEST(an_infinity_flags_the_step_for_every_rank_and_the_next_is_clean) {
    open_both("fp16", 0);
    ranks[1].small[0] = 1e6F; /* finite until it is encoded */
    push(1, 2);
    on_both(commit_rank);
    for (int i = 0; i < 2; i++)
        assert_true(!ranks[i].outcome->finite && ranks[i].outcome->non_finite_slot == 1 &&
                    ranks[i].outcome->non_finite_tensor == 2);
    begin_step();
    push(1, 2);
    on_both(commit_rank);
    assert_true(ranks[0].outcome->finite);
    assert_near(ranks[0].small_average[0], 6, 0);
}

TEST(a_rank_that_never_sends_is_named_to_all_after_the_timeout) {
    open_both("int8", 1000);
    gw_handle handle = push(0, 0);
    assert_fails(gw_exchange_commit(ranks[0].exchange, NULL, &error), GW_TIMEOUT,
                 "slot 1 from rank 1");
    assert_int_equal(gw_handle_test(ranks[0].exchange, handle), GW_HANDLE_FAILED);
    commit_rank(&ranks[1]);
    assert_string_equal(ranks[1].fault.message, error.message);
}

TEST(a_rank_that_leaves_in_mid_step_is_named) {
    open_both("none", 0);
    push(1, 2);
    push(1, 0);
    gw_exchange_close(ranks[1].exchange);
    ranks[1].exchange = NULL;
    assert_fails(gw_exchange_commit(ranks[0].exchange, NULL, &error), GW_FAILED,
                 "rank 1 (127.0.0.1): it left in the middle of a step");
}

static void finish_step(void) {
    on_both(commit_rank);
    expect_no_fault();
}

static void expect_next_step_to_fail(gw_exchange *exchange, const char *words) {
    const gw_step *step;
    gw_status status = gw_exchange_next(exchange, &step, &error);
    if (status == GW_OK)
        status = gw_exchange_begin(exchange, step->slots[0], 1, &error);
    if (status == GW_OK)
        status = gw_exchange_commit(exchange, NULL, &error);
    assert_int_equal(status, GW_FAILED);
    assert_contains(error.message, words);
}

TEST(a_rank_that_leaves_between_steps_is_named_to_one_that_wants_another) {
    open_both("none", 0);
    finish_step();
    gw_exchange_close(ranks[1].exchange);
    ranks[1].exchange = NULL;
    expect_next_step_to_fail(ranks[0].exchange, "rank 1 (127.0.0.1) left after step 1");
}

TEST(a_rank_that_aborts_gives_the_others_its_reason) {
    open_both("none", 0);
    finish_step();
    gw_exchange_abort(ranks[1].exchange, "the disk is full");
    ranks[1].exchange = NULL;
    expect_next_step_to_fail(ranks[0].exchange,
                             "rank 1 (127.0.0.1): it left after step 1: the disk is full");
}

TEST(bad_options_are_refused_at_once) {
    gw_exchange *exchange;
    gw_exchange_options good = {sizeof good, address.text, "job", 0, 1},
                        bad[] = {good, good, good, good, good};
    bad[0].size = 0;
    bad[1].codec = "zip";
    bad[2].rank = 1;
    bad[3].job = NULL;
    bad[4].bucket_bytes = 1;
    static const char *const reasons[] = {"GW_EXCHANGE_OPTIONS_INIT", "not a codec",
                                          "rank 1 does not fit", "not a name", "out of range"};
    for (size_t i = 0; i < GW_COUNT(bad); i++)
        assert_fails(gw_exchange_open(&bad[i], manifest, 1, &exchange, &error), GW_INVALID,
                     reasons[i]);
    assert_fails(gw_exchange_open(&good, manifest, 0, &exchange, &error), GW_INVALID, "manifest");
    assert_fails(
        gw_exchange_open(&good, &(gw_tensor){"odd", (gw_element_type)99}, 1, &exchange, &error),
        GW_INVALID, "odd has an unknown type");
}

TEST(an_exact_tensor_is_spared_the_codec) {
    static const gw_tensor mixed[] = {{"rough", GW_FLOAT32, 1, {2}},
                                      {"exact", GW_FLOAT32_EXACT, 1, {2}},
                                      {"rough too", GW_FLOAT32, 1, {2}}};
    gw_exchange_options options = {sizeof options, address.text, "job", 0, 1, "bf16"};
    float values[3][2] = {{257, 1}, {257, 1}, {1, 257}}; /* bf16 has 8 bits of precision */
    const gw_step *step;
    assert_ok(gw_exchange_open(&options, mixed, 3, &ranks[0].exchange, &error));
    assert_ok(gw_exchange_next(ranks[0].exchange, &step, &error));
    assert_ok(gw_exchange_begin(ranks[0].exchange, 0, 1, &error));
    for (size_t i = 0; i < 3; i++) {
        assert_ok(gw_exchange_bind(ranks[0].exchange, i, values[i], &error));
        assert_ok(gw_exchange_push(ranks[0].exchange, i, values[i], NULL, &error));
    }
    assert_ok(gw_exchange_commit(ranks[0].exchange, NULL, &error));
    assert_memory_equal(values, ((float[3][2]){{256, 1}, {257, 1}, {1, 256}}), sizeof values);
}

static void *open_rank_with_types(void *context) {
    static const gw_tensor typed[2][2] = {{{"a", GW_BFLOAT16, 1, {3}}, {"b", GW_FLOAT16, 1, {3}}},
                                          {{"a", GW_FLOAT32, 1, {3}}, {"b", GW_FLOAT32, 1, {3}}}};
    rank *r = context;
    r->options =
        (gw_exchange_options){sizeof r->options, address.text, "job", (uint32_t)(r - ranks), 2};
    gw_exchange_open(&r->options, typed[r - ranks], 2, &r->exchange, &r->fault);
    return NULL;
}

TEST(a_rank_with_sixteen_bit_tensors_gets_the_rounded_averages_of_one_with_fp32) {
    /* 1, 1 and -2; 1, 1 and 65504; and a guard after each */
    uint16_t bf16[4] = {0x3f80, 0x3f80, 0xc000, 7}, fp16[4] = {0x3c00, 0x3c00, 0x7bff, 7};
    float a[3] = {1 + 0x1p-6F, 1 + 0x1p-7F, 2}, b[3] = {1 + 0x1p-9F, 5, 131072};
    on_both(open_rank_with_types);
    expect_no_fault();
    begin_step();
    assert_ok(gw_exchange_push_many(
        ranks[0].exchange, (gw_push_entry[]){{0, bf16, bf16}, {1, fp16, fp16}}, 2, &error));
    assert_ok(gw_exchange_push_many(ranks[1].exchange, (gw_push_entry[]){{0, a, a}, {1, b, b}}, 2,
                                    &error));
    finish_step();
    assert_memory_equal(a, ((float[]){1 + 0x3p-8F, 1 + 0x3p-9F, 1}), sizeof a);
    assert_memory_equal(bf16, ((uint16_t[]){0x3f82, 0x3f81, 0x3f80, 7}), sizeof bf16);
    assert_memory_equal(b, ((float[]){1 + 0x3p-11F, 4, 114680}), sizeof b);
    assert_memory_equal(fp16, ((uint16_t[]){0x3c02, 0x4400, 0x7c00, 7}), sizeof fp16);
    assert_true(ranks[0].outcome->finite && ranks[1].outcome->finite);
}

TEST(a_push_of_many_tensors_stops_at_the_first_that_fails) {
    float elsewhere[SMALL] = {0};
    open_both("none", 0);
    rank *r = &ranks[0];
    gw_push_entry entries[] = {{2, r->small, r->small}, {2, NULL, elsewhere}, {0, r->large}, {3}};
    assert_fails(gw_exchange_push_many(r->exchange, entries, 3, &error), GW_INVALID,
                 "tensor small: it was already pushed");
    assert_fails(gw_exchange_push_many(r->exchange, &entries[3], 1, &error), GW_INVALID,
                 "there is no tensor 3");
    push(0, 0);
    push(1, 0);
    finish_step();
    expect_large_mean(r->large_average);
    assert_true(r->small[0] == 2 && elsewhere[0] == 0);
}

static bool is_third_time(void *times) {
    return ++*(int *)times >= 3;
}

TEST(a_wait_ends_when_the_program_says_so) {
    int times = 0;
    gw_exchange *exchange;
    gw_exchange_options options = {
        sizeof options, address.text, "job", 0, 2, .should_stop = is_third_time, .context = &times};
    assert_fails(gw_exchange_open(&options, manifest, 1, &exchange, &error), GW_FAILED,
                 "interrupted");
    assert_int_equal(times, 3);
}
