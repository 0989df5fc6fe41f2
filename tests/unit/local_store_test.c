/* A local checkpoint of format 1 must open in every later release. */
#include "worker/runtime/local_store.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/check.h"

static gw_cache cache;

/* Listing removes what is old, so it gets a copy. */
int set_up(void **state) {
    cache = (gw_cache){{"/tmp/gradwire-local-XXXXXX"}};
    assert_non_null(mkdtemp(cache.directory.text));
    char *fixture = FIXTURES "/local-1/local-checkpoints";
    char *command[] = {"cp", "-R", fixture, cache.directory.text, NULL};
    pid_t copier;
    int outcome = -1;
    assert_int_equal(posix_spawnp(&copier, "cp", NULL, NULL, command, environ), 0);
    waitpid(copier, &outcome, 0);
    return outcome;
}

int tear_down(void **state) {
    gw_directory_remove(cache.directory.text);
    return 0;
}

TEST(a_local_checkpoint_keeps_further_chat_templates) {
    static const gw_memory_file saved[] = {
        {"additional_chat_templates/a.jinja", {(const uint8_t *)"aa", 2}},
        {"additional_chat_templates/b.jinja", {(const uint8_t *)"b", 1}}};
    gw_local_checkpoint local = {.job_id = 1, .step = 2, .process_id = 3, .bytes = 3};
    json_t *empty = json_object();
    gw_checkpoint identity = {.slots = 1, .settings = empty, .model = empty, .digests = empty};
    atomic_bool is_cancelled = false;
    gw_local_files *files;
    assert_ok(gw_local_store_write(&cache, &local, &identity, saved, 2, &is_cancelled, &error));
    assert_ok(gw_local_store_read(&cache, &local, &files, &error));
    assert_memory_equal(gw_local_files_find(files, saved[0].path).bytes, "aa", 2);
    gw_local_files_close(files);
    gw_local_store_remove(&cache, &local);
    json_decref(empty);
}

TEST(a_local_checkpoint_of_format_1_gives_its_position_and_its_files) {
    gw_local_list list;
    gw_local_store_list(&cache, &list);
    assert_int_equal(list.count, 1);
    const gw_local_checkpoint *local = &list.items[0];
    assert_true(local->is_whole);
    assert_int_equal(local->job_id, 0xfedcba9876543210);
    assert_int_equal(local->step, 10);
    assert_int_equal(local->chain, 0x8000000000000001);
    assert_int_equal(local->generation, 3);
    assert_int_equal(local->process_id, 0xabc);

    gw_local_files *files;
    gw_mapped_file original;
    assert_ok(gw_local_store_read(&cache, local, &files, &error));
    assert_ok(gw_file_map(&original, FIXTURES "/state-3/jobs/finished/step-10/model.safetensors",
                          &error));
    gw_piece weights = gw_local_files_find(files, "model.safetensors");
    assert_int_equal(weights.size, original.size);
    assert_memory_equal(weights.bytes, original.bytes, original.size);
    gw_file_unmap(&original);
    gw_local_files_close(files);
}
