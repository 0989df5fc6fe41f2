/* The file grows by whole pages of whole events, padded with spaces, and each takes the closing
 * bracket over from the one before. The kernel writes a page at a time, so a process that is killed
 * tears no event, and the others that share the file can go on. */
#include "common/base/trace.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/base/files.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/base/thread.h"

enum {
    PAGE_BYTES = 4096,
    EVENT_BYTES = 512,
    BATCH_RECORDS = 32768,
    WRITE_EVERY_MS = 200,
    TURN_MS = 5000
};

/* The bytes whose locks say who is writing, and that somebody is still tracing. */
enum {
    TURN_LOCK,
    PRESENCE_LOCK
};

typedef struct record {
    gw_trace_span span;
    int64_t ended_us;
    pid_t thread;
    char thread_name[16]; /* set in a thread's first record */
} record;

atomic_bool gw_trace_is_on;

static struct {
    gw_path path;
    int file;
    pid_t process;
    uint64_t limit_bytes;
    gw_thread writer;
    record *records; /* two batches: one fills while the other is written */

    /* Only the writer thread uses these. */
    char page[1 + PAGE_BYTES]; /* after the space that replaces the last bracket */
    size_t page_used;
    uint64_t last_id;
    bool has_stopped;

    gw_monitor monitor; /* guards the rest, and is never destroyed */
    record *filling;    /* NULL while closed */
    size_t count, dropped;
    bool is_closing;
} trace;

static off_t file_size(void) {
    struct stat facts;
    return fstat(trace.file, &facts) == 0 && S_ISREG(facts.st_mode) ? facts.st_size : -1;
}

static bool lock(off_t byte, short type) {
    return fcntl(trace.file, F_OFD_SETLK, &(struct flock){type, SEEK_SET, byte, 1}) == 0;
}

/* The kernel's own wait has no deadline, and the holder may be frozen. */
static gw_status take_turn(gw_error *error) {
    for (int waited_ms = 0; !lock(TURN_LOCK, F_WRLCK); waited_ms++) {
        if (errno != EAGAIN)
            return gw_fail_on_path(error, "lock", trace.path.text);
        if (waited_ms == TURN_MS)
            return gw_fail(error, GW_FAILED, "another process keeps %s locked", trace.path.text);
        usleep(1000);
    }
    return GW_OK;
}

/* Call while this process holds the write lock. */
static gw_status append_page(gw_error *error) {
    off_t end = file_size();
    size_t overlap = end > 0, size = overlap + PAGE_BYTES;
    if ((uint64_t)end + PAGE_BYTES > trace.limit_bytes)
        return gw_fail(error, GW_EXHAUSTED, "%s has reached its limit of %s", trace.path.text,
                       gw_bytes_text((double)trace.limit_bytes).text);
    memset(trace.page + 1 + trace.page_used, ' ', PAGE_BYTES - trace.page_used);
    trace.page[0] = ' ';
    trace.page[PAGE_BYTES] = ']';
    trace.page_used = 0;
    errno = ENOSPC; /* for a short write */
    if (pwrite(trace.file, trace.page + !overlap, size, end - (off_t)overlap) == (ssize_t)size)
        return GW_OK;
    gw_fail_on_path(error, "write", trace.path.text);
    if (ftruncate(trace.file, end) != 0 || (overlap && pwrite(trace.file, "]", 1, end - 1) != 1))
        gw_append(error->message, sizeof error->message, ", and its end is torn");
    return gw_error_status(error);
}

static void finish_page(void) {
    gw_error error;
    if (trace.has_stopped || trace.page_used == 0)
        return;
    trace.has_stopped = take_turn(&error) != GW_OK || append_page(&error) != GW_OK;
    lock(TURN_LOCK, F_UNLCK);
    if (trace.has_stopped) {
        gw_trace_is_on = false;
        gw_log(GW_LOG_WARN, "the trace ends here: %s", error.message);
    }
}

/* `rest` has the members beyond those that every event has. */
static void put_event(const char *name, char phase, pid_t thread, int64_t time_us,
                      const char *rest) {
    char event[EVENT_BYTES];
    size_t size = (size_t)snprintf(
        event, sizeof event,
        ",\n{\"name\":\"%s\",\"ph\":\"%c\",\"pid\":%d,\"tid\":%d,\"ts\":%" PRId64 ",%s}", name,
        phase, trace.process, thread, time_us, rest);
    GW_ASSERT(size < sizeof event);
    if (trace.page_used + size >= PAGE_BYTES)
        finish_page();
    if (trace.has_stopped)
        return;
    memcpy(trace.page + 1 + trace.page_used, event, size);
    trace.page_used += size;
}

static void put_name(const char *kind, pid_t thread, const char *given) {
    char name[GW_NAME_BYTES], rest[2 * GW_NAME_BYTES];
    gw_format(name, sizeof name, "%s", given);
    for (char *awkward; (awkward = strpbrk(name, "\"\\"));)
        *awkward = '?';
    gw_format(rest, sizeof rest, "\"args\":{\"name\":\"%s\"}", name);
    put_event(kind, 'M', thread, 0, rest);
}

