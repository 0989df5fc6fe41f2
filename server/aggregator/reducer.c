#include "server/aggregator/reducer.h"

#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/base/trace.h"
#include "common/wire/link_meter.h"
#include "common/wire/padding.h"
#include "server/aggregator/chunk_sum.h"
#include "server/aggregator/result_feed.h"

/* For contributions that come early. It is small, so that workers keep pace and sums stay in cache,
 * and each stream's window absorbs jitter too. */
#define HOLD_BYTES GW_MIB

/* A sum, from a chunk's first contribution until its result has left for every worker. */
typedef struct sum_buffer {
    gw_reducer *reducer;
    gw_chunk_sum sum;
    gw_loan loan;
    int64_t began_us;      /* of the sum */
    gw_trace_span leaving; /* of its result */
    struct sum_buffer *next_spare;
} sum_buffer;

/* A contribution, from its arrival until it has been added. */
typedef struct delivery {
    gw_contribution contribution; /* first, so that the shard's lists lead back here */
    gw_reducer *reducer;
    gw_message *message;
    sum_buffer *buffer;
    gw_task task;
    bool wants_receipt, is_padding;
    uint64_t ping; /* if it is not 0, this is a ping and no contribution */
    int64_t began_us, added_us;
    struct delivery *next_spare;
} delivery;

typedef struct worker_stream {
    gw_reducer *reducer;
    gw_stream *stream;
    uint32_t worker;
    bool wants_keepalives;
    uint64_t added_bytes, padding_bytes;
} worker_stream;

struct gw_reducer {
    gw_server_resources *resources;
    gw_shard *shard;
    const gw_layout *layout;
    uint64_t job_id, generation, seed, reserved_bytes;
    worker_stream *workers; /* by worker, so with gaps */
    uint32_t worker_count, workers_expected;
    sum_buffer **open_sums; /* by chunk */
    gw_result_feed **feeds;
    size_t feed_count;

    /* Reused last in, first out: while workers keep pace, the same few stay in cache. */
    sum_buffer *spare_buffers;
    delivery *spare_deliveries;
    size_t values_bytes, result_bytes;
    uint32_t extra_buffers_allowed;

    gw_link_meter link_meter;
    uint64_t probe_bytes; /* that each stream may carry */
    uint32_t chunk_count; /* in its shard */
    uint64_t result_count;

    uint32_t in_flight; /* contributions on the lanes, and results on the network */
    bool closed;
};

static void keep_buffer(gw_reducer *reducer, sum_buffer *buffer) {
    buffer->next_spare = reducer->spare_buffers;
    reducer->spare_buffers = buffer;
}

static void keep_delivery(gw_reducer *reducer, delivery *done) {
    gw_message_release(done->message);
    done->next_spare = reducer->spare_deliveries;
    reducer->spare_deliveries = done;
}

static void destroy_if_unused(gw_reducer *reducer) {
    if (!reducer->closed || reducer->in_flight > 0)
        return;
    for (uint32_t chunk = 0; reducer->open_sums && chunk < reducer->layout->chunk_count; chunk++)
        if (reducer->open_sums[chunk])
            keep_buffer(reducer, reducer->open_sums[chunk]);
    for (sum_buffer *buffer; (buffer = reducer->spare_buffers); free(buffer)) {
        reducer->spare_buffers = buffer->next_spare;
        free(buffer->sum.values);
    }
    for (delivery *spare; (spare = reducer->spare_deliveries); free(spare))
        reducer->spare_deliveries = spare->next_spare;
    gw_shard_destroy(reducer->shard);
    gw_link_meter_free(&reducer->link_meter);
    free(reducer->open_sums);
    free(reducer->workers);
    free(reducer->feeds);
    free(reducer);
}

static void result_left(void *context) {
    sum_buffer *buffer = context;
    gw_trace_note(&buffer->leaving);
    keep_buffer(buffer->reducer, buffer);
    buffer->reducer->in_flight--;
    destroy_if_unused(buffer->reducer);
}

