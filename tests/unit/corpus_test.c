/* What real processes cannot show cheaply; tests/integration/test_data.py has the formats. */
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/text.h"
#include "tests/support/check.h"
#include "worker/data/corpus.h"
#include "worker/data/shards.h"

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
    assert_fails(gw_corpus_read(&corpus, 32, tokens, &error), GW_FAILED, "99 has become shorter");
    put("98", 1, "x", 1);
    assert_fails(gw_corpus_read(&corpus, 32, tokens, &error), GW_FAILED, "98 has become longer");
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
    assert_ok(gw_corpus_read(&corpus, corpus.window_count - 1, tokens, &error));
    assert_memory_equal(tokens, ((uint32_t[]){0, 0, 4, 0}), sizeof tokens);
    assert_fails(gw_corpus_read(&corpus, marks[4] / 3, tokens, &error), GW_INVALID,
                 "big has the token 5 at offset 4196336494");
    gw_corpus_close(&corpus);
}
