#include "common/artifact/storage.h"

#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/base/text.h"

/* The disk is kept busy while pieces arrive, so that little is left for the final sync. */
#define WRITE_BACK_EVERY_BYTES (8 * GW_MIB)

static uint64_t stamp_of(const struct stat *facts) {
    uint64_t stamp = gw_random(facts->st_ino, (uint64_t)facts->st_size);
    return gw_random(gw_random(stamp, (uint64_t)facts->st_mtim.tv_sec),
                     (uint64_t)facts->st_mtim.tv_nsec);
}

static gw_status add_file(gw_listing *listing, const char *whole_path, const char *path,
                          const struct stat *facts, gw_error *error) {
    if (S_ISLNK(facts->st_mode))
        return gw_fail(error, GW_INVALID, "%s is a link that leads nowhere", whole_path);
    if (!S_ISREG(facts->st_mode))
        return gw_fail(error, GW_INVALID, "%s is not a regular file", whole_path);
    gw_entry entry = {(char *)path,
                      facts->st_mode & S_IXUSR ? GW__ENTRY_KIND__ENTRY_KIND_EXECUTABLE
                                               : GW__ENTRY_KIND__ENTRY_KIND_FILE,
                      (uint64_t)facts->st_size, .stamp = stamp_of(facts)};
    return gw_listing_add(listing, entry, error);
}

/* A directory's `fts_number` is the number of entries that there were before it. */
static gw_status visit(FTSENT *found, const char *path, gw_listing *listing, gw_error *error) {
    switch (found->fts_info) {
    case FTS_D:
        found->fts_number = (long)listing->count;
        return GW_OK;
    case FTS_DP:
        if (found->fts_level == FTS_ROOTLEVEL || found->fts_number != (long)listing->count)
            return GW_OK;
        return gw_listing_add(
            listing, (gw_entry){(char *)path, .kind = GW__ENTRY_KIND__ENTRY_KIND_EMPTY_DIRECTORY},
            error);
    case FTS_DC:
        return gw_fail(error, GW_INVALID, "%s is a link to a directory that it lies in",
                       found->fts_path);
    case FTS_DNR:
    case FTS_ERR:
    case FTS_NS:
        errno = found->fts_errno;
        return gw_fail_on_path(error, "read", found->fts_path);
    default:
        return add_file(listing, found->fts_path, path, found->fts_statp, error);
    }
}

static gw_status walk(const char *directory, bool skips_hidden, gw_listing *listing,
                      gw_error *error) {
    gw_path top;
    GW_TRY(gw_path_join(&top, directory, ".", error));
    FTS *tree = fts_open((char *[]){top.text, NULL}, FTS_LOGICAL | FTS_NOCHDIR, NULL);
    if (!tree)
        return gw_fail_on_path(error, "read", directory);
    gw_status status = GW_OK;
    for (FTSENT *found; status == GW_OK && (found = fts_read(tree));) {
        bool is_top = found->fts_level == FTS_ROOTLEVEL;
        if (skips_hidden && !is_top && found->fts_name[0] == '.')
            fts_set(tree, found, FTS_SKIP);
        else
            status = visit(found, found->fts_path + strlen(top.text) + !is_top, listing, error);
    }
    fts_close(tree);
    return status;
}

gw_status gw_storage_scan(gw_storage *storage, const char *directory, gw_selection selection,
                          gw_listing *listing, gw_error *error) {
    storage->listing = listing;
    storage->is_stamped = !selection.is_live;
    snprintf(storage->path.text, sizeof storage->path.text, "%s", directory);
    storage->root = open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (storage->root < 0)
        return gw_fail_on_path(error, "open the directory", directory);
    if (!selection.paths)
        GW_TRY(walk(directory, selection.is_live, listing, error));
    for (size_t i = 0; selection.paths && i < selection.count; i++) {
        gw_path path;
        struct stat facts;
        GW_TRY(gw_path_join(&path, directory, selection.paths[i], error));
        if (stat(path.text, &facts) != 0)
            return gw_fail_on_path(error, "read", path.text);
        GW_TRY(add_file(listing, path.text, selection.paths[i], &facts, error));
    }
    return gw_listing_finish(listing, error);
}

gw_status gw_storage_lend(gw_storage *storage, const gw_memory_file *files, size_t count,
                          gw_listing *listing, gw_error *error) {
    storage->listing = listing;
    for (size_t i = 0; i < count; i++)
        GW_TRY(gw_listing_add(
            listing, (gw_entry){(char *)files[i].path, .size = files[i].content.size}, error));
    GW_TRY(gw_listing_finish(listing, error));
    GW_TRY(GW_NEW(storage->blocks, count, error));
    for (size_t i = 0; i < count; i++)
        storage->blocks[gw_listing_find(listing, files[i].path) - listing->entries] =
            (uint8_t *)files[i].content.bytes;
    return GW_OK;
}

gw_status gw_storage_allocate(gw_storage *storage, const gw_listing *listing, gw_error *error) {
    storage->listing = listing;
    storage->is_writable = storage->is_blank = true;
    GW_TRY(GW_NEW(storage->blocks, listing->count, error));
    for (size_t i = 0; i < listing->count; i++)
        GW_TRY(GW_NEW(storage->blocks[i], listing->entries[i].size, error));
    return GW_OK;
}