static gw_status add_buffer(gw_reducer *reducer, gw_error *error) {
    sum_buffer *buffer;
    GW_TRY(GW_NEW(buffer, 1, error));
    uint8_t *memory = gw_allocate_aligned(reducer->values_bytes + reducer->result_bytes, error);
    if (!memory) {
        free(buffer);
        return GW_EXHAUSTED;
    }
    *buffer = (sum_buffer){
        .reducer = reducer,
        .sum = {.values = (float *)memory,
                .result = memory + (reducer->result_bytes ? reducer->values_bytes : 0)},
        .loan.returned = {.run = result_left, .context = buffer}};
    keep_buffer(reducer, buffer);
    return GW_OK;
}

static bool charge(gw_reducer *reducer, uint64_t bytes) {
    if (bytes > reducer->resources->free_bytes)
        return false;
    reducer->resources->free_bytes -= bytes;
    reducer->reserved_bytes += bytes;
    return true;
}

/* gRPC may hand a result's memory back only after the next step has begun. */
static gw_status add_extra_buffer(gw_reducer *reducer, gw_error *error) {
    if (reducer->extra_buffers_allowed == 0 ||
        !charge(reducer, reducer->values_bytes + reducer->result_bytes))
        return gw_fail(error, GW_EXHAUSTED, "unread results fill the server's memory for this job");
    reducer->extra_buffers_allowed--;
    return add_buffer(reducer, error);
}

