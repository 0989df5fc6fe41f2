#include <sys/mman.h>

#include "common/base/random.h"
#include "tests/support/check.h"
#include "worker/backend/pool.h"

enum {
    STREAMS = 3,
    LIVE_LIMIT = 200,
    BUSY_LIMIT = 4096
};

/* A driver that deals in addresses alone, so the pool would crash if it touched them. A stream is a
 * count of the marks given and passed; a mark is its stream and number. */
static struct driver {
    uintptr_t next_address;
    size_t held_bytes, capacity_bytes, live_marks;
    struct stream {
        uint64_t given, passed;
    } streams[STREAMS];
} driver;

typedef struct mark {
    struct stream *stream;
    uint64_t number;
} mark;

static gw_pool *pool;

static void *give(void *context, size_t bytes) {
    if (driver.held_bytes + bytes > driver.capacity_bytes)
        return NULL;
    driver.held_bytes += bytes;
    driver.next_address += bytes;                 /* pieces touch, and still must never be merged */
    return (void *)(driver.next_address - bytes); // NOLINT(performance-no-int-to-ptr)
}

static void take_back(void *context, void *memory, size_t bytes) {
    driver.held_bytes -= bytes;
}

static void *place_mark(void *context, gw_pool_stream stream) {
    mark *placed = malloc(sizeof *placed);
    *placed = (mark){stream, ++((struct stream *)stream)->given};
    driver.live_marks++;
    return placed;
}

static bool has_passed(void *context, void *placed, bool wait) {
    const mark *m = placed;
    if (wait)
        m->stream->passed = GW_MAX(m->stream->passed, m->number);
    return m->stream->passed >= m->number;
}

static void forget(void *context, void *placed) {
    driver.live_marks--;
    free(placed);
}

int set_up(void **state) {
    static const gw_pool_driver table = {"test",     NULL,       give,  take_back,
                                         place_mark, has_passed, forget};
    driver = (struct driver){.next_address = GW_GIB, .capacity_bytes = 256 * GW_MIB};
    assert_ok(gw_pool_create(&table, UINT64_MAX, &pool, &error));
    return 0;
}

int tear_down(void **state) {
    gw_pool_destroy(pool);
    assert_true(driver.held_bytes == 0 && driver.live_marks == 0);
    return 0;
}

static char *allocate(size_t bytes, gw_pool_stream stream) {
    void *memory;
    assert_ok(gw_pool_allocate(pool, bytes, stream, &memory, &error));
    return memory;
}

static void release(void *memory, gw_pool_stream stream) {
    assert_ok(gw_pool_release(pool, memory, stream, &error));
}

TEST(the_smallest_block_that_fits_is_split_and_neighbours_merge_again) {
    char *blocks[5];
    static const size_t sizes[] = {7168, 512, 5120, 512, 6144};
    for (int i = 0; i < 5; i++)
        blocks[i] = allocate(sizes[i], NULL);
    allocate(1, NULL);
    for (int i = 0; i < 5; i += 2)
        release(blocks[i], NULL);
    assert_near(gw_pool_measure(pool).fragmentation, 18432.0 / (2 * GW_MIB - 1536), 1e-12);
    assert_ptr_equal(allocate(4096, NULL), blocks[2]);
    assert_ptr_equal(allocate(1024, NULL), blocks[2] + 4096);
    release(blocks[2], NULL);
    release(blocks[1], NULL);
    assert_ptr_equal(allocate(7168 + 512 + 4096, NULL), blocks[0]);
    assert_int_equal(gw_pool_measure(pool).driver_allocations, 1);
}

TEST(another_stream_gets_a_block_only_once_its_last_user_is_done) {
    struct stream *first = &driver.streams[0], *second = &driver.streams[1];
    char *block = allocate(4 * GW_MIB, first);
    release(block, first);
    assert_ptr_equal(allocate(4 * GW_MIB, first), block);
    release(block, first);
    assert_ptr_not_equal(allocate(4 * GW_MIB, second), block);
    assert_ptr_not_equal(allocate(4 * GW_MIB, NULL), block);
    first->passed = first->given;
    assert_ptr_equal(allocate(4 * GW_MIB, second), block);
}

TEST(double_frees_and_foreign_pointers_are_reported) {
    char *first = allocate(1000, NULL), *second = allocate(1000, NULL);
    assert_fails(gw_pool_release(pool, first + 8, NULL, &error), GW_INVALID,
                 "not a block of the test pool");
    assert_fails(gw_pool_release(pool, &driver, NULL, &error), GW_INVALID, "not a block");
    release(first, NULL);
    release(second, NULL); /* and is merged away */
    assert_fails(gw_pool_release(pool, second, NULL, &error), GW_INVALID, "released twice");
    assert_int_equal(gw_pool_measure(pool).in_use_bytes, 0);
}

