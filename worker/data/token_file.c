#include "worker/data/token_file.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/files.h"
#include "common/base/memory.h"
#include "common/base/numbers.h"

enum {
    SCAN_TOKENS = 16384,
    FINE_TICK_MS = 25,     /* longer than a tick of the clock that Linux or Windows gives files */
    COARSE_TICK_MS = 2025, /* the same where times are whole seconds, or FAT's pairs of them */
    CLOCK_SKEW_S = 3600    /* the most that a file server's clock is taken to be behind */
};

static gw_status take_stamp(const gw_token_file *file, gw_file_stamp *stamp, gw_error *error) {
    struct stat facts;
    if (fstat(file->descriptor, &facts) != 0)
        return gw_fail_on_path(error, "read", file->path);
    if (!S_ISREG(facts.st_mode))
        return gw_fail(error, GW_INVALID, "%s is not a regular file", file->path);
    *stamp = (gw_file_stamp){facts.st_ino,          (uint64_t)facts.st_size, facts.st_mtim.tv_sec,
                             facts.st_mtim.tv_nsec, facts.st_ctim.tv_sec,    facts.st_ctim.tv_nsec};
    return GW_OK;
}

static gw_status open_descriptor(gw_token_file *file, gw_error *error) {
    if (file->descriptor < 0) /* a FIFO must not hang us */
        file->descriptor = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    return file->descriptor >= 0 ? GW_OK : gw_fail_on_path(error, "open", file->path);
}

static gw_status fail_on_size(const gw_token_file *file, bool is_shorter, gw_error *error) {
    return gw_fail(error, GW_INVALID, "%s has become %s since the job began", file->path,
                   is_shorter ? "shorter" : "longer");
}

static gw_status take_later_stamp(const gw_token_file *file, gw_file_stamp *stamp,
                                  gw_error *error) {
    GW_TRY(take_stamp(file, stamp, error));
    if (stamp->bytes != file->stamp.bytes)
        return fail_on_size(file, stamp->bytes < file->stamp.bytes, error);
    return GW_OK;
}

static gw_status read_bytes(const gw_token_file *file, uint64_t offset, size_t size, uint8_t *out,
                            gw_error *error) {
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(file->descriptor, out + done, size - done, (off_t)(offset + done));
        if (got < 0 && errno != EINTR)
            return gw_fail_on_path(error, "read", file->path);
        if (got == 0)
            return fail_on_size(file, true, error);
        done += (size_t)GW_MAX(got, 0);
    }
    return GW_OK;
}

static gw_status read_tokens(const gw_token_file *file, gw_token_range range, uint32_t vocab,
                             uint32_t *tokens, gw_error *error) {
    const gw_integer_array *array = &file->layout.array;
    uint8_t bytes[32 * GW_KIB];
    for (size_t done = 0; done < range.count;) {
        gw_stored_tokens stored = {file->path, &file->layout, bytes, range.first + done,
                                   GW_MIN(range.count - done, sizeof bytes / array->item_bytes)};
        GW_TRY(read_bytes(file, array->offset + stored.first * array->item_bytes,
                          stored.count * array->item_bytes, bytes, error));
        GW_TRY(gw_tokens_decode(&stored, vocab, tokens + done, error));
        done += stored.count;
    }
    return GW_OK;
}

gw_status gw_token_file_open(gw_token_file *file, const char *path, gw_token_format wanted,
                             uint32_t vocab, gw_error *error) {
    uint8_t bytes[GW_TOKEN_HEAD_BYTES];
    *file = (gw_token_file){gw_duplicate(path, strlen(path) + 1, 1, error), -1};
    if (!file->path)
        return GW_EXHAUSTED;
    GW_TRY(open_descriptor(file, error));
    GW_TRY(take_stamp(file, &file->stamp, error));
    file->stamped_ms = gw_now_ms();
    uint64_t size = file->stamp.bytes;
    gw_token_file_head head = {file->path, bytes, GW_MIN(size, sizeof bytes), size};
    GW_TRY(read_bytes(file, 0, head.size, bytes, error));
    return gw_token_layout_find(&head, wanted, vocab, &file->layout, error);
}

void gw_token_file_release(gw_token_file *file) {
    if (file->descriptor >= 0)
        close(file->descriptor);
    file->descriptor = -1;
}

void gw_token_file_close(gw_token_file *file) {
    gw_token_file_release(file);
    free(file->path);
    file->path = NULL;
}

gw_status gw_token_file_read(const gw_token_file *file, gw_token_range range, uint32_t vocab,
                             uint32_t *tokens, gw_file_stamp *stamp, gw_error *error) {
    gw_token_file opened = *file;
    GW_TRY(open_descriptor(&opened, error));
    gw_status status = read_tokens(&opened, range, vocab, tokens, error);
    if (status == GW_OK)
        status = take_later_stamp(&opened, stamp, error);
    if (file->descriptor < 0)
        gw_token_file_release(&opened);
    return status;
}

/* A second write within one tick of the file system's clock leaves the stamp as it is. Once a tick
 * has passed since the stamp was seen, no write can, whatever that clock and ours say. */
static void await_next_tick(const gw_token_file *file) {
    if ((double)file->stamp.changed_s < gw_wall_time_s() - CLOCK_SKEW_S)
        return;
    int64_t until_ms = file->stamped_ms + (file->stamp.changed_ns ? FINE_TICK_MS : COARSE_TICK_MS);
    struct timespec until = {until_ms / 1000, until_ms % 1000 * 1000000};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL) == EINTR) {
    }
}

static gw_status scan(gw_token_file *file, uint32_t vocab, gw_token_visitor visitor,
                      gw_error *error) {
    uint32_t tokens[SCAN_TOKENS];
    gw_file_stamp stamp = {0};
    GW_TRY(take_later_stamp(file, &stamp, error));
    if (!gw_file_stamp_equal(&stamp, &file->stamp)) {
        file->stamp = stamp;
        file->stamped_ms = gw_now_ms();
    }
    await_next_tick(file);
    uint64_t count = file->layout.array.count;
    for (uint64_t first = 0; first < count; first += SCAN_TOKENS) {
        gw_token_range range = {first, GW_MIN(count - first, SCAN_TOKENS)};
        GW_TRY(read_tokens(file, range, vocab, tokens, error));
        GW_TRY(visitor.visit(visitor.context, tokens, range.count, error));
    }
    return GW_OK;
}

gw_status gw_token_file_scan(gw_token_file *file, uint32_t vocab, gw_token_visitor visitor,
                             gw_error *error) {
    bool was_open = file->descriptor >= 0;
    GW_TRY(open_descriptor(file, error));
    gw_status status = scan(file, vocab, visitor, error);
    if (!was_open)
        gw_token_file_release(file);
    return status;
}
