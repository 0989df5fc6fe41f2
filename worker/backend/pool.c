#include "worker/backend/pool.h"

#include <pthread.h>
#include <sys/mman.h>

#include "common/base/memory.h"
#include "common/base/numbers.h"
#include "common/base/text.h"

/* Small blocks share segments of their own, so that one of them never pins a large segment. */
#define SEGMENT_BYTES (2 * GW_MIB)
#define SMALL_BYTES (SEGMENT_BYTES / 2)
#define CLASS_COUNT 64

typedef struct block {
    struct segment *segment;
    struct block *before, *after; /* neighbours in the segment */
    uint8_t *start;
    size_t bytes;
    bool in_use;

    struct block *previous_free, *next_free; /* in its size class */
    gw_pool_stream stream;                   /* which may use it until `mark` has passed */
    void *mark;
} block;

/* One allocation from the driver. */
typedef struct segment {
    struct segment *next;
    block *first;
    size_t bytes;
    bool small;
} segment;

struct gw_pool {
    gw_pool_driver driver;
    uint64_t limit_bytes;
    pthread_mutex_t mutex;
    segment *segments;
    block *classes[2][CLASS_COUNT]; /* free blocks, by `small` and the logarithm of their size */
    block *spare_records;           /* linked by `after` */
    gw_pool_statistics statistics;
};

static unsigned size_class(size_t bytes) {
    return 63U - (unsigned)__builtin_clzll(bytes);
}

static block **class_of(gw_pool *pool, const block *member) {
    return &pool->classes[member->segment->small][size_class(member->bytes)];
}

static void enlist(gw_pool *pool, block *freed) {
    block **head = class_of(pool, freed);
    freed->previous_free = NULL;
    freed->next_free = *head;
    if (*head)
        (*head)->previous_free = freed;
    *head = freed;
}

static void delist(gw_pool *pool, block *taken) {
    *(taken->previous_free ? &taken->previous_free->next_free : class_of(pool, taken)) =
        taken->next_free;
    if (taken->next_free)
        taken->next_free->previous_free = taken->previous_free;
}

static block *new_record(gw_pool *pool, gw_error *error) {
    block *record = pool->spare_records;
    if (!record)
        return gw_allocate(1, sizeof *record, error);
    pool->spare_records = record->after;
    return record;
}

static void drop_mark(gw_pool *pool, block *marked) {
    if (marked->mark)
        pool->driver.forget(pool->driver.context, marked->mark);
    marked->mark = NULL;
}

static void drop_record(gw_pool *pool, block *record) {
    drop_mark(pool, record);
    record->after = pool->spare_records;
    pool->spare_records = record;
}

static bool is_usable(const block *free_block, gw_pool_stream stream) {
    return !free_block->mark || free_block->stream == stream;
}

/* Gives `kept`, which is not enlisted, its free neighbour's memory. Its own mark must be no older.
 */
static void absorb(gw_pool *pool, block *kept, block *neighbour) {
    delist(pool, neighbour);
    kept->bytes += neighbour->bytes;
    if (neighbour == kept->before) {
        kept->start = neighbour->start;
        kept->before = neighbour->before;
        *(kept->before ? &kept->before->after : &kept->segment->first) = kept;
    } else {
        kept->after = neighbour->after;
        if (kept->after)
            kept->after->before = kept;
    }
    drop_record(pool, neighbour);
}

static bool can_absorb(const block *kept, const block *neighbour) {
    return neighbour && !neighbour->in_use &&
           is_usable(neighbour, kept->mark ? kept->stream : NULL);
}

static void merge_and_enlist(gw_pool *pool, block *freed) {
    while (can_absorb(freed, freed->before))
        absorb(pool, freed, freed->before);
    while (can_absorb(freed, freed->after))
        absorb(pool, freed, freed->after);
    enlist(pool, freed);
}

