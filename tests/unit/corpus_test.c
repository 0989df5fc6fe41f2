/* What real processes cannot show cheaply; tests/integration/test_data.py has the formats. */
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/text.h"
#include "tests/support/check.h"
#include "worker/data/corpus.h"
#include "worker/data/shards.h"
#include "worker/data/token_digest.h"
#include "worker/data/verifier.h"

static char directory[64];

int set_up(void **state) {
    snprintf(directory, sizeof directory, "/tmp/gradwire [corpus] *XXXXXX");
    return !mkdtemp(directory) || chdir(directory) != 0;
}

int tear_down(void **state) {
    gw_directory_remove(directory);
    return chdir("/");
}

static void put(const char *name, uint64_t offset, const void *bytes, size_t size) {
    gw_path parent;
    gw_path_parent(&parent, name);
    assert_ok(gw_directory_create(parent.text, &error));
    int file = open(name, O_WRONLY | O_CREAT, 0666);
    assert_int_equal(pwrite(file, bytes, size, (off_t)offset), size);
    close(file);
}

/* The names with spaces between them, or the fault. */
static const char *found(const char *path, const char *validation) {
    static char names[256];
    gw_file_set files = {0}, held_out = {0};
    if (validation)
        assert_ok(gw_shards_find(validation, NULL, &held_out, &error));
    gw_status status = gw_shards_find(path, &held_out, &files, &error);
    names[0] = '\0';
    for (size_t i = 0; i < files.count; i++)
        gw_append(names, sizeof names, "%s%s", i ? " " : "", files.names[i]);
    gw_file_set_free(&files);
    gw_file_set_free(&held_out);
    return status == GW_OK ? names : error.message;
}

static gw_status open_corpus(gw_corpus *corpus, gw_corpus_request request, uint64_t *digest) {
    gw_file_set files = {0};
    assert_ok(gw_shards_find(request.path, NULL, &files, &error));
    request.files = &files;
    request.context = 3;
    gw_status status = gw_corpus_open(corpus, &request, digest, &error);
    gw_file_set_free(&files);
    return status;
}

TEST(paths_stand_for_files_in_the_order_of_their_bytes) {
    static const char *const names[] = {"d/a2.t",    "d/a10.t",  "d/B.t",       "d/a/x.t",
                                        "d/a/b/y.t", "d/a[2].t", "d/ReadMe.md", "d/.git/z.t",
                                        "d/.a3.t",   "e/1.npy",  "e/1.npy.tmp", "f/info.json"};
    for (size_t i = 0; i < GW_COUNT(names); i++)
        put(names[i], 0, "x", 1);
    assert_string_equal(found("d/", NULL), "B.t a/b/y.t a/x.t a10.t a2.t a[2].t");
    assert_string_equal(found("d/*.t", NULL), "B.t a10.t a2.t a[2].t");
    assert_string_equal(found("d/a[2].t", NULL), "a[2].t");
    assert_string_equal(found("d/a[12].t", NULL), "a2.t");
    assert_string_equal(found("d/**/[B-y].t", NULL), "B.t a/b/y.t a/x.t");
    assert_string_equal(found("?/./a", NULL), "d/a/b/y.t d/a/x.t");
    assert_string_equal(found("d/.git/*", NULL), "z.t");
    assert_string_equal(found("f/info.json", NULL), "info.json");
    assert_string_equal(found("d", "e/../d/a*"), "B.t");
    assert_string_equal(found("d/a", "d/a"), "b/y.t x.t");
    assert_contains(found("e", NULL), "more than one kind, such as 1.npy and 1.npy.tmp");
    assert_contains(found("f", NULL), "f holds no file of data");
    assert_contains(found("g/*.t", NULL), "g/*.t matches no file of data");
    assert_int_equal(symlink("..", "d/a/up"), 0);
    assert_contains(found("d", NULL), "is a link to a directory that it lies in");
}

