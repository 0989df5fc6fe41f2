/* What the commands cannot reach: artifacts in memory, peers that misbehave, races for a cache, and
 * the overall deadline. The coordinator and every hub run in this process. */
#include <sys/mman.h>
#include <unistd.h>

#include "common/artifact/context.h"
#include "common/artifact/staging.h"
#include "common/artifact/transfer.h"
#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/random.h"
#include "common/wire/digest.h"
#include "server/coordinator/service/coordinator.h"
#include "tests/support/check.h"

enum {
    NODES = 4,
    WEIGHT_BYTES = 5000003
};

static char state_directory[64];
static gw_node_options node;
static gw_coordinator *coordinator;
static gw_loop *loop;
static gw_hub *hubs[NODES];
static gw_transfer *transfers[NODES];
static uint8_t weights[WEIGHT_BYTES];
static const gw_memory_file files[] = {{"weights", {weights, WEIGHT_BYTES}},
                                       {"step", {(const uint8_t *)"12", 2}}};

int set_up(void **state) {
    gw_log_configure("test", GW_LOG_ERROR);
    gw_format(state_directory, sizeof state_directory, P_tmpdir "/gradwire-XXXXXX");
    gw_coordinator_options options = {{"127.0.0.1"}, mkdtemp(state_directory), 5000};
    assert_ok(gw_coordinator_start(&options, &coordinator, &error));
    node = (gw_node_options){options.listen, .connect_timeout_ms = 60000};
    assert_ok(gw_loop_create(&loop, &error));
    for (size_t i = 0; i < NODES; i++) {
        assert_ok(gw_hub_create(loop, &node, &hubs[i], &error));
        assert_ok(gw_hub_listen(hubs[i], &(gw_endpoint){0}, &error));
    }
    assert_ok(gw_loop_start(loop, &error));
    for (size_t i = 0; i < WEIGHT_BYTES; i++)
        weights[i] = (uint8_t)gw_random(1, i);
    return 0;
}

int tear_down(void **state) {
    for (size_t i = 0; i < NODES; i++) {
        gw_transfer_end(transfers[i]);
        transfers[i] = NULL;
    }
    gw_loop_stop(loop);
    for (size_t i = 0; i < NODES; i++)
        gw_hub_stop(hubs[i]);
    gw_loop_destroy(loop);
    for (size_t i = 0; i < NODES; i++)
        gw_hub_destroy(hubs[i]);
    gw_coordinator_stop(coordinator);
    gw_directory_remove(state_directory);
    return 0;
}

static gw_artifact_spec replica(bool is_source) {
    return (gw_artifact_spec){"replica",
                              .is_source = is_source,
                              .files = files,
                              .file_count = GW_COUNT(files),
                              .most_bytes = WEIGHT_BYTES + 2,
                              .is_shared = true,
                              .receivers = 2,
                              .timeouts = GW_TRANSFER_TIMEOUTS_INIT};
}

static void begin(size_t index, gw_artifact_spec spec) {
    assert_ok(gw_transfer_begin(hubs[index], &spec, &transfers[index], &error));
}

static gw_status await(size_t index, gw_artifact_phase goal) {
    return gw_transfer_await(transfers[index], goal, (gw_watcher){0}, NULL, &error);
}

TEST(a_replica_goes_from_memory_to_memory) {
    for (size_t i = 0; i < NODES; i++) {
        begin(i, replica(i < 2));
        assert_ok(await(i, i < 2 ? GW_ARTIFACT_WHOLE : GW_ARTIFACT_WAITING));
    }
    for (size_t i = 2; i < NODES; i++) {
        assert_ok(await(i, GW_ARTIFACT_DONE));
        for (const gw_memory_file *file = files; file < files + GW_COUNT(files); file++) {
            gw_piece got = gw_transfer_file(transfers[i], file->path);
            assert_int_equal(got.size, file->content.size);
            assert_memory_equal(got.bytes, file->content.bytes, got.size);
        }
    }
}

TEST(a_peer_cannot_make_a_receiver_take_more_memory_than_it_expected) {
    gw_artifact_spec spec = replica(false);
    spec.most_bytes = GW_MIB;
    begin(0, replica(true));
    begin(1, spec);
    assert_fails(await(1, GW_ARTIFACT_WHOLE), GW_INVALID, "at most 1 MiB was expected");
}

TEST(content_other_than_the_id_that_was_asked_for_is_refused) {
    gw_artifact_spec spec = replica(false);
    spec.id = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";
    begin(0, replica(true));
    assert_ok(await(0, GW_ARTIFACT_WHOLE));
    begin(1, spec);
    assert_fails(await(1, GW_ARTIFACT_WHOLE), GW_INVALID, "content");
}

