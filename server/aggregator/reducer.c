#include "server/aggregator/reducer.h"

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/sum/collector.h"
#include "server/aggregator/result_feed.h"

struct gw_reducer {
    gw_server_resources *resources;
    gw_collector *collector;
    const gw_layout *layout;
    gw_result_feed **feeds;
    size_t feed_count;
    uint64_t reserved_bytes;
    uint64_t sum_bytes, most_sum_bytes; /* the part of that which is for sums, and its limit */
};

static bool charge(gw_reducer *reducer, uint64_t bytes) {
    if (bytes > reducer->resources->free_bytes)
        return false;
    reducer->resources->free_bytes -= bytes;
    reducer->reserved_bytes += bytes;
    return true;
}

/* gRPC may hand a result's memory back only after the next step has begun. */
static gw_status growing(void *context, uint64_t bytes, gw_error *error) {
    gw_reducer *reducer = context;
    if (bytes <= reducer->sum_bytes)
        return GW_OK;
    if (bytes > reducer->most_sum_bytes || !charge(reducer, bytes - reducer->sum_bytes))
        return gw_fail(error, GW_EXHAUSTED, "unread results fill the server's memory for this job");
    reducer->sum_bytes = bytes;
    return GW_OK;
}

static gw_status reserve(gw_reducer *reducer, gw_error *error) {
    const gw_adder *adder = gw_collector_adder(reducer->collector);
    reducer->sum_bytes = gw_adder_step_bytes(adder);
    reducer->most_sum_bytes = reducer->sum_bytes + gw_adder_output_bytes(adder);
    uint64_t bytes = reducer->sum_bytes + gw_adder_held_bytes(adder);
    reducer->resources->refused_bytes = bytes > reducer->resources->free_bytes ? bytes : 0;
    if (!charge(reducer, bytes))
        return gw_fail(error, GW_EXHAUSTED,
                       "its shard needs %s, and %s of its --memory is free: raise that, or add "
                       "servers",
                       gw_bytes_text((double)bytes).text,
                       gw_bytes_text((double)reducer->resources->free_bytes).text);
    return GW_OK;
}

static gw_status add_feeds(gw_reducer *reducer, const Gw__Plan *plan, uint32_t server,
                           gw_error *error) {
    const gw_layout *layout = reducer->layout;
    uint64_t step_bytes = 0;
    for (uint32_t i = 0; i < layout->chunk_count; i++)
        step_bytes += layout->chunks[i].server == server ? layout->chunks[i].result_bytes : 0;
    if (plan->n_followers > GW_SLOT_LIMIT)
        return gw_fail(error, GW_INVALID, "the plan has over %u followers", GW_SLOT_LIMIT);
    GW_TRY(GW_NEW(reducer->feeds, plan->n_followers, error));
    for (; reducer->feed_count < plan->n_followers; reducer->feed_count++)
        GW_TRY(gw_result_feed_create(reducer->resources, plan->followers[reducer->feed_count],
                                     step_bytes, &reducer->feeds[reducer->feed_count], error));
    return GW_OK;
}

static void send_result(gw_reducer *reducer, gw_sum *sum) {
    Gw__Result result = GW__RESULT__INIT;
    result.job_id = sum->last.job_id;
    result.generation = sum->last.generation;
    result.step = sum->last.step;
    result.chunk = sum->last.chunk;
    result.codec = (Gw__Codec)reducer->layout->chunks[result.chunk].result_coding.codec;
    result.non_finite = sum->arithmetic.is_finite ? NULL : &sum->arithmetic.origin;
    gw_loan *payload = gw_sum_lend(sum);
    reducer->resources->metrics.sent_bytes +=
        payload->memory.size * gw_collector_send_result(reducer->collector, &result, payload);
    for (size_t i = 0; i < reducer->feed_count; i++)
        gw_result_feed_send(reducer->feeds[i], &result, payload->memory);
    gw_loan_end(payload);
}

static void added(void *context, const gw_addition *addition) {
    gw_reducer *reducer = context;
    gw_server_metrics *metrics = &reducer->resources->metrics;
    metrics->received_bytes += addition->contribution.bytes;
    gw_histogram_add(&metrics->sums, addition->seconds);
    if (!addition->contribution.last)
        return;
    gw_histogram_add(&metrics->chunks, (double)(gw_now_us() - addition->sum->began_us) / 1e6);
    send_result(reducer, addition->sum);
}

gw_status gw_reducer_create(gw_server_resources *resources, const Gw__Plan *plan, uint32_t server,
                            gw_reducer **out, gw_error *error) {
    gw_reducer *reducer;
    GW_TRY(GW_NEW(reducer, 1, error));
    reducer->resources = resources;
    gw_summing_threads threads = {resources->loop, resources->lanes, resources->lane_count};
    if (gw_collector_create(plan, (gw_shard_scope){server}, threads,
                            (gw_collector_events){added, growing, reducer}, &reducer->collector,
                            error))
        goto fail;
    reducer->layout = gw_shard_layout(gw_adder_shard(gw_collector_adder(reducer->collector)));
    if (reserve(reducer, error) || add_feeds(reducer, plan, server, error))
        goto fail;
    *out = reducer;
    return GW_OK;
fail:
    gw_reducer_close(reducer);
    return gw_error_status(error);
}

void gw_reducer_close(gw_reducer *reducer) {
    if (!reducer)
        return;
    gw_collector_close(reducer->collector);
    while (reducer->feed_count > 0)
        gw_result_feed_close(reducer->feeds[--reducer->feed_count]);
    reducer->resources->free_bytes += reducer->reserved_bytes;
    free(reducer->feeds);
    free(reducer);
}

void gw_reducer_admit(gw_reducer *reducer, const Gw__Contribution *header, gw_stream *stream,
                      gw_message *first) {
    for (size_t i = 0; i < reducer->feed_count; i++) {
        if (gw_result_feed_admit(reducer->feeds[i], header->process_id, stream)) {
            gw_message_release(first);
            return;
        }
    }
    gw_collector_admit(reducer->collector, header, stream, first);
}

bool gw_reducer_expects_workers(const gw_reducer *reducer) {
    return gw_collector_expects_workers(reducer->collector);
}

Gw__LinkReading *gw_reducer_take_link_reading(gw_reducer *reducer) {
    return gw_collector_take_link_reading(reducer->collector);
}

void gw_reducer_send_keepalives(gw_reducer *reducer) {
    gw_collector_send_keepalives(reducer->collector);
}
