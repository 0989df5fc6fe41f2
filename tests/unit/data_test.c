#include <unistd.h>

#include "common/base/thread.h"
#include "tests/support/check.h"
#include "worker/data/loader.h"

enum {
    CONTEXT = 4,
    WINDOWS = 10
};

/* Holds the bytes 1, 2, 3 and so on, so that a token tells where it came from. */
static char path[64];

static gw_status open_corpus(gw_corpus *corpus, uint8_t size, gw_corpus_request request) {
    snprintf(path, sizeof path, "/proc/self/fd/%d", fileno(tmpfile()));
    FILE *file = fopen(path, "w");
    for (int i = 1; i <= size; i++)
        fputc(i, file);
    fclose(file);
    gw_file_set files = {0};
    assert_ok(gw_file_set_of_one(&files, path, &error));
    request.path = path;
    request.files = &files;
    request.context = CONTEXT;
    gw_status status = gw_corpus_open(corpus, &request, &(uint64_t){0}, &error);
    gw_file_set_free(&files);
    return status;
}

static const gw_corpus_request whole = {.to = 1, .vocab = 256};

TEST(windows_overlap_by_one_token_and_stay_within_their_part) {
    gw_corpus corpus;
    uint32_t tokens[CONTEXT + 1];
    assert_ok(open_corpus(&corpus, 40, (gw_corpus_request){.from = 0.75, .to = 1, .vocab = 256}));
    assert_int_equal(corpus.window_count, 2);
    assert_ok(gw_corpus_read(&corpus, 1, tokens, &error));
    assert_memory_equal(tokens, ((uint32_t[]){35, 36, 37, 38, 39}), sizeof tokens);
    assert_int_equal(truncate(path, 36), 0);
    assert_fails(gw_corpus_read(&corpus, 1, tokens, &error), GW_INVALID, "become shorter");
    gw_corpus_close(&corpus);
}

TEST(unusable_data_is_refused_with_the_cause) {
    gw_corpus corpus;
    assert_fails(open_corpus(&corpus, 0, whole), GW_INVALID, "is empty");
    assert_fails(open_corpus(&corpus, 4, whole), GW_INVALID,
                 "it has 4 tokens, and a context of 4 needs 5");
    assert_fails(open_corpus(&corpus, 40, (gw_corpus_request){.to = 1, .vocab = 30}), GW_INVALID,
                 "the byte 30 at offset 29");
}

/* Writes the windows that these slots read in `steps` steps of 5 to `stream`, by sample number. */
static void read_stream(const gw_corpus *corpus, const uint32_t *slots, uint32_t count,
                        uint32_t micro_batch, uint32_t *stream) {
    static const uint32_t slot_starts[] = {0, 2, 4};
    gw_sampler sampler = {corpus,         &(gw_corpus){0}, .seed = 3,
                          .batch = 5,     .last_step = 4,  .micro_batch = micro_batch,
                          .job_slots = 3, .slots = slots,  .slot_count = count,
                          .step = 1};
    uint32_t tokens[2 * (CONTEXT + 1)], done[5][3] = {0};
    gw_batch batch = {.tokens = tokens};
    do {
        assert_ok(gw_sampler_next(&sampler, &batch, &error));
        for (size_t i = 0; i < batch.sequences; i++)
            stream[(batch.step - 1) * 5 + slot_starts[batch.slot] +
                   done[batch.step][batch.slot]++] = 1 + tokens[i * (CONTEXT + 1)] / CONTEXT;
    } while (batch.sequences > 0);
}

TEST(each_epoch_is_another_permutation_whoever_reads_it) {
    gw_corpus corpus;
    uint32_t alone[2 * WINDOWS] = {0}, shared[2 * WINDOWS] = {0}, seen[2] = {0};
    assert_ok(open_corpus(&corpus, WINDOWS * CONTEXT + 2, whole));
    read_stream(&corpus, (uint32_t[]){0, 1, 2}, 3, 2, alone);
    read_stream(&corpus, (uint32_t[]){0, 2}, 2, 1, shared);
    read_stream(&corpus, (uint32_t[]){1}, 1, 2, shared);
    assert_memory_equal(alone, shared, sizeof alone);
    for (int i = 0; i < 2 * WINDOWS; i++)
        seen[i / WINDOWS] |= 1U << alone[i] >> 1;
    assert_true(seen[0] == (1 << WINDOWS) - 1 && seen[1] == seen[0]);
    assert_memory_not_equal(alone, alone + WINDOWS, sizeof alone / 2);
    gw_corpus_close(&corpus);
}

/* Gives batches numbered from 1, each once the test has allowed it. */
typedef struct source {
    gw_monitor monitor;
    uint64_t allowed, given, last;
    bool fails;
} source;

static gw_status give(void *context, gw_batch *batch, gw_error *fault) {
    source *from = context;
    gw_monitor_enter(&from->monitor);
    while (from->given == from->allowed)
        gw_monitor_wait(&from->monitor, INT64_MAX);
    batch->tokens[0] = (uint32_t)++from->given;
    batch->sequences = from->given <= from->last;
    gw_monitor_notify(&from->monitor);
    gw_monitor_leave(&from->monitor);
    return !batch->sequences && from->fails ? gw_fail(fault, GW_FAILED, "the disk broke") : GW_OK;
}

static void allow_and_await(source *from, uint64_t allowed, uint64_t given) {
    gw_monitor_enter(&from->monitor);
    from->allowed = allowed;
    gw_monitor_notify(&from->monitor);
    while (from->given < given)
        gw_monitor_wait(&from->monitor, INT64_MAX);
    gw_monitor_leave(&from->monitor);
}

static gw_loader *load_from(source *from, uint32_t depth) {
    gw_loader *loader;
    gw_monitor_init(&from->monitor);
    assert_ok(gw_loader_create((gw_loader_source){give, from, 1}, depth, &loader, &error));
    return loader;
}

TEST(the_loader_reads_three_ahead_and_can_be_dropped_with_its_queue_full) {
    source from = {.last = 1000};
    gw_loader *loader = load_from(&from, 3);
    const gw_batch *batch;
    assert_int_equal(gw_loader_take(loader, 0, &batch, &error), GW_LOAD_PENDING);
    assert_int_equal(gw_loader_take(loader, 5, &batch, &error), GW_LOAD_PENDING);
    allow_and_await(&from, 1000, 3);
    assert_int_equal(gw_loader_take(loader, 60000, &batch, &error), GW_LOAD_BATCH);
    allow_and_await(&from, 1000, 4);
    assert_int_equal(batch->tokens[0], 1); /* not overwritten while it is held */
    gw_loader_destroy(loader);
    assert_int_equal(from.given, 4);
}

TEST(a_fault_is_told_apart_from_the_end_and_comes_after_the_good_batches) {
    for (uint32_t trial = 0; trial < 4; trial++) {
        source from = {.allowed = 1000, .last = 5, .fails = trial % 2};
        gw_loader *loader = load_from(&from, trial / 2 * 3);
        const gw_batch *batch;
        for (uint32_t number = 1; number <= 5; number++) {
            assert_int_equal(gw_loader_take(loader, 60000, &batch, &error), GW_LOAD_BATCH);
            assert_int_equal(batch->tokens[0], number);
        }
        assert_int_equal(gw_loader_take(loader, 60000, &batch, &error),
                         from.fails ? GW_LOAD_FAILED : GW_LOAD_END);
        if (from.fails)
            assert_string_equal(error.message, "the disk broke");
        gw_loader_destroy(loader);
    }
}