TEST(the_pool_trims_itself_before_it_reports_that_memory_is_out) {
    release(allocate(150 * GW_MIB, NULL), &driver.streams[0]);
    allocate(200 * GW_MIB, NULL);
    assert_int_equal(driver.held_bytes, 200 * GW_MIB);
    void *memory;
    assert_fails(gw_pool_allocate(pool, 100 * GW_MIB, NULL, &memory, &error), GW_EXHAUSTED,
                 "100 MiB more is needed, with 200 MiB in use");
    assert_int_equal(gw_pool_allocate(pool, SIZE_MAX, NULL, &memory, &error), GW_EXHAUSTED);
}

TEST(trimming_host_memory_gives_its_pages_back_to_the_kernel) {
    gw_pool *host;
    void *memory;
    unsigned char resident;
    assert_ok(gw_pool_create(&gw_host_pool_driver, 8 * GW_MIB, &host, &error));
    assert_ok(gw_pool_allocate(host, 8 * GW_MIB, NULL, &memory, &error));
    assert_int_equal(gw_pool_allocate(host, 1, NULL, &(void *){0}, &error), GW_EXHAUSTED);
    assert_ok(gw_pool_release(host, memory, NULL, &error));
    assert_int_equal(mincore(memory, 1, &resident), 0);
    gw_pool_trim(host);
    assert_int_equal(mincore(memory, 1, &resident), -1);
    gw_pool_destroy(host);
}

/* What the test itself knows: blocks in use, and released ones that a stream may still be using. */
typedef struct extent {
    char *start;
    size_t bytes;
    mark until;
} extent;

static struct books {
    extent live[LIVE_LIMIT], busy[BUSY_LIMIT];
    size_t live_count, busy_count, in_use_bytes, peak_bytes;
} books;

static bool overlap(extent a, extent b) {
    return a.start < b.start + b.bytes && b.start < a.start + a.bytes;
}

static void allocate_and_check(size_t bytes, struct stream *stream) {
    extent added = {.bytes = GW_ROUND_UP(bytes, GW_POOL_ALIGNMENT)};
    if (gw_pool_allocate(pool, bytes, stream, (void **)&added.start, &error) != GW_OK) {
        assert_true(driver.held_bytes + bytes + 2 * GW_MIB > driver.capacity_bytes);
        return;
    }
    assert_int_equal((uintptr_t)added.start % GW_POOL_ALIGNMENT, 0);
    for (size_t i = 0; i < books.live_count; i++)
        assert_false(overlap(added, books.live[i]));
    for (extent *busy = books.busy; busy < books.busy + books.busy_count; busy++) {
        if (!overlap(added, *busy))
            continue;
        assert_true(busy->until.stream == stream || has_passed(NULL, &busy->until, false));
    }
    books.live[books.live_count++] = added;
    books.in_use_bytes += added.bytes;
    books.peak_bytes = GW_MAX(books.peak_bytes, books.in_use_bytes);
}

/* Whoever moves a block to another stream first waits for its earlier users, so the test does. */
static void release_one(size_t index, struct stream *stream) {
    extent gone = books.live[index];
    books.live[index] = books.live[--books.live_count];
    books.in_use_bytes -= gone.bytes;
    for (extent *busy = books.busy; busy < books.busy + books.busy_count; busy++)
        if (overlap(gone, *busy) && busy->until.stream != stream)
            has_passed(NULL, &busy->until, true);
    release(gone.start, stream);
    if (stream) {
        gone.until = (mark){stream, stream->given};
        books.busy[books.busy_count++] = gone;
    }
}

static void take_random_action(uint64_t key) {
    uint64_t action = gw_random(key, 0) % 100, pick = gw_random(key, 1),
             which = gw_random(key, 2) % (STREAMS + 1);
    struct stream *stream = which < STREAMS ? &driver.streams[which] : NULL;
    if (action < 50 && books.live_count < LIVE_LIMIT)
        allocate_and_check(1 + pick % (1ULL << gw_random(key, 3) % 26), stream);
    else if (action < 92 && books.live_count > 0)
        release_one(pick % books.live_count, stream);
    else if (action < 99 && stream)
        stream->passed += pick % (stream->given - stream->passed + 1);
    else if (action == 99)
        gw_pool_trim(pool);
}

TEST(random_use_never_overlaps_keeps_true_books_and_returns_everything) {
    for (uint64_t seed = 0; seed < 40; seed++) {
        books.busy_count = 0;
        for (uint64_t step = 0; step < 3000; step++) {
            take_random_action(gw_random(seed, step));
            gw_pool_statistics statistics = gw_pool_measure(pool);
            assert_int_equal(statistics.in_use_bytes, books.in_use_bytes);
            assert_int_equal(statistics.peak_bytes, books.peak_bytes);
            assert_int_equal(statistics.reserved_bytes, driver.held_bytes);
            assert_true(statistics.fragmentation >= 0 && statistics.fragmentation < 1);
        }
        while (books.live_count > 0)
            release_one(0, &driver.streams[books.live_count % STREAMS]);
        gw_pool_trim(pool);
        assert_true(driver.held_bytes == 0 && driver.live_marks == 0);
    }
}
