/* Shared memory and helper threads, for the streams that carry payloads. */
#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/rpc/listener.h"
#include "common/rpc/note.h"
#include "common/wire/protocol.h"
#include "tests/support/check.h"

#define MEMFD "/memfd:gradwire-payloads"

/* Counts this process's mappings of regions: all, or those that hold `address`. */
static unsigned count_mappings(const void *address) {
    FILE *maps = fopen("/proc/self/maps", "re");
    unsigned count = 0;
    for (char line[512], *rest; fgets(line, sizeof line, maps);) {
        uintptr_t start = strtoull(line, &rest, 16), end = strtoull(rest + 1, NULL, 16);
        count += strstr(line, MEMFD) &&
                 (!address || (start <= (uintptr_t)address && (uintptr_t)address < end));
    }
    fclose(maps);
    return count;
}

TEST(cells_are_claimed_by_first_fit_and_freed_by_the_peer) {
    gw_region *sender, *receiver;
    gw_region_offer offer;
    assert_ok(gw_region_create(&sender, &offer, &error));
    assert_false(gw_region_is_shared(sender));
    assert_ok(gw_region_open(&offer, &receiver, &error));
    assert_true(gw_region_is_shared(sender));
    assert_int_equal(fcntl((int)offer.descriptor, F_GETFD), -1);

    gw_region_span first, second, third;
    gw_piece found;
    assert_non_null(gw_region_claim(sender, GW_REGION_CELL_BYTES + 1, &first));
    *gw_region_claim(sender, 1, &second) = 'x';
    *gw_region_claim(receiver, 3 * GW_REGION_CELL_BYTES, &third) = 'y';
    assert_true(first.first_cell == 0 && second.first_cell == 2 && third.first_cell == 0);
    assert_ok(gw_region_find(receiver, second, &found, &error));
    assert_true(found.size == 1 && found.bytes[0] == 'x');
    assert_ok(gw_region_find(sender, third, &found, &error));
    assert_int_equal(found.bytes[0], 'y');

    gw_region_free(receiver, first);
    assert_non_null(gw_region_claim(sender, 3 * GW_REGION_CELL_BYTES, &third));
    assert_int_equal(third.first_cell, 3);
    assert_non_null(gw_region_claim(sender, 2 * GW_REGION_CELL_BYTES, &first));
    assert_int_equal(first.first_cell, 0);
    assert_null(gw_region_claim(sender, (GW_REGION_CELLS - 5) * GW_REGION_CELL_BYTES, &first));
    assert_non_null(gw_region_claim(sender, (GW_REGION_CELLS - 6) * GW_REGION_CELL_BYTES, &first));
    gw_region_release(sender);
    gw_region_release(receiver);
    assert_int_equal(count_mappings(NULL), 0);
}

TEST(an_offer_must_name_a_sealed_region_with_its_token) {
    gw_region *created, *opened;
    gw_region_offer offer;
    struct stat facts;
    int pipe_ends[2];
    assert_ok(gw_region_create(&created, &offer, &error));
    assert_int_equal(fstat((int)offer.descriptor, &facts), 0);
    assert_int_equal(facts.st_mode & 0777, 0600);
    gw_region_offer wrong = offer;
    wrong.token[15] ^= 1;
    assert_fails(gw_region_open(&wrong, &opened, &error), GW_INVALID, "another token");

    wrong = offer;
    assert_int_equal(pipe(pipe_ends), 0);
    wrong.descriptor = (uint32_t)pipe_ends[0];
    assert_fails(gw_region_open(&wrong, &opened, &error), GW_INVALID, "not Gradwire's");
    close(pipe_ends[0]);
    close(pipe_ends[1]);
    assert_fails(gw_region_open(&wrong, &opened, &error), GW_UNREACHABLE, "could not find");

    for (int is_sealed = 0; is_sealed < 2; is_sealed++) {
        int copy = memfd_create("gradwire-payloads", MFD_ALLOW_SEALING);
        assert_int_equal(write(copy, offer.token, sizeof offer.token), sizeof offer.token);
        assert_int_equal(is_sealed
                             ? fcntl(copy, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)
                             : ftruncate(copy, facts.st_size),
                         0);
        wrong.descriptor = (uint32_t)copy;
        assert_fails(gw_region_open(&wrong, &opened, &error), GW_INVALID, "not sealed at the");
        close(copy);
    }
    assert_false(gw_region_is_shared(created));
    gw_region_release(created);
}

