#include "server/aggregator/result_feed.h"

#include <string.h>

#include "common/base/memory.h"

/* A follower may be behind by this many steps, or by this many bytes if that is more. */
#define STEPS_BEHIND 3
#define BYTES_BEHIND (64 * GW_MIB)

typedef struct queued_result {
    gw_result_feed *feed;
    Gw__Result header;
    gw_loan loan;
    struct queued_result *next;
    size_t size;
    uint8_t bytes[];
} queued_result;

struct gw_result_feed {
    gw_server_resources *resources;
    uint64_t process_id, limit_bytes, queued_bytes;
    gw_stream *stream;
    queued_result *early, **early_end; /* from before the follower called */
    bool has_called, is_cut, is_closed;
};

gw_status gw_result_feed_create(gw_server_resources *resources, uint64_t process_id,
                                uint64_t step_bytes, gw_result_feed **out, gw_error *error) {
    GW_TRY(GW_NEW(*out, 1, error));
    **out = (gw_result_feed){resources, process_id, GW_MAX(STEPS_BEHIND * step_bytes, BYTES_BEHIND),
                             .early_end = &(*out)->early};
    return GW_OK;
}

static void free_result(queued_result *done) {
    gw_result_feed *feed = done->feed;
    size_t bytes = sizeof *done + done->size;
    feed->queued_bytes -= bytes;
    feed->resources->follower_bytes -= bytes;
    feed->resources->free_bytes += bytes;
    free(done);
}

static void free_if_unused(gw_result_feed *feed) {
    if (feed->is_closed && feed->queued_bytes == 0)
        free(feed);
}

static void result_left(void *context) {
    gw_result_feed *feed = ((queued_result *)context)->feed;
    free_result(context);
    free_if_unused(feed);
}

static void lend(queued_result *result) {
    gw_result_feed *feed = result->feed;
    result->loan.returned = (gw_task){result_left, result};
    gw_loan_begin(&result->loan, feed->resources->loop, (gw_piece){result->bytes, result->size});
    gw_stream_send(feed->stream, &result->header.base, &result->loan);
    gw_loan_end(&result->loan);
    feed->resources->metrics.sent_bytes += result->size;
}

static void stop_feeding(gw_result_feed *feed) {
    for (queued_result *result; (result = feed->early); free_result(result))
        feed->early = result->next;
    feed->stream = NULL;
    feed->is_cut = true;
}

static void received(void *context, gw_message *message) {
    gw_message_release(message);
}

static void ended(void *feed, const gw_error *why) {
    stop_feeding(feed);
}

bool gw_result_feed_admit(gw_result_feed *feed, uint64_t process_id, gw_stream *stream) {
    static const gw_stream_handler handler = {received, ended};
    if (process_id != feed->process_id || feed->has_called || feed->is_cut)
        return false;
    feed->has_called = true;
    feed->stream = stream;
    gw_stream_handle(stream, &handler, feed);
    for (queued_result *result; (result = feed->early); lend(result))
        feed->early = result->next;
    return true;
}

/* Followers leave half of the memory that no plan has reserved. */
static queued_result *copy_result(gw_result_feed *feed, gw_piece payload, gw_error *error) {
    gw_server_resources *resources = feed->resources;
    size_t bytes = sizeof(queued_result) + payload.size;
    if (resources->follower_bytes + 2 * bytes > resources->free_bytes) {
        gw_error_set(error, GW_EXHAUSTED, "its --memory has no room for them");
        return NULL;
    }
    queued_result *copy = gw_allocate_aligned(bytes, error);
    if (!copy)
        return NULL;
    *copy = (queued_result){feed, .size = payload.size};
    memcpy(copy->bytes, payload.bytes, payload.size);
    feed->queued_bytes += bytes;
    resources->follower_bytes += bytes;
    resources->free_bytes -= bytes;
    return copy;
}

/* A slow follower would get the reason only after all that is queued, so it is given none. */
void gw_result_feed_send(gw_result_feed *feed, const Gw__Result *result, gw_piece payload) {
    gw_error error;
    if (feed->is_cut)
        return;
    if (feed->queued_bytes > feed->limit_bytes) {
        gw_stream_abort(feed->stream);
        stop_feeding(feed);
        return;
    }
    queued_result *copy = copy_result(feed, payload, &error);
    if (!copy) {
        gw_stream_close(feed->stream, &error);
        stop_feeding(feed);
        return;
    }
    copy->header = *result;
    copy->header.added_bytes = 0;
    copy->header.non_finite = NULL; /* the commit has it */
    if (feed->stream) {
        lend(copy);
    } else {
        *feed->early_end = copy;
        feed->early_end = &copy->next;
    }
}

void gw_result_feed_close(gw_result_feed *feed) {
    if (!feed)
        return;
    gw_stream_close(feed->stream, NULL);
    stop_feeding(feed);
    feed->is_closed = true;
    free_if_unused(feed);
}