void gw_storage_close(gw_storage *storage) {
    for (size_t i = 0; storage->blocks && storage->is_writable && i < storage->listing->count; i++)
        free(storage->blocks[i]);
    free(storage->blocks);
    if (storage->root >= 0)
        close(storage->root);
    *storage = GW_STORAGE_INIT;
}

/* The bytes of a piece that lie in one file. */
typedef struct span {
    const gw_entry *entry;
    uint64_t offset; /* in the file */
    size_t size;
} span;

static span span_of(const gw_listing *listing, uint32_t piece, size_t done) {
    uint64_t offset = gw_piece_offset(listing, piece) + done;
    const gw_entry *entry = gw_listing_entry_at(listing, offset);
    offset -= entry->offset;
    return (span){entry, offset,
                  GW_MIN(entry->size - offset, gw_piece_size(listing, piece) - done)};
}

static uint8_t *memory_of(const gw_storage *storage, span part) {
    return storage->blocks[part.entry - storage->listing->entries] + part.offset;
}

static gw_status fail_on_file(const gw_storage *storage, const char *verb, span part,
                              gw_error *error) {
    gw_path path;
    gw_format(path.text, sizeof path.text, "%s/%s", storage->path.text, part.entry->path);
    return gw_fail_on_path(error, verb, path.text);
}

/* Looks at the file after reading it, so that the bytes are from before any change. */
static gw_status read_span(const gw_storage *storage, span part, uint8_t *out, gw_error *error) {
    int file = openat(storage->root, part.entry->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0)
        return fail_on_file(storage, "read", part, error);
    size_t done = 0;
    ssize_t got = 1;
    for (; done < part.size && got > 0; done += (size_t)GW_MAX(got, 0))
        got = pread(file, out + done, part.size - done, (off_t)(part.offset + done));
    struct stat facts;
    gw_status status = GW_OK;
    if (got < 0 || fstat(file, &facts) != 0)
        status = fail_on_file(storage, "read", part, error);
    else if (done < part.size || (storage->is_stamped && stamp_of(&facts) != part.entry->stamp))
        status = gw_fail(error, GW_INVALID, "%s/%s changed while it was being sent",
                         storage->path.text, part.entry->path);
    close(file);
    return status;
}

gw_status gw_storage_read(const gw_storage *storage, uint32_t piece, uint8_t *out,
                          gw_error *error) {
    for (size_t done = 0; done < gw_piece_size(storage->listing, piece);) {
        span part = span_of(storage->listing, piece, done);
        if (storage->blocks)
            memcpy(out + done, memory_of(storage, part), part.size);
        else
            GW_TRY(read_span(storage, part, out + done, error));
        done += part.size;
    }
    return GW_OK;
}

/* Writes as much as one call takes, from where the network left it. */
static ssize_t write_some(int file, gw_reader bytes, uint64_t offset) {
    struct iovec parts[64];
    size_t count = 0;
    for (; bytes.remaining > 0 && count < GW_COUNT(parts); count++) {
        gw_piece piece = gw_reader_peek(&bytes);
        parts[count] = (struct iovec){(void *)piece.bytes, piece.size};
        gw_reader_take(&bytes, NULL, piece.size);
    }
    return pwritev(file, parts, (int)count, (off_t)offset);
}

static gw_status write_span(gw_storage *storage, span part, gw_reader *bytes, gw_error *error) {
    int file = openat(storage->root, part.entry->path, O_WRONLY | O_CLOEXEC | O_NOFOLLOW);
    ssize_t put = file < 0 ? -1 : 0;
    for (size_t done = 0; put >= 0 && done < part.size; done += (size_t)put) {
        put = write_some(file, (gw_reader){bytes->piece, bytes->offset, part.size - done},
                         part.offset + done);
        gw_reader_take(bytes, NULL, (size_t)GW_MAX(put, 0));
    }
    gw_status status = put < 0 ? fail_on_file(storage, "write", part, error) : GW_OK;
    uint64_t before = atomic_fetch_add(&storage->bytes_written, part.size);
    if (put >= 0 && before % WRITE_BACK_EVERY_BYTES + part.size >= WRITE_BACK_EVERY_BYTES)
        sync_file_range(file, 0, 0, SYNC_FILE_RANGE_WRITE);
    if (file >= 0 && close(file) != 0 && status == GW_OK) /* where NFS reports a full disk */
        return fail_on_file(storage, "write", part, error);
    return status;
}

gw_status gw_storage_write(gw_storage *storage, uint32_t piece, gw_reader bytes, gw_error *error) {
    GW_ASSERT(storage->is_writable && bytes.remaining == gw_piece_size(storage->listing, piece));
    for (size_t done = 0; bytes.remaining > 0;) {
        span part = span_of(storage->listing, piece, done);
        if (storage->blocks)
            gw_reader_take(&bytes, memory_of(storage, part), part.size);
        else
            GW_TRY(write_span(storage, part, &bytes, error));
        done += part.size;
    }
    return GW_OK;
}

bool gw_storage_has_hole(const gw_storage *storage, uint32_t piece) {
    span part = span_of(storage->listing, piece, 0);
    int file = storage->staging.text[0]
                   ? openat(storage->root, part.entry->path, O_RDONLY | O_CLOEXEC)
                   : -1;
    if (file < 0)
        return false;
    off_t data = lseek(file, (off_t)part.offset, SEEK_DATA);
    bool is_hole = data < 0 ? errno == ENXIO : (uint64_t)data >= part.offset + part.size;
    close(file);
    return is_hole;
}