static gw_status reserve(gw_reducer *reducer, uint32_t server, gw_error *error) {
    const gw_layout *layout = reducer->layout;
    uint32_t chunks = 0, most_values = 0;
    for (uint32_t i = 0; i < layout->chunk_count; i++) {
        if (layout->chunks[i].server == server) {
            chunks++;
            most_values = GW_MAX(most_values, layout->chunks[i].values);
        }
    }
    reducer->values_bytes = GW_ROUND_UP(most_values * sizeof(float), 64);
    reducer->result_bytes = layout->codec == GW_CODEC_NONE ? 0 : layout->most_chunk_bytes;
    uint64_t bytes = chunks * (reducer->values_bytes + reducer->result_bytes) + HOLD_BYTES +
                     (uint64_t)reducer->worker_count * layout->most_chunk_bytes;
    reducer->resources->refused_bytes = bytes > reducer->resources->free_bytes ? bytes : 0;
    if (!charge(reducer, bytes))
        return gw_fail(error, GW_EXHAUSTED,
                       "its shard needs %s, and %s of its --memory is free: raise that, or add "
                       "servers",
                       gw_bytes_text((double)bytes).text,
                       gw_bytes_text((double)reducer->resources->free_bytes).text);
    reducer->extra_buffers_allowed = reducer->chunk_count = chunks;
    while (chunks-- > 0)
        GW_TRY(add_buffer(reducer, error));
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

/* A worker's stream has the number of its lowest slot. */
static gw_status measure_link(gw_reducer *reducer, const Gw__Plan *plan, uint32_t server,
                              gw_error *error) {
    reducer->probe_bytes = plan->servers[server]->probe_bytes;
    if (plan->n_slot_hosts != plan->n_slot_workers)
        return GW_OK;
    GW_TRY(gw_link_meter_init(&reducer->link_meter, plan, server, reducer->worker_count,
                              gw_now_us(), gw_thread_load_now(), error));
    for (uint32_t slot = 0; slot < reducer->worker_count; slot++)
        if (plan->slot_hosts[slot] != plan->servers[server]->host)
            gw_link_meter_watch(&reducer->link_meter, slot);
    return GW_OK;
}

gw_status gw_reducer_create(gw_server_resources *resources, const Gw__Plan *plan, uint32_t server,
                            gw_reducer **out, gw_error *error) {
    gw_reducer *reducer;
    GW_TRY(GW_NEW(reducer, 1, error));
    *reducer = (gw_reducer){.resources = resources,
                            .job_id = plan->job_id,
                            .generation = plan->generation,
                            .seed = plan->seed};
    if (gw_shard_create(plan, server, HOLD_BYTES, &reducer->shard, error) ||
        GW_NEW(reducer->workers, plan->n_slot_workers, error))
        goto fail;
    reducer->worker_count = (uint32_t)plan->n_slot_workers;
    for (uint32_t slot = 0, worker; slot < reducer->worker_count; slot++)
        reducer->workers_expected +=
            gw_shard_find_worker(reducer->shard, plan->slot_workers[slot], &worker) &&
            worker == slot;
    reducer->layout = gw_shard_layout(reducer->shard);
    if (GW_NEW(reducer->open_sums, reducer->layout->chunk_count, error) ||
        measure_link(reducer, plan, server, error) || reserve(reducer, server, error) ||
        add_feeds(reducer, plan, server, error))
        goto fail;
    *out = reducer;
    return GW_OK;
fail:
    gw_reducer_close(reducer);
    return gw_error_status(error);
}

static void drop_all(gw_reducer *reducer, gw_contribution *list) {
    for (gw_contribution *next; list; list = next) {
        next = list->next;
        keep_delivery(reducer, (delivery *)list);
    }
}

void gw_reducer_close(gw_reducer *reducer) {
    if (!reducer)
        return;
    for (uint32_t i = 0; i < reducer->worker_count; i++)
        gw_stream_abort(reducer->workers[i].stream);
    reducer->worker_count = 0;
    while (reducer->feed_count > 0)
        gw_result_feed_close(reducer->feeds[--reducer->feed_count]);
    if (reducer->shard)
        drop_all(reducer, gw_shard_abandon(reducer->shard));
    reducer->resources->free_bytes += reducer->reserved_bytes;
    reducer->closed = true;
    destroy_if_unused(reducer);
}

static void send_timed(const worker_stream *to, Gw__Result message, gw_loan *payload) {
    Gw__Timing timing;
    message.timing =
        gw_link_meter_stamp(&to->reducer->link_meter, to->worker, gw_now_us(), &timing);
    gw_stream_send(to->stream, &message.base, payload);
}

static void send_result(gw_reducer *reducer, const gw_contribution *last, sum_buffer *buffer) {
    const gw_chunk *chunk = &reducer->layout->chunks[last->chunk];
    Gw__Result result = GW__RESULT__INIT;
    result.job_id = reducer->job_id;
    result.generation = reducer->generation;
    result.step = last->step;
    result.chunk = last->chunk;
    result.codec = (Gw__Codec)chunk->result_coding.codec;
    result.non_finite = buffer->sum.is_finite ? NULL : &buffer->sum.origin;
    gw_server_metrics *metrics = &reducer->resources->metrics;
    buffer->leaving = (gw_trace_span){"send result", gw_trace_now_us(), last->step,
                                      "chunk",       last->chunk,       .is_elsewhere = true};
    reducer->in_flight++;
    gw_loan_begin(&buffer->loan, reducer->resources->loop,
                  (gw_piece){buffer->sum.result, chunk->result_bytes});
    for (uint32_t i = 0; i < reducer->worker_count; i++) {
        if (!reducer->workers[i].stream)
            continue;
        result.added_bytes = reducer->workers[i].added_bytes;
        send_timed(&reducer->workers[i], result, &buffer->loan);
        metrics->sent_bytes += chunk->result_bytes;
    }
    for (size_t i = 0; i < reducer->feed_count; i++)
        gw_result_feed_send(reducer->feeds[i], &result, buffer->loan.memory);
    if (++reducer->result_count % reducer->chunk_count == 0 &&
        gw_link_meter_count_step(&reducer->link_meter, gw_now_us()))
        gw_link_meter_read(&reducer->link_meter, gw_now_us(), gw_thread_load_now());
    gw_loan_end(&buffer->loan);
}

static void send_receipt(const worker_stream *to, uint64_t pong) {
    Gw__Result receipt = GW__RESULT__INIT;
    receipt.added_bytes = to->added_bytes;
    receipt.pong = pong;
    if (to->stream)
        send_timed(to, receipt, NULL);
}

static gw_status return_padding(worker_stream *to, size_t bytes, gw_error *error) {
    to->padding_bytes += GW_MAX(bytes, 1);
    if (bytes > GW_MOST_PADDING_BYTES || to->padding_bytes > to->reducer->probe_bytes)
        return gw_fail(error, GW_INVALID, "this is more padding than the plan allows");
    Gw__Result answer = GW__RESULT__INIT;
    answer.added_bytes = to->added_bytes;
    answer.is_padding = true;
    answer.payload = gw_padding(bytes);
    gw_stream_send(to->stream, &answer.base, NULL);
    return GW_OK;
}

static void update_flow_control(gw_reducer *reducer, uint32_t worker) {
    if (worker >= reducer->worker_count || !reducer->workers[worker].stream)
        return;
    bool is_paused = !gw_shard_has_room_for(reducer->shard, worker);
    gw_link_meter_pause(&reducer->link_meter, worker, is_paused, gw_now_us());
    gw_stream_pause(reducer->workers[worker].stream, is_paused);
}

static void add(delivery *due) {
    const gw_contribution *contribution = &due->contribution;
    due->began_us = gw_now_us();
    gw_chunk_sum_add(&due->buffer->sum, due->reducer->layout, due->reducer->seed, contribution);
    due->added_us = gw_now_us();
    GW_TRACE("sum", due->began_us, contribution->step, "chunk", contribution->chunk);
}

static void count(const delivery *added) {
    gw_server_metrics *metrics = &added->reducer->resources->metrics;
    metrics->received_bytes += added->contribution.payload.remaining;
    gw_histogram_add(&metrics->sums, (double)(added->added_us - added->began_us) / 1e6);
    if (added->contribution.first)
        added->buffer->began_us = added->began_us;
    if (added->contribution.last)
        gw_histogram_add(&metrics->chunks,
                         (double)(added->added_us - added->buffer->began_us) / 1e6);
}

static void finish(delivery *added) {
    gw_reducer *reducer = added->reducer;
    count(added);
    worker_stream *from = &reducer->workers[added->contribution.worker];
    from->added_bytes += added->contribution.payload.remaining;
    if (added->contribution.last)
        send_result(reducer, &added->contribution, added->buffer);
    else if (added->wants_receipt && !reducer->closed)
        send_receipt(from, 0);
    if (gw_shard_added(reducer->shard, &added->contribution))
        for (uint32_t worker = 0; worker < reducer->worker_count; worker++)
            update_flow_control(reducer, worker);
    else
        update_flow_control(reducer, added->contribution.worker);
    keep_delivery(reducer, added);
}

static void back_from_lane(void *context) {
    gw_reducer *reducer = ((delivery *)context)->reducer;
    finish(context);
    reducer->in_flight--;
    destroy_if_unused(reducer);
}

static void add_on_lane(void *context) {
    delivery *due = context;
    add(due);
    due->task.run = back_from_lane;
    gw_loop_post(due->reducer->resources->loop, &due->task);
}

static void dispatch(gw_reducer *reducer, delivery *due) {
    const gw_contribution *contribution = &due->contribution;
    sum_buffer **open = &reducer->open_sums[contribution->chunk];
    if (contribution->first) {
        *open = reducer->spare_buffers;
        reducer->spare_buffers = (*open)->next_spare;
    }
    due->buffer = *open;
    if (contribution->last)
        *open = NULL;

    const gw_server_resources *resources = reducer->resources;
    if (resources->lane_count == 0) {
        add(due);
        finish(due);
        return;
    }
    /* A chunk keeps to one lane, which keeps its order. A server's chunk numbers tend to share a
     * stride, so they are scattered first. */
    uint64_t scattered = (uint32_t)(contribution->chunk * 0x9e3779b9U);
    due->task = (gw_task){.run = add_on_lane, .context = due};
    reducer->in_flight++;
    gw_lane_post(resources->lanes[scattered * resources->lane_count >> 32], &due->task);
}

static gw_status parse(const worker_stream *from, gw_message *message, delivery *out,
                       gw_error *error) {
    gw_arena arena;
    gw_arena_init(&arena);
    gw_reader payload;
    const Gw__Contribution *header = gw_unpack(
        gw_message_reader(message), &gw__contribution__descriptor, &arena, &payload, error);
    gw_status status = header ? GW_OK : GW_INVALID;
    out->wants_receipt = header && header->wants_receipt;
    out->ping = header ? header->ping : 0;
    out->is_padding = header && header->is_padding;
    if (header)
        gw_link_meter_hear(&from->reducer->link_meter, from->worker, header->timing,
                           payload.remaining, gw_now_us());
    if (header)
        out->contribution = (gw_contribution){.job_id = header->job_id,
                                              .generation = header->generation,
                                              .step = header->step,
                                              .weight = header->weight,
                                              .chunk = header->chunk,
                                              .slot = header->slot,
                                              .worker = from->worker,
                                              .codec = (gw_codec)header->codec,
                                              .is_weighted = header->is_weighted,
                                              .payload = payload};
    gw_arena_clear(&arena);
    return status;
}

static gw_status take(worker_stream *from, gw_message *message, gw_error *error) {
    gw_reducer *reducer = from->reducer;
    delivery *arrived = reducer->spare_deliveries;
    if (arrived) {
        reducer->spare_deliveries = arrived->next_spare;
    } else if (GW_NEW(arrived, 1, error) != GW_OK) {
        gw_message_release(message);
        return GW_EXHAUSTED;
    }
    *arrived = (delivery){.reducer = reducer, .message = message};
    gw_offer_outcome outcome = {.ignored = true};
    gw_status status = parse(from, message, arrived, error);
    if (arrived->ping) {
        send_receipt(from, arrived->ping);
        keep_delivery(reducer, arrived);
        return GW_OK;
    }
    if (arrived->is_padding) {
        status = return_padding(from, arrived->contribution.payload.remaining, error);
        keep_delivery(reducer, arrived);
        return status;
    }
    if (status == GW_OK && arrived->contribution.slot == 0 && !reducer->spare_buffers)
        status = add_extra_buffer(reducer, error);
    if (status == GW_OK)
        status = gw_shard_offer(reducer->shard, &arrived->contribution, &outcome, error);
    if (outcome.ignored)
        keep_delivery(reducer, arrived);
    for (gw_contribution *due = outcome.due, *next; due; due = next) {
        next = due->next;
        dispatch(reducer, (delivery *)due);
    }
    return status;
}

static void received(void *context, gw_message *message) {
    worker_stream *from = context;
    gw_error error;
    if (take(from, message, &error) == GW_OK) {
        update_flow_control(from->reducer, from->worker);
    } else {
        gw_stream_close(from->stream, &error);
        from->stream = NULL;
    }
}

/* The coordinator hears of a lost worker by itself, and of a lost link from the worker. */
static void ended(void *context, const gw_error *why) {
    ((worker_stream *)context)->stream = NULL;
}

void gw_reducer_admit(gw_reducer *reducer, const Gw__Contribution *header, gw_stream *stream,
                      gw_message *first) {
    static const gw_stream_handler handler = {received, ended};
    uint32_t worker;
    for (size_t i = 0; i < reducer->feed_count; i++) {
        if (gw_result_feed_admit(reducer->feeds[i], header->process_id, stream)) {
            gw_message_release(first);
            return;
        }
    }
    if (!gw_shard_find_worker(reducer->shard, header->process_id, &worker) ||
        reducer->workers[worker].reducer) {
        gw_message_release(first);
        gw_stream_close(stream, &(gw_error){GW_INVALID, "this process is not in the plan, or has "
                                                        "opened its stream before"});
        return;
    }
    reducer->workers_expected--;
    reducer->workers[worker] = (worker_stream){reducer, stream, worker, header->is_greeting};
    gw_stream_handle(stream, &handler, &reducer->workers[worker]);
    if (header->is_greeting)
        gw_link_meter_hear(&reducer->link_meter, worker, header->timing, 0, gw_now_us());
    if (header->is_greeting && header->ping)
        send_receipt(&reducer->workers[worker], header->ping);
    if (header->is_greeting)
        gw_message_release(first);
    else
        received(&reducer->workers[worker], first);
}

bool gw_reducer_expects_workers(const gw_reducer *reducer) {
    return reducer->workers_expected > 0;
}

Gw__LinkReading *gw_reducer_take_link_reading(gw_reducer *reducer) {
    return gw_link_meter_take(&reducer->link_meter);
}

void gw_reducer_send_keepalives(gw_reducer *reducer) {
    for (uint32_t i = 0; i < reducer->worker_count; i++)
        if (reducer->workers[i].wants_keepalives)
            send_receipt(&reducer->workers[i], 0);
}