/* Opens to all streams the free blocks whose marks have passed. */
static void settle(gw_pool *pool, bool wait) {
    for (segment *each = pool->segments; each; each = each->next) {
        for (block *at = each->first; at; at = at->after) {
            if (at->mark && pool->driver.has_passed(pool->driver.context, at->mark, wait)) {
                drop_mark(pool, at);
                delist(pool, at);
                merge_and_enlist(pool, at);
            }
        }
    }
}

static block *best_fit(gw_pool *pool, size_t bytes, gw_pool_stream stream) {
    block *best = NULL;
    for (unsigned index = size_class(bytes); index < CLASS_COUNT && !best; index++)
        for (block *at = pool->classes[bytes <= SMALL_BYTES][index]; at; at = at->next_free)
            if (at->bytes >= bytes && is_usable(at, stream) && (!best || at->bytes < best->bytes))
                best = at;
    return best;
}

static void release_segment(gw_pool *pool, segment **link) {
    segment *gone = *link;
    *link = gone->next;
    pool->driver.release(pool->driver.context, gone->first->start, gone->bytes);
    pool->statistics.reserved_bytes -= gone->bytes;
    for (block *at = gone->first, *next; at; at = next) {
        next = at->after;
        if (!at->in_use)
            delist(pool, at);
        drop_record(pool, at);
    }
    free(gone);
}

static void trim(gw_pool *pool) {
    settle(pool, true);
    for (segment **link = &pool->segments; *link;) {
        if (!(*link)->first->in_use && !(*link)->first->after)
            release_segment(pool, link);
        else
            link = &(*link)->next;
    }
}

static block *grow(gw_pool *pool, size_t wanted_bytes) {
    size_t bytes = GW_ROUND_UP(wanted_bytes, SEGMENT_BYTES);
    if (bytes > pool->limit_bytes - pool->statistics.reserved_bytes)
        return NULL;
    gw_error ignored;
    segment *added = gw_allocate(1, sizeof *added, &ignored);
    block *whole = new_record(pool, &ignored);
    uint8_t *memory = added && whole ? pool->driver.allocate(pool->driver.context, bytes) : NULL;
    if (!memory) {
        free(added);
        free(whole);
        return NULL;
    }
    *added = (segment){pool->segments, whole, bytes, wanted_bytes <= SMALL_BYTES};
    *whole = (block){.segment = added, .start = memory, .bytes = bytes};
    pool->segments = added;
    pool->statistics.reserved_bytes += bytes;
    pool->statistics.driver_allocations++;
    enlist(pool, whole);
    return whole;
}

static block *find_room(gw_pool *pool, size_t bytes, gw_pool_stream stream) {
    block *found = best_fit(pool, bytes, stream);
    for (int trimmed = 0; trimmed < 2 && !found; trimmed++) {
        if (trimmed)
            trim(pool);
        else
            settle(pool, false);
        found = best_fit(pool, bytes, stream);
        found = found ? found : grow(pool, bytes);
    }
    return found;
}

/* The rest stays free, and keeps the mark. */
static gw_status take(gw_pool *pool, block *found, size_t bytes, gw_error *error) {
    block *rest = found->bytes > bytes ? new_record(pool, error) : NULL;
    if (found->bytes > bytes && !rest)
        return GW_EXHAUSTED;
    delist(pool, found);
    if (rest) {
        *rest = *found;
        rest->before = found;
        rest->start += bytes;
        rest->bytes -= bytes;
        if (rest->after)
            rest->after->before = rest;
        found->after = rest;
        found->bytes = bytes;
        found->mark = NULL;
        enlist(pool, rest);
    }
    drop_mark(pool, found);
    found->in_use = true;
    gw_pool_statistics *statistics = &pool->statistics;
    statistics->in_use_bytes += bytes;
    statistics->peak_bytes = GW_MAX(statistics->peak_bytes, statistics->in_use_bytes);
    return GW_OK;
}