TEST(a_name_whose_accents_are_encoded_another_way_is_pointed_out) {
    put("donne\u0301es/caf\u00e9.txt", 0, "x", 1);
    assert_contains(found("donn\u00e9es/caf\u00e9.txt", NULL), "but it has donne\u0301es,");
    assert_contains(found("donne\u0301es/cafe\u0301.txt", NULL), "but it has caf\u00e9.txt,");
}

TEST(a_shard_that_cannot_be_read_as_the_others_is_never_left_out) {
    gw_corpus corpus;
    gw_corpus_request request = {"*.bin", .format = GW_TOKENS_DETECT, .to = 1, .vocab = 256};
    put("1.bin", 0, (uint32_t[258]){20240520, 1, 4}, 258 * sizeof(uint32_t));
    put("2.bin", 0, "Not Found", 9);
    assert_fails(open_corpus(&corpus, request, &(uint64_t){0}), GW_INVALID,
                 "2.bin is in the format text, but 1.bin is in llmc");
    assert_int_equal(mkfifo("0.bin", 0666), 0);
    assert_fails(open_corpus(&corpus, request, &(uint64_t){0}), GW_INVALID, "not a regular file");
    assert_int_equal(symlink("nowhere", "-.bin"), 0);
    assert_fails(open_corpus(&corpus, request, &(uint64_t){0}), GW_INVALID, "could not open");
}

TEST(a_shard_that_was_not_kept_open_must_stay_as_it_was) {
    gw_corpus corpus;
    uint32_t tokens[4];
    for (uint8_t i = 0; i < 100; i++) {
        char name[8];
        snprintf(name, sizeof name, "%02u", i);
        put(name, 0, &i, 1);
    }
    assert_ok(
        open_corpus(&corpus, (gw_corpus_request){".", .to = 1, .vocab = 100}, &(uint64_t){0}));
    assert_ok(gw_corpus_read(&corpus, 32, tokens, &error));
    assert_memory_equal(tokens, ((uint32_t[]){96, 97, 98, 99}), sizeof tokens);
    assert_int_equal(truncate("99", 0), 0);
    assert_fails(gw_corpus_read(&corpus, 32, tokens, &error), GW_INVALID, "99 has become shorter");
    put("98", 1, "x", 1);
    assert_fails(gw_corpus_read(&corpus, 32, tokens, &error), GW_INVALID, "98 has become longer");
    gw_corpus_close(&corpus);
}

/* Checkpoints hold these digests. They were worked out with Python's hashlib, from docs/data.md. */
TEST(the_digest_is_that_of_the_training_and_validation_tokens) {
    static uint8_t narrow[40000];
    static uint32_t wide[40000];
    for (uint32_t i = 0; i < 40000; i++)
        wide[i] = narrow[i] = (uint8_t)(i * 7 % 251);
    put("text", 0, narrow, sizeof narrow);
    put("u32/a", 0, wide, 17001 * sizeof *wide);
    put("u32/b", 0, wide + 17001, (40000 - 17001) * sizeof *wide);
    for (int is_wide = 0; is_wide < 2; is_wide++) {
        gw_corpus corpus;
        uint64_t digest = 0;
        gw_corpus_request request = {is_wide ? "u32" : "text",
                                     .format = is_wide ? GW_TOKENS_U32 : GW_TOKENS_TEXT, .to = 0.75,
                                     .vocab = 256};
        assert_ok(open_corpus(&corpus, request, &digest));
        gw_corpus_close(&corpus);
        assert_int_equal(digest, 0xbfb3bd722def083f);
        request.from = 0.75;
        request.to = 1;
        assert_ok(open_corpus(&corpus, request, &digest));
        gw_corpus_close(&corpus);
        assert_int_equal(digest, 0x657e4b524b261332);
    }
}

