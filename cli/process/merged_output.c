#include "cli/process/merged_output.h"

#include <errno.h>
#include <stdbool.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/wire/digest.h"

enum {
    STREAMS = 2, /* stdout and stderr */
    RECENT_LINES = 4096,
    LINE_BYTES = 16384,
    LAST_READS = 64 /* more than a pipe holds; a descendant may go on writing to it */
};

/* What has been passed on of one stream. */
typedef struct destination {
    int descriptor;
    struct shown_line {
        uint64_t digest;
        uint64_t copies; /* a bit for each that has printed it */
    } lines[RECENT_LINES];
    uint64_t count;
} destination;

typedef struct source {
    int descriptor; /* or -1 */
    size_t length;
    char line[LINE_BYTES];
} source;

struct gw_merged_output {
    destination destinations[STREAMS];
    uint32_t copies;
    source (*sources)[STREAMS];
};

gw_status gw_merged_output_create(uint32_t copies, int output, gw_merged_output **out,
                                  gw_error *error) {
    GW_TRY(GW_NEW(*out, 1, error));
    gw_merged_output *merged = *out;
    merged->destinations[0].descriptor = output;
    merged->destinations[1].descriptor = STDERR_FILENO;
    GW_TRY(GW_NEW(merged->sources, copies, error));
    for (; merged->copies < copies; merged->copies++)
        for (int stream = 0; stream < STREAMS; stream++)
            merged->sources[merged->copies][stream].descriptor = -1;
    return GW_OK;
}

/* Each line that was shown stands for one printing by each copy, so repeated lines all appear. */
static bool is_news(destination *to, uint32_t copy, uint64_t digest) {
    uint64_t bit = (uint64_t)1 << copy;
    for (uint64_t i = to->count < RECENT_LINES ? 0 : to->count - RECENT_LINES; i < to->count; i++) {
        struct shown_line *shown = &to->lines[i % RECENT_LINES];
        if (shown->digest == digest && !(shown->copies & bit)) {
            shown->copies |= bit;
            return false;
        }
    }
    to->lines[to->count++ % RECENT_LINES] = (struct shown_line){digest, bit};
    return true;
}

/* A reader that has gone loses the line, and the job goes on. */
static void end_line(destination *to, uint32_t copy, source *from) {
    size_t length = from->length;
    from->length = 0;
    if (length == 0 || !is_news(to, copy, gw_digest_memory(from->line, length, 0)))
        return;
    for (size_t done = 0; done < length;) {
        ssize_t written = write(to->descriptor, from->line + done, length - done);
        if (written < 0 && errno != EINTR)
            return;
        done += written > 0 ? (size_t)written : 0;
    }
}

static void close_source(destination *to, uint32_t copy, source *from) {
    end_line(to, copy, from);
    if (from->descriptor >= 0)
        close(from->descriptor);
    from->descriptor = -1;
}

/* Returns whether there may be more. A progress bar begins with a return, and has no line's end. */
static bool read_some(destination *to, uint32_t copy, source *from) {
    char bytes[LINE_BYTES];
    ssize_t count = from->descriptor >= 0 ? read(from->descriptor, bytes, sizeof bytes) : -1;
    for (ssize_t i = 0; i < count; i++) {
        from->line[from->length++] = bytes[i];
        if (bytes[i] == '\n' || from->length == sizeof from->line)
            end_line(to, copy, from);
    }
    if (from->length > 0 && from->line[0] == '\r')
        end_line(to, copy, from);
    if (count == 0)
        close_source(to, copy, from);
    return count > 0;
}

void gw_merged_output_attach(gw_merged_output *merged, uint32_t copy, const int outputs[2]) {
    for (size_t i = 0; i < RECENT_LINES; i++)
        merged->destinations[1].lines[i].copies &= ~((uint64_t)1 << copy);
    for (int stream = 0; stream < STREAMS; stream++)
        merged->sources[copy][stream].descriptor = outputs[stream];
}

void gw_merged_output_detach(gw_merged_output *merged, uint32_t copy) {
    for (int stream = 0; merged && stream < STREAMS; stream++) {
        destination *to = &merged->destinations[stream];
        source *from = &merged->sources[copy][stream];
        for (int reads = 0; reads < LAST_READS && read_some(to, copy, from); reads++) {
        }
        close_source(to, copy, from);
    }
}

size_t gw_merged_output_watch(const gw_merged_output *merged, struct pollfd *watched) {
    size_t count = merged ? STREAMS * (size_t)merged->copies : 0;
    for (size_t i = 0; i < count; i++)
        watched[i] = (struct pollfd){merged->sources[i / STREAMS][i % STREAMS].descriptor, POLLIN};
    return count;
}

void gw_merged_output_pass_on(gw_merged_output *merged) {
    for (uint32_t copy = 0; merged && copy < merged->copies; copy++)
        for (int stream = 0; stream < STREAMS; stream++)
            read_some(&merged->destinations[stream], copy, &merged->sources[copy][stream]);
}

void gw_merged_output_destroy(gw_merged_output *merged) {
    if (!merged)
        return;
    for (uint32_t copy = 0; copy < merged->copies; copy++)
        gw_merged_output_detach(merged, copy);
    free(merged->sources);
    free(merged);
}