TEST(the_time_to_create_many_files_does_not_count_against_the_deadline) {
    static char names[5000][8];
    static gw_memory_file empties[GW_COUNT(names)];
    for (size_t i = 0; i < GW_COUNT(names); i++) {
        gw_format(names[i], sizeof *names, "%zu", i);
        empties[i].path = names[i];
    }
    gw_path target;
    gw_artifact_spec source = replica(true), receiver = replica(false);
    source.files = empties;
    source.file_count = GW_COUNT(empties);
    assert_ok(gw_path_join(&target, state_directory, "target", &error));
    receiver.directory = target.text;
    receiver.timeouts.grace_ms = 1;
    gw_artifact_status whole;
    begin(0, source);
    assert_ok(gw_transfer_await(transfers[0], GW_ARTIFACT_WHOLE, (gw_watcher){0}, &whole, &error));
    receiver.id = whole.id.text;
    assert_ok(
        gw_transfer_run(hubs[1], &receiver, GW_ARTIFACT_WHOLE, (gw_watcher){0}, NULL, &error));
}

/* A puller that asks for pieces as soon as it may, and reads `wanted` of them. */
typedef struct puller {
    gw_stream *stream;
    uint32_t wanted, got;
    bool has_asked, is_done;
} puller;

static void ignore_end(void *context, const gw_error *why) {
}

static void puller_heard(void *context, gw_message *message) {
    puller *self = context;
    self->got += gw_message_reader(message).remaining > GW_MIB;
    gw_message_release(message);
    Gw__PullRequest request = GW__PULL_REQUEST__INIT;
    request.pieces = (uint32_t[]){0, 1, 2, 3, 4, 5, 6, 7};
    request.n_pieces = 8;
    if (!self->has_asked)
        gw_stream_send(self->stream, &request.base, NULL);
    self->has_asked = true;
    self->is_done = self->got == self->wanted;
    gw_stream_pause(self->stream, self->is_done);
}

static void raise_flag(void *flag) {
    *(bool *)flag = true;
}

static void pull(gw_loop *own, puller *self) {
    static const gw_stream_handler handler = {puller_heard, ignore_end};
    gw_address address;
    Gw__PullRequest request = GW__PULL_REQUEST__INIT;
    request.name = "replica";
    assert_ok(gw_address_parse(gw_hub_context(hubs[0])->address.text, &address, &error));
    assert_ok(gw_stream_open(own, (gw_security){0}, &address, GW_METHOD_PULL, GW_NEVER,
                             &self->stream, &error));
    gw_stream_handle(self->stream, &handler, self);
    gw_stream_send(self->stream, &request.base, NULL);
    gw_timer give_up = {raise_flag, &self->is_done};
    gw_loop_schedule(own, &give_up, 15000);
    gw_loop_run(own, &self->is_done);
    gw_loop_unschedule(own, &give_up);
}