TEST(a_file_of_over_four_billion_tokens_is_sampled_and_checked_as_it_is_read) {
    const uint64_t count = (1ULL << 32) + (1 << 20), block_2000 = 2098168248;
    const uint64_t marks[] = {0, (1ULL << 31) + 5, count - 1, block_2000, block_2000 - 1};
    for (size_t i = 0; i < GW_COUNT(marks); i++) /* the rest is a hole, and takes no space */
        put("big", 2 * marks[i], &(uint16_t){(uint16_t)(i + 1)}, 2);
    gw_corpus corpus;
    uint64_t digest = 0;
    uint32_t tokens[4];
    gw_corpus_request request = {"big", .format = GW_TOKENS_U16, .to = 1, .vocab = 5};
    assert_ok(open_corpus(&corpus, request, &digest));
    assert_int_equal(digest, 0x2ecb5d33e215cb65);
    assert_int_equal(corpus.window_count, (count - 1) / 3);
    assert_ok(gw_corpus_read(&corpus, marks[1] / 3, tokens, &error));
    assert_int_equal(tokens[marks[1] % 3], 2);
    put("big", 2 * (count - 3), &(uint16_t){4}, 2);
    assert_fails(gw_corpus_read(&corpus, 0, tokens, &error), GW_INVALID, "big was modified");
    gw_corpus_close(&corpus);
    assert_ok(open_corpus(&corpus, request, NULL));
    assert_ok(gw_corpus_read(&corpus, corpus.window_count - 1, tokens, &error));
    assert_memory_equal(tokens, ((uint32_t[]){0, 0, 4, 0}), sizeof tokens);
    assert_fails(gw_corpus_read(&corpus, marks[4] / 3, tokens, &error), GW_INVALID,
                 "big has the token 5 at offset 4196336494");
    gw_corpus_close(&corpus);
}

/* Checkpoints hold this digest too. It was worked out with Python's integers, from docs/data.md. */
TEST(the_digest_of_all_tokens_is_the_same_wherever_they_are_cut) {
    static uint32_t tokens[40000];
    static const size_t cuts[] = {0, 1, 255, 256, 257, 17001, 40000};
    for (uint32_t i = 0; i < 40000; i++)
        tokens[i] = i * 7919 % 4194301;
    for (size_t i = 0; i < GW_COUNT(cuts); i++) {
        size_t rest = 40000 - cuts[i];
        uint64_t first = gw_token_digest_add(GW_NO_TOKENS_DIGEST, tokens, cuts[i]);
        uint64_t second = gw_token_digest_add(GW_NO_TOKENS_DIGEST, tokens + cuts[i], rest);
        assert_int_equal(gw_token_digest_join(first, second, rest), 0x18acdea31856b91);
        assert_int_equal(gw_token_digest_add(first, tokens + cuts[i], rest), 0x18acdea31856b91);
    }
}

/* 70 shards, of which the last 6 are not kept open, with a little over 2^26 tokens. */
#define SHARD_TOKENS ((size_t)983040)
#define SHARD_PARTS (SHARD_TOKENS / 16384)

typedef struct verified {
    gw_corpus training, validation;
    gw_verifier verifier;
    size_t parts_read, part_limit;
} verified;

static void put_shards(void) {
    for (uint8_t i = 0; i < 70; i++) {
        char name[16];
        snprintf(name, sizeof name, "shards/%02u", i);
        put(name, SHARD_TOKENS - 1, &i, 1);
    }
}

static gw_status count_part(void *context, gw_error *fault) {
    verified *data = context;
    return ++data->parts_read == data->part_limit ? gw_fail(fault, GW_FAILED, "stopped") : GW_OK;
}

static gw_status verify_shards(verified *data, const char *cache, gw_data_digest known) {
    gw_corpus_close(&data->training);
    data->parts_read = 0;
    assert_ok(
        open_corpus(&data->training, (gw_corpus_request){"shards", .to = 1, .vocab = 256}, NULL));
    gw_verifier_options options = {"job", cache, {known}, count_part, data};
    return gw_verifier_start(&data->verifier, &data->training, &data->validation, &options, &error);
}