static void put_record(const record *noted) {
    const gw_trace_span *span = &noted->span;
    char details[96] = "", rest[192];
    if (noted->thread_name[0])
        put_name("thread_name", noted->thread, noted->thread_name);
    if (span->step)
        gw_format(details, sizeof details, "\"step\":%" PRIu64, span->step);
    if (span->part)
        gw_append(details, sizeof details, "%s\"%s\":%u", span->step ? "," : "", span->part,
                  span->index);
    if (span->is_elsewhere) {
        gw_format(rest, sizeof rest,
                  "\"cat\":\"network\",\"id2\":{\"local\":\"0x%" PRIx64 "\"},\"args\":{%s}",
                  ++trace.last_id, details);
        put_event(span->name, 'b', noted->thread, span->began_us, rest);
        put_event(span->name, 'e', noted->thread, noted->ended_us, rest);
    } else {
        gw_format(rest, sizeof rest, "\"dur\":%" PRId64 ",\"args\":{%s}",
                  noted->ended_us - span->began_us, details);
        put_event(span->name, 'X', noted->thread, span->began_us, rest);
    }
}

static void put_batch(const record *batch, size_t count, size_t dropped) {
    char rest[64];
    for (size_t i = 0; i < count; i++)
        put_record(&batch[i]);
    gw_format(rest, sizeof rest, "\"s\":\"p\",\"args\":{\"spans\":%zu}", dropped);
    if (dropped)
        put_event("dropped", 'i', trace.process, gw_now_us(), rest);
    finish_page();
}

static void *write_batches(void *context) {
    for (bool is_last = false; !is_last;) {
        gw_monitor_enter(&trace.monitor);
        if (!trace.is_closing && trace.count < BATCH_RECORDS / 2)
            gw_monitor_wait(&trace.monitor, gw_now_ms() + WRITE_EVERY_MS);
        const record *batch = trace.filling;
        size_t count = trace.count, dropped = trace.dropped;
        is_last = trace.is_closing;
        trace.filling =
            is_last ? NULL : trace.records + (batch == trace.records ? BATCH_RECORDS : 0);
        trace.count = trace.dropped = 0;
        gw_monitor_leave(&trace.monitor);
        put_batch(batch, count, dropped);
    }
    return NULL;
}

void gw_trace_note(const gw_trace_span *span) {
    static _Thread_local pid_t known_thread;
    if (span->began_us == 0 || !gw_trace_is_on)
        return;
    record noted = {*span, gw_now_us(), known_thread};
    if (!known_thread) {
        noted.thread = (pid_t)syscall(SYS_gettid);
        pthread_getname_np(pthread_self(), noted.thread_name, sizeof noted.thread_name);
    }
    gw_monitor_enter(&trace.monitor);
    if (trace.filling && trace.count < BATCH_RECORDS) {
        trace.filling[trace.count++] = noted;
        known_thread = noted.thread;
        if (trace.count == BATCH_RECORDS / 2)
            gw_monitor_notify(&trace.monitor);
    } else {
        trace.dropped++;
    }
    gw_monitor_leave(&trace.monitor);
}

/* Every event begins with a comma, so the array begins with one that says nothing. */
static gw_status begin_array(gw_error *error) {
    trace.page_used = (size_t)sprintf(trace.page + 1,
                                      "[{\"name\":\"process_sort_index\",\"ph\":\"M\",\"pid\":%d,"
                                      "\"tid\":%d,\"ts\":0,\"args\":{\"sort_index\":0}}",
                                      trace.process, trace.process);
    return ftruncate(trace.file, 0) == 0 ? append_page(error)
                                         : gw_fail_on_path(error, "empty", trace.path.text);
}

static gw_status join_file(gw_error *error) {
    if (file_size() < 0)
        return gw_fail(error, GW_INVALID, "%s is not a regular file", trace.path.text);
    GW_TRY(take_turn(error));
    if (lock(PRESENCE_LOCK, F_WRLCK))
        GW_TRY(begin_array(error));
    return lock(PRESENCE_LOCK, F_RDLCK) && lock(TURN_LOCK, F_UNLCK)
               ? GW_OK
               : gw_fail_on_path(error, "lock", trace.path.text);
}

static gw_status start(const char *process_name, gw_error *error) {
    GW_TRY(join_file(error));
    GW_TRY(GW_NEW(trace.records, 2 * (size_t)BATCH_RECORDS, error));
    trace.filling = trace.records;
    put_name("process_name", trace.process, process_name);
    finish_page();
    return gw_thread_start(&trace.writer, "gw-trace", write_batches, NULL, error);
}

gw_status gw_trace_open(const char *path, const char *process_name, uint64_t limit_bytes,
                        gw_error *error) {
    memset(&trace, 0, sizeof trace);
    gw_monitor_init(&trace.monitor);
    gw_format(trace.path.text, sizeof trace.path.text, "%s", path);
    trace.process = getpid();
    trace.limit_bytes = limit_bytes;
    trace.file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (trace.file < 0)
        return gw_fail_on_path(error, "create", path);
    gw_status status = start(process_name, error);
    if (status != GW_OK) {
        free(trace.records);
        close(trace.file);
    }
    gw_trace_is_on = status == GW_OK && !trace.has_stopped;
    return status;
}

void gw_trace_close(void) {
    if (!trace.writer.started)
        return;
    gw_trace_is_on = false;
    gw_monitor_enter(&trace.monitor);
    trace.is_closing = true;
    gw_monitor_notify(&trace.monitor);
    gw_monitor_leave(&trace.monitor);
    gw_thread_join(&trace.writer);
    close(trace.file);
    free(trace.records);
}
