/* The file is appended to in whole pages of whole events, padded with spaces. So processes can
 * share it, and one that is killed while writing, which the kernel does a page at a time, tears no
 * event. Each holds a shared lock: the first begins the array, and the last ends it. */
#include "common/base/trace.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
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
    JOIN_ATTEMPTS = 8
};

typedef struct record {
    gw_trace_span span;
    int64_t ended_us;
    pid_t thread;
    char thread_name[16]; /* in a thread's first */
} record;

atomic_bool gw_trace_is_on;

static struct {
    gw_path path;
    int file;
    pid_t process;
    uint64_t limit_bytes;
    gw_thread writer;
    record *records; /* two batches: one fills while the other is written */

    /* The writer's. */
    char page[PAGE_BYTES];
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

static void stop(const char *why) {
    gw_log(GW_LOG_WARN, "the trace in %s ends here: %s", trace.path.text, why);
    gw_trace_is_on = false;
    trace.has_stopped = true;
}

static bool append_page(void) {
    memset(trace.page + trace.page_used, ' ', PAGE_BYTES - trace.page_used);
    trace.page_used = 0;
    errno = ENOSPC; /* for a short write */
    return write(trace.file, trace.page, PAGE_BYTES) == PAGE_BYTES;
}

static void finish_page(void) {
    if (trace.has_stopped || trace.page_used == 0)
        return;
    if ((uint64_t)file_size() + PAGE_BYTES >= trace.limit_bytes)
        stop("the file has reached its limit");
    else if (!append_page())
        stop(strerror(errno));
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
    if (trace.page_used + size > PAGE_BYTES)
        finish_page();
    if (trace.has_stopped)
        return;
    memcpy(trace.page + trace.page_used, event, size);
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
        noted.thread = gettid();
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

static bool is_unfinished(void) {
    off_t size = file_size();
    return size > 0 && size % PAGE_BYTES == 0;
}

/* Every event begins with a comma, so the array begins with one that says nothing. */
static bool begin_array(void) {
    trace.page_used = (size_t)sprintf(
        trace.page,
        "[{\"name\":\"process_sort_index\",\"ph\":\"M\",\"pid\":%d,\"tid\":%d,\"ts\":0,"
        "\"args\":{\"sort_index\":0}}",
        trace.process, trace.process);
    return ftruncate(trace.file, 0) == 0 && append_page();
}

/* It goes round again if the last of the others was just ending the array. */
static gw_status join_file(gw_error *error) {
    if (file_size() < 0)
        return gw_fail(error, GW_INVALID, "%s is not a regular file", trace.path.text);
    for (int attempt = 0; attempt < JOIN_ATTEMPTS; attempt++) {
        if ((flock(trace.file, LOCK_EX | LOCK_NB) == 0 && !begin_array()) ||
            flock(trace.file, LOCK_SH) != 0)
            return gw_fail_on_path(error, "write", trace.path.text);
        if (is_unfinished())
            return GW_OK;
    }
    return gw_fail(error, GW_INVALID, "another program is using %s", trace.path.text);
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
    trace.file = open(path, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (trace.file < 0)
        return gw_fail_on_path(error, "create", path);
    gw_status status = start(process_name, error);
    if (status != GW_OK) {
        free(trace.records);
        close(trace.file);
    }
    gw_trace_is_on = status == GW_OK;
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
    if (flock(trace.file, LOCK_EX | LOCK_NB) == 0 && is_unfinished() &&
        write(trace.file, "]\n", 2) < 0 && !trace.has_stopped)
        stop(strerror(errno));
    close(trace.file);
    free(trace.records);
}