TEST(only_shards_that_are_new_to_the_cache_are_read_even_after_an_interruption) {
    static verified data = {.part_limit = 30 * SHARD_PARTS + 5};
    put_shards();
    assert_fails(verify_shards(&data, "cache", (gw_data_digest){0}), GW_FAILED, "stopped");
    data.part_limit = 0;
    assert_ok(verify_shards(&data, "cache", (gw_data_digest){0}));
    assert_int_equal(data.parts_read, 40 * SHARD_PARTS);
    gw_data_digest first = data.verifier.digest;

    put("shards/07", 5, "x", 1);
    assert_ok(verify_shards(&data, "cache", first));
    assert_int_equal(data.parts_read, SHARD_PARTS);
    assert_int_not_equal(data.verifier.digest.tokens, first.tokens);
    put("shards/07", 5, "", 1);
    assert_ok(verify_shards(&data, "cache", first));
    assert_int_equal(data.verifier.digest.tokens, first.tokens);
    gw_corpus_close(&data.training);
}

TEST(a_worker_that_was_told_the_digest_reads_nothing_and_still_notices_a_change) {
    static verified data;
    const uint64_t in_last_shard = 69 * SHARD_TOKENS / 3;
    uint32_t tokens[4];
    put_shards();
    assert_ok(verify_shards(&data, "cache", (gw_data_digest){0}));
    assert_ok(verify_shards(&data, "another cache", data.verifier.digest));
    assert_ok(gw_corpus_read(&data.training, in_last_shard, tokens, &error));
    assert_int_equal(data.parts_read, 0);

    assert_int_equal(chmod("shards/69", 0600), 0);
    assert_ok(gw_corpus_read(&data.training, in_last_shard, tokens, &error));
    put("copy", SHARD_TOKENS - 1, &(uint8_t){69}, 1);
    assert_int_equal(rename("copy", "shards/69"), 0);
    assert_ok(gw_corpus_read(&data.training, in_last_shard, tokens, &error));
    assert_int_equal(data.parts_read, 71 * SHARD_PARTS);

    put("shards/69", 1000, "x", 1);
    for (int i = 0; i < 2; i++)
        assert_fails(gw_corpus_read(&data.training, in_last_shard, tokens, &error), GW_INVALID,
                     "shards/69 has other tokens now");
    gw_corpus_close(&data.training);
}

TEST(tokens_that_begin_as_a_short_signature_does_are_still_tokens) {
    static const uint16_t starts[][4] = {
        {0x8b1f, 8, 300, 301},  {0x0280, 93, 300, 301},  {0x0480, 0x0195, 0, 301},
        {0x5a42, 0x3968, 1, 2}, {0xffff, 0xffff, 16, 0}, {0xfeff, 300, 32, 10},
        {0x5d, 0, 128, 0},      {2, 0, 16, 0},           {40, 0, 0, 0}};
    uint16_t tokens[2000];
    for (size_t i = 0; i < GW_COUNT(starts); i++) {
        for (size_t at = 0; at < GW_COUNT(tokens); at++)
            tokens[at] = at < 4 ? starts[i][at] : (uint16_t)((at - 4) * 7919 + '{');
        gw_token_file_head head = {"t", (uint8_t *)tokens, sizeof tokens, sizeof tokens};
        assert_ok(gw_token_layout_find(&head, GW_TOKENS_U16, 65536, &(gw_token_layout){0}, &error));
    }
    static const char text[] = "PAR1 is a receptor, and ustar is a format.";
    gw_token_file_head head = {"t", (const uint8_t *)text, strlen(text), strlen(text)};
    assert_ok(gw_token_layout_find(&head, GW_TOKENS_DETECT, 256, &(gw_token_layout){0}, &error));
}