TEST(even_root_does_not_open_the_region_of_another_user) {
    gw_region *created, *opened;
    gw_region_offer offer;
    assert_ok(gw_region_create(&created, &offer, &error));
    bool is_given_away = geteuid() == 0 && fchown((int)offer.descriptor, 65534, 65534) == 0;
    if (is_given_away)
        assert_fails(gw_region_open(&offer, &opened, &error), GW_INVALID, "another user");
    gw_region_release(created);
    if (!is_given_away)
        skip();
}

TEST(a_payload_outlives_a_sender_that_is_killed) {
    struct {
        gw_region_offer offer;
        gw_region_span span;
    } told;
    int pipe_ends[2];
    assert_int_equal(pipe(pipe_ends), 0);
    pid_t child = fork();
    if (child == 0) {
        gw_region *region;
        if (gw_region_create(&region, &told.offer, &error) != GW_OK)
            _exit(1);
        memset(gw_region_claim(region, GW_MIB, &told.span), 7, GW_MIB / 2);
        if (write(pipe_ends[1], &told, sizeof told) > 0)
            pause();
        _exit(1);
    }
    close(pipe_ends[1]);
    assert_int_equal(read(pipe_ends[0], &told, sizeof told), sizeof told);
    close(pipe_ends[0]);
    gw_region *region, *late;
    gw_status status = gw_region_open(&told.offer, &region, &error);
    kill(child, SIGKILL);
    waitpid(child, NULL, 0);
    assert_ok(status);
    gw_piece found;
    assert_ok(gw_region_find(region, told.span, &found, &error));
    assert_true(found.bytes[0] == 7 && found.bytes[GW_MIB - 1] == 0);
    gw_region_free(region, told.span);
    gw_region_release(region);
    assert_fails(gw_region_open(&told.offer, &late, &error), GW_UNREACHABLE, "could not find");
}

/* One end of a call. Both are on one loop, which the test runs. */
typedef struct end {
    gw_stream *stream; /* NULL once it has ended */
    gw_error ending;
    gw_message *held[64];
    size_t count;
} end;

static struct ends {
    gw_loop *loop;
    gw_listener *listener;
    end client, server;
    uint32_t server_threads;
    bool has_news;
    gw_loan loans[64];
    size_t lent, returned;
} ends;

static uint8_t pattern[5 * GW_MIB];

static void received(void *context, gw_message *message) {
    end *self = context;
    self->held[self->count++] = message;
    ends.has_news = true;
}

static void ended(void *context, const gw_error *why) {
    end *self = context;
    self->stream = NULL;
    self->ending = *why;
    ends.has_news = true;
}

static void returned(void *context) {
    ends.returned++;
    ends.has_news = true;
}

/* With no threads, an end is not marked, and so stands for a stock gRPC program. */
static void begin(end *self, uint32_t threads) {
    static const gw_stream_handler handler = {received, ended};
    if (threads > 0)
        gw_stream_carry_payloads(self->stream, threads);
    gw_stream_handle(self->stream, &handler, self);
}

static void called(void *context, gw_stream *stream) {
    ends.server.stream = stream;
    begin(&ends.server, ends.server_threads);
}

#define AWAIT(condition)                                                                           \
    for (; !(condition); gw_loop_run(ends.loop, &ends.has_news))                                   \
    ends.has_news = false

static void dial(uint32_t client_threads, uint32_t server_threads) {
    static const gw_method methods[] = {{"/test/Carry", called, GW_NODES}, {0}};
    gw_address address = {"127.0.0.1"};
    ends = (struct ends){.server_threads = server_threads};
    for (size_t i = 0; i < sizeof pattern; i++)
        pattern[i] = (uint8_t)(i % 251);
    assert_ok(gw_loop_create(&ends.loop, &error));
    assert_ok(gw_listener_open(ends.loop, (gw_security){0}, &address, GW_FLOW_FIXED, methods, NULL,
                               &ends.listener, &error));
    assert_ok(gw_stream_open(ends.loop, (gw_security){0}, &address, methods->path, GW_NEVER,
                             &ends.client.stream, &error));
    begin(&ends.client, client_threads);
}