TEST(pullers_that_have_stopped_reading_do_not_stop_the_others) {
    size_t size = 512 * GW_MIB; /* the least that has the largest pieces */
    void *zeros = mmap(NULL, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    gw_artifact_spec spec = replica(true);
    spec.files = &(gw_memory_file){"zeros", {zeros, size}};
    spec.file_count = 1;
    begin(0, spec);
    assert_ok(await(0, GW_ARTIFACT_WHOLE));
    gw_loop *own;
    puller pullers[] = {{.wanted = 1}, {.wanted = 1}, {.wanted = 1}, {.wanted = 1},
                        {.wanted = 1}, {.wanted = 1}, {.wanted = 8}};
    size_t served = 0;
    assert_ok(gw_loop_create(&own, &error));
    for (; served < GW_COUNT(pullers); served++) {
        pull(own, &pullers[served]);
        if (pullers[served].got < pullers[served].wanted)
            break;
    }
    gw_loop_destroy(own);
    gw_transfer_end(transfers[0]);
    transfers[0] = NULL;
    munmap(zeros, size);
    assert_int_equal(served, GW_COUNT(pullers));
}

/* As a worker does with a place in a cache that it shares. */
typedef struct filler {
    gw_thread thread;
    gw_staging_request request;
    gw_error outcome;
} filler;

static void *fill(void *context) {
    filler *self = context;
    gw_error *fault = &self->outcome;
    int64_t give_up_ms = gw_now_ms() + 30000;
    do {
        gw_storage storage = GW_STORAGE_INIT;
        self->request.is_busy = false;
        gw_status status = gw_staging_open(&storage, &self->request, fault);
        if (status == GW_OK && storage.staging.text[0])
            status = gw_storage_write(&storage, 0, (const uint8_t *)"abcd", fault);
        fault->status = status ? status : gw_staging_publish(&storage, fault);
        gw_storage_close(&storage);
    } while (self->request.is_busy && gw_now_ms() < give_up_ms);
    return NULL;
}

TEST(those_who_share_a_cache_may_fill_and_repair_it_at_once) {
    gw_listing two = {0};
    gw_path target, victim;
    assert_ok(gw_listing_add(&two, (gw_entry){"a", .size = 2}, &error));
    assert_ok(gw_listing_add(&two, (gw_entry){"b", .size = 2}, &error));
    assert_ok(gw_listing_finish(&two, &error));
    assert_ok(gw_path_join(&target, state_directory, "place", &error));
    assert_ok(gw_path_join(&victim, target.text, "b", &error));
    for (int round = 0; round < 30; round++) {
        filler fillers[4];
        for (filler *each = fillers; each < fillers + GW_COUNT(fillers); each++) {
            *each = (filler){.request = {&two, target.text, .repairs = true}};
            assert_ok(gw_thread_start(&each->thread, "fill", fill, each, &error));
        }
        for (size_t i = 0; i < GW_COUNT(fillers); i++)
            gw_thread_join(&fillers[i].thread);
        for (size_t i = 0; i < GW_COUNT(fillers); i++)
            assert_ok((error = fillers[i].outcome).status);
        gw_mapped_file file;
        assert_ok(gw_file_map(&file, victim.text, &error));
        assert_memory_equal(file.bytes, "cd", 2);
        gw_file_unmap(&file);
        if (round % 2)
            gw_directory_remove(target.text);
        else
            unlink(victim.text);
    }
    gw_listing_free(&two);
}

/* A peer that sends one listing, and then nothing. */
static uint8_t listing[256];
static Gw__Delivery listing_delivery;

static void make_listing(const char *path) {
    Gw__Entry entry = GW__ENTRY__INIT;
    entry.path = (ProtobufCBinaryData){strlen(path), (uint8_t *)path};
    entry.size = 1000;
    Gw__Listing message = GW__LISTING__INIT;
    message.piece_bytes = GW_MIB;
    message.entries = (Gw__Entry *[]){&entry};
    message.n_entries = 1;
    gw__delivery__init(&listing_delivery);
    listing_delivery.kind = GW__DELIVERY_KIND__DELIVERY_KIND_LISTING;
    listing_delivery.payload = (ProtobufCBinaryData){gw__listing__pack(&message, listing), listing};
    listing_delivery.checksum = gw_digest_memory(listing, listing_delivery.payload.len, 0);
}

static void ignore_message(void *context, gw_message *message) {
    gw_message_release(message);
}

static void pull_called(void *context, gw_stream *stream) {
    static const gw_stream_handler handler = {ignore_message, ignore_end};
    gw_stream_handle(stream, &handler, NULL);
    gw_stream_send(stream, &listing_delivery.base, NULL);
}

static gw_status pull_from_fake_peer(gw_transfer_timeouts timeouts) {
    static const gw_method methods[] = {{GW_METHOD_PULL, pull_called, GW_NODES}, {0}};
    gw_node_options fake = {{"127.0.0.1"}};
    gw_listener *listener;
    gw_loop *own;
    gw_hub *hub;
    gw_path target;
    assert_ok(gw_path_join(&target, state_directory, "inside/target", &error));
    assert_ok(gw_loop_create(&own, &error));
    assert_ok(gw_listener_open(own, (gw_security){0}, &fake.coordinator, GW_FLOW_FIXED, methods,
                               NULL, &listener, &error));
    assert_ok(gw_hub_create(own, &fake, &hub, &error));
    assert_ok(gw_loop_start(own, &error));
    gw_artifact_spec spec = {"a", .directory = target.text, .is_at_coordinator = true,
                             .timeouts = timeouts};
    gw_status status =
        gw_transfer_run(hub, &spec, GW_ARTIFACT_WHOLE, (gw_watcher){0}, NULL, &error);
    gw_loop_stop(own);
    gw_hub_stop(hub);
    gw_listener_close(listener);
    gw_loop_destroy(own);
    gw_hub_destroy(hub);
    assert_false(gw_path_exists(target.text));
    return status;
}

TEST(a_manifest_that_leads_out_of_the_target_writes_nothing) {
    gw_path inside;
    make_listing("../escaped");
    assert_fails(pull_from_fake_peer(GW_TRANSFER_TIMEOUTS_INIT), GW_INVALID,
                 "refused: the path '../escaped'");
    assert_ok(gw_path_join(&inside, state_directory, "inside", &error));
    assert_false(gw_path_exists(inside.text));
}

TEST(the_overall_deadline_grows_with_the_size) {
    make_listing("weights");
    assert_fails(pull_from_fake_peer(
                     (gw_transfer_timeouts){.grace_ms = 500, .least_bytes_per_second = 1000}),
                 GW_TIMEOUT, "deadline of 1.5 s");
    assert_contains(error.message, "0 of 1000 bytes here and weights whole up to byte 0; waiting "
                                   "for the coordinator at 127.0.0.1:");
}