gw_status gw_pool_allocate(gw_pool *pool, size_t wanted_bytes, gw_pool_stream stream, void **memory,
                           gw_error *error) {
    size_t bytes = GW_ROUND_UP(GW_CLAMP(wanted_bytes, 1, SIZE_MAX / 2), GW_POOL_ALIGNMENT);
    pthread_mutex_lock(&pool->mutex);
    block *found = find_room(pool, bytes, stream);
    gw_status status =
        found ? take(pool, found, bytes, error)
              : gw_fail(error, GW_EXHAUSTED, "out of %s memory: %s more is needed, with %s in use",
                        pool->driver.kind, gw_bytes_text((double)bytes).text,
                        gw_bytes_text((double)pool->statistics.in_use_bytes).text);
    *memory = status == GW_OK ? found->start : NULL;
    pthread_mutex_unlock(&pool->mutex);
    return status;
}

static block *block_holding(const gw_pool *pool, const void *memory) {
    uintptr_t address = (uintptr_t)memory;
    for (segment *each = pool->segments; each; each = each->next)
        if (address - (uintptr_t)each->first->start < each->bytes)
            for (block *at = each->first; at; at = at->after)
                if (address - (uintptr_t)at->start < at->bytes)
                    return at;
    return NULL;
}

gw_status gw_pool_release(gw_pool *pool, void *memory, gw_pool_stream stream, gw_error *error) {
    if (!memory)
        return GW_OK;
    gw_status status = GW_OK;
    pthread_mutex_lock(&pool->mutex);
    block *freed = block_holding(pool, memory);
    if (freed && !freed->in_use) {
        status = gw_fail(error, GW_INVALID, "%s memory at %p was released twice", pool->driver.kind,
                         memory);
    } else if (!freed || freed->start != memory) {
        status = gw_fail(error, GW_INVALID, "%p is not a block of the %s pool", memory,
                         pool->driver.kind);
    } else {
        pool->statistics.in_use_bytes -= freed->bytes;
        freed->in_use = false;
        freed->stream = stream;
        freed->mark = stream ? pool->driver.mark(pool->driver.context, stream) : NULL;
        merge_and_enlist(pool, freed);
    }
    pthread_mutex_unlock(&pool->mutex);
    return status;
}

void gw_pool_trim(gw_pool *pool) {
    pthread_mutex_lock(&pool->mutex);
    trim(pool);
    pthread_mutex_unlock(&pool->mutex);
}

gw_pool_statistics gw_pool_measure(gw_pool *pool) {
    pthread_mutex_lock(&pool->mutex);
    gw_pool_statistics statistics = pool->statistics;
    size_t largest = 0;
    for (segment *each = pool->segments; each; each = each->next)
        for (block *at = each->first; at; at = at->after)
            largest = at->in_use ? largest : GW_MAX(largest, at->bytes);
    pthread_mutex_unlock(&pool->mutex);
    if (largest > 0)
        statistics.fragmentation =
            1 - (double)largest / (double)(statistics.reserved_bytes - statistics.in_use_bytes);
    return statistics;
}

gw_status gw_pool_create(const gw_pool_driver *driver, uint64_t limit_bytes, gw_pool **pool,
                         gw_error *error) {
    GW_TRY(GW_NEW(*pool, 1, error));
    (*pool)->driver = *driver;
    (*pool)->limit_bytes = limit_bytes;
    pthread_mutex_init(&(*pool)->mutex, NULL);
    return GW_OK;
}

void gw_pool_destroy(gw_pool *pool) {
    if (!pool)
        return;
    settle(pool, true);
    while (pool->segments)
        release_segment(pool, &pool->segments);
    for (block *record; (record = pool->spare_records); free(record))
        pool->spare_records = record->after;
    pthread_mutex_destroy(&pool->mutex);
    free(pool);
}

static void *map_pages(void *context, size_t bytes) {
    void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED)
        return NULL;
    madvise(pages, bytes, MADV_HUGEPAGE);
    return pages;
}

static void unmap_pages(void *context, void *memory, size_t bytes) {
    munmap(memory, bytes);
}

const gw_pool_driver gw_host_pool_driver = {"host", .allocate = map_pages, .release = unmap_pages};