/* The payload is the pattern from `offset` on, and the header says so. */
static void send_part(const end *from, uint32_t offset, size_t bytes) {
    Gw__Result header = GW__RESULT__INIT;
    header.chunk = offset;
    header.step = bytes;
    gw_loan *loan = &ends.loans[ends.lent++];
    loan->returned.run = returned;
    gw_loan_begin(loan, ends.loop, (gw_piece){pattern + offset, bytes});
    gw_stream_send(from->stream, &header.base, loan);
    gw_loan_end(loan);
}

/* Checks a message of send_part, and says whether its payload lies in shared memory. */
static bool is_shared(const gw_message *message, size_t offset) {
    gw_reader payload;
    gw_arena arena;
    gw_arena_init(&arena);
    const Gw__Result *header =
        gw_unpack(gw_message_reader(message), &gw__result__descriptor, &arena, &payload, &error);
    assert_true(header && header->chunk == offset && header->step == payload.remaining);
    gw_arena_clear(&arena);
    bool is_mapped = count_mappings(gw_reader_peek(&payload).bytes) > 0;
    for (gw_piece piece; (piece = gw_reader_peek(&payload)).size > 0; offset += piece.size) {
        assert_int_equal(memcmp(piece.bytes, pattern + offset, piece.size), 0);
        gw_reader_take(&payload, NULL, piece.size);
    }
    return is_mapped;
}

static bool passes_shared(const end *from, end *to, size_t bytes) {
    size_t index = to->count;
    send_part(from, (uint32_t)index, bytes);
    AWAIT(to->count > index);
    return is_shared(to->held[index], index);
}

/* After a message each way, the ends have agreed on whatever they will. */
static void connect_ends(uint32_t client_threads, uint32_t server_threads) {
    dial(client_threads, server_threads);
    assert_false(passes_shared(&ends.client, &ends.server, GW_MIB));
    assert_false(passes_shared(&ends.server, &ends.client, 1));
}

static void release_held(end *self) {
    while (self->count > 0)
        gw_message_release(self->held[--self->count]);
}

static void hang_up(void) {
    release_held(&ends.client);
    release_held(&ends.server);
    gw_listener_close(ends.listener);
    gw_loop_destroy(ends.loop);
    assert_int_equal(ends.returned, ends.lent);
    assert_int_equal(count_mappings(NULL), 0);
}

TEST(large_payloads_pass_through_shared_memory_both_ways) {
    for (uint32_t threads = 1; threads <= 4; threads += 3) {
        connect_ends(threads, threads);
        assert_true(passes_shared(&ends.client, &ends.server, 4 * GW_MIB + 100001));
        assert_true(passes_shared(&ends.server, &ends.client, 8 * GW_KIB));
        assert_false(passes_shared(&ends.client, &ends.server, 100));
        AWAIT(ends.returned == ends.lent);
        hang_up();
    }
}

TEST(a_full_region_falls_back_to_the_messages_and_keeps_their_order) {
    connect_ends(4, 4);
    release_held(&ends.server);
    for (uint32_t i = 0; i < 20; i++)
        send_part(&ends.client, i, GW_MIB);
    AWAIT(ends.server.count == 20);
    for (uint32_t i = 0; i < 20; i++)
        assert_int_equal(is_shared(ends.server.held[i], i), i < 16);
    release_held(&ends.server);
    assert_true(passes_shared(&ends.client, &ends.server, GW_MIB));
    hang_up();
}

static void assert_nothing_is_shared(void) {
    assert_false(passes_shared(&ends.client, &ends.server, GW_MIB));
    assert_false(passes_shared(&ends.server, &ends.client, GW_MIB));
    assert_int_equal(count_mappings(NULL), 0);
    hang_up();
}

TEST(an_end_that_knows_nothing_of_sharing_gets_whole_messages) {
    connect_ends(0, 4);
    assert_nothing_is_shared();
    connect_ends(4, 0);
    assert_nothing_is_shared();
}

TEST(the_environment_turns_sharing_off_at_either_end) {
    for (int is_at_client = 0; is_at_client < 2; is_at_client++) {
        setenv("GRADWIRE_SHARED_MEMORY", is_at_client ? "0" : "1", 1);
        dial(1, 1);
        setenv("GRADWIRE_SHARED_MEMORY", is_at_client ? "1" : "0", 1);
        assert_false(passes_shared(&ends.client, &ends.server, 1));
        assert_false(passes_shared(&ends.server, &ends.client, 1));
        unsetenv("GRADWIRE_SHARED_MEMORY");
        assert_nothing_is_shared();
    }
}

TEST(a_message_can_be_read_after_its_sender_gave_up_midway) {
    connect_ends(4, 4);
    assert_true(passes_shared(&ends.client, &ends.server, GW_MIB));
    for (uint32_t i = 2; i < 10; i++)
        send_part(&ends.client, i, GW_MIB);
    gw_stream_abort(ends.client.stream);
    AWAIT(!ends.server.stream && ends.returned == ends.lent);
    for (uint32_t i = 1; i < ends.server.count; i++)
        assert_true(is_shared(ends.server.held[i], i));
    hang_up();
}

static void send_note(const end *from, gw_note note) {
    gw_stream_send_packed(from->stream, (gw_piece){(const uint8_t *)&note, sizeof note});
}

static gw_note note_of_this_place(void) {
    gw_note note = gw_note_of(GW_NOTE_PLACE);
    struct stat network;
    int file = open("/proc/sys/kernel/random/boot_id", O_RDONLY);
    assert_int_equal(read(file, note.place.boot_id, 36), 36);
    close(file);
    assert_int_equal(stat("/proc/self/ns/net", &network), 0);
    note.place.namespace_device = (uint32_t)network.st_dev;
    note.place.namespace_inode = (uint32_t)network.st_ino;
    return note;
}

TEST(a_client_of_another_boot_or_network_namespace_is_offered_nothing) {
    for (int is_other_boot = 0; is_other_boot < 2; is_other_boot++) {
        gw_note note = note_of_this_place();
        if (is_other_boot)
            note.place.boot_id[35] ^= 1;
        else
            note.place.namespace_inode++;
        dial(0, 1);
        send_note(&ends.client, note);
        AWAIT(ends.server.count == 1);
        assert_nothing_is_shared();
    }
}

TEST(a_span_out_of_bounds_or_without_a_region_ends_the_stream) {
    static const gw_region_span spans[] = {{0, 1}, /* before the region is opened */
                                           {GW_REGION_CELLS, 0},
                                           {GW_REGION_CELLS - 1, GW_REGION_CELL_BYTES + 1},
                                           {UINT32_MAX, 2 * GW_REGION_CELL_BYTES},
                                           {0, UINT32_MAX}};
    for (size_t i = 0; i < GW_COUNT(spans); i++) {
        gw_note note;
        gw_region *region = NULL;
        dial(0, 1);
        send_note(&ends.client, note_of_this_place());
        AWAIT(ends.client.count == 1);
        gw_reader offer = gw_message_reader(ends.client.held[0]);
        gw_reader_take(&offer, &note, sizeof note);
        if (i > 0)
            assert_ok(gw_region_open(&note.offer, &region, &error));
        note.kind = GW_NOTE_SPAN;
        note.span = spans[i];
        send_note(&ends.client, note);
        send_part(&ends.client, 0, 1);
        AWAIT(!ends.server.stream && !ends.client.stream);
        assert_int_equal(ends.server.count, 1);
        assert_contains(ends.server.ending.message, i > 0 ? "outside" : "is not shared");
        gw_region_release(region);
        hang_up();
    }
}

TEST(a_client_that_cannot_open_the_offer_carries_on_without_it) {
    gw_note note = gw_note_of(GW_NOTE_OFFER);
    gw_region *region;
    dial(1, 0);
    assert_false(passes_shared(&ends.client, &ends.server, 1));
    assert_ok(gw_region_create(&region, &note.offer, &error));
    note.offer.token[0] ^= 1;
    send_note(&ends.server, note);
    assert_false(passes_shared(&ends.server, &ends.client, 1));
    gw_region_release(region);
    assert_nothing_is_shared();
}

static unsigned count_helpers(void) {
    DIR *tasks = opendir("/proc/self/task");
    unsigned count = 0;
    for (const struct dirent *task; (task = readdir(tasks));) {
        char path[320], name[32] = "";
        gw_format(path, sizeof path, "/proc/self/task/%s/comm", task->d_name);
        int file = open(path, O_RDONLY);
        count += read(file, name, sizeof name - 1) > 0 && strcmp(name, "gw-transfer\n") == 0;
        close(file);
    }
    closedir(tasks);
    return count;
}

TEST(a_loop_has_the_most_threads_that_a_stream_asked_for) {
    connect_ends(1, 1);
    assert_int_equal(count_helpers(), 0);
    hang_up();
    connect_ends(2, 4);
    assert_int_equal(count_helpers(), 3);
    hang_up();
}
