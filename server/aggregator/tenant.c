#include "server/aggregator/tenant.h"

#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/base/trace.h"
#include "server/aggregator/chunk_sum.h"

/* Each stream's window absorbs jitter too. Little, so that workers keep pace and sums stay in
 * cache. */
#define HOLD_BYTES GW_MIB

/* A sum, from a chunk's first contribution until its result has left for every worker. */
typedef struct sum_buffer {
    gw_tenant *tenant;
    gw_chunk_sum sum;
    gw_loan loan;
    int64_t began_us;      /* of the sum */
    gw_trace_span leaving; /* of its result */
    struct sum_buffer *next_spare;
} sum_buffer;

/* A contribution, from its arrival until it has been added. */
typedef struct delivery {
    gw_contribution contribution; /* first, so that the shard's lists lead back here */
    gw_tenant *tenant;
    gw_message *message;
    sum_buffer *buffer;
    gw_task task;
    bool wants_receipt;
    uint64_t ping; /* unless 0, it is no contribution */
    int64_t began_us, added_us;
    struct delivery *next_spare;
} delivery;

typedef struct inlet {
    gw_tenant *tenant;
    gw_stream *stream;
    uint32_t worker;
    bool wants_pulses;
    uint64_t added_bytes;
} inlet;

struct gw_tenant {
    gw_premises *premises;
    gw_shard *shard;
    const gw_layout *layout;
    uint64_t job_id, generation, seed, reserved_bytes;
    inlet *inlets; /* by worker, so with gaps */
    uint32_t inlet_count, workers_expected;
    sum_buffer **open_sums; /* by chunk */

    /* Reused last in, first out: while workers keep pace, the same few stay in cache. */
    sum_buffer *spare_buffers;
    delivery *spare_deliveries;
    size_t values_bytes, result_bytes;
    uint32_t extra_buffers_allowed;

    uint32_t away; /* deliveries with the threads, and results with the network */
    bool closed;
};

static void keep_buffer(gw_tenant *tenant, sum_buffer *buffer) {
    buffer->next_spare = tenant->spare_buffers;
    tenant->spare_buffers = buffer;
}

static void keep_delivery(gw_tenant *tenant, delivery *done) {
    gw_message_release(done->message);
    done->next_spare = tenant->spare_deliveries;
    tenant->spare_deliveries = done;
}

static void destroy_if_unused(gw_tenant *tenant) {
    if (!tenant->closed || tenant->away > 0)
        return;
    for (uint32_t chunk = 0; tenant->open_sums && chunk < tenant->layout->chunk_count; chunk++)
        if (tenant->open_sums[chunk])
            keep_buffer(tenant, tenant->open_sums[chunk]);
    for (sum_buffer *buffer; (buffer = tenant->spare_buffers); free(buffer)) {
        tenant->spare_buffers = buffer->next_spare;
        free(buffer->sum.values);
    }
    for (delivery *spare; (spare = tenant->spare_deliveries); free(spare))
        tenant->spare_deliveries = spare->next_spare;
    gw_shard_destroy(tenant->shard);
    free(tenant->open_sums);
    free(tenant->inlets);
    free(tenant);
}

static void result_left(void *context) {
    sum_buffer *buffer = context;
    gw_trace_note(&buffer->leaving);
    keep_buffer(buffer->tenant, buffer);
    buffer->tenant->away--;
    destroy_if_unused(buffer->tenant);
}

static gw_status add_buffer(gw_tenant *tenant, gw_error *error) {
    sum_buffer *buffer;
    GW_TRY(GW_NEW(buffer, 1, error));
    uint8_t *memory = gw_allocate_aligned(tenant->values_bytes + tenant->result_bytes, error);
    if (!memory) {
        free(buffer);
        return GW_EXHAUSTED;
    }
    *buffer =
        (sum_buffer){.tenant = tenant,
                     .sum = {.values = (float *)memory,
                             .result = memory + (tenant->result_bytes ? tenant->values_bytes : 0)},
                     .loan.returned = {.run = result_left, .context = buffer}};
    keep_buffer(tenant, buffer);
    return GW_OK;
}

static bool charge(gw_tenant *tenant, uint64_t bytes) {
    if (bytes > tenant->premises->free_bytes)
        return false;
    tenant->premises->free_bytes -= bytes;
    tenant->reserved_bytes += bytes;
    return true;
}

/* gRPC may hand a result's memory back only after the next step has begun. */
static gw_status add_extra_buffer(gw_tenant *tenant, gw_error *error) {
    if (tenant->extra_buffers_allowed == 0 ||
        !charge(tenant, tenant->values_bytes + tenant->result_bytes))
        return gw_fail(error, GW_EXHAUSTED, "unread results fill the server's memory for this job");
    tenant->extra_buffers_allowed--;
    return add_buffer(tenant, error);
}

static gw_status reserve(gw_tenant *tenant, uint32_t server, gw_error *error) {
    const gw_layout *layout = tenant->layout;
    uint32_t chunks = 0, most_values = 0;
    for (uint32_t i = 0; i < layout->chunk_count; i++) {
        if (layout->chunks[i].server == server) {
            chunks++;
            most_values = GW_MAX(most_values, layout->chunks[i].values);
        }
    }
    tenant->values_bytes = GW_ROUND_UP(most_values * sizeof(float), 64);
    tenant->result_bytes = layout->codec == GW_CODEC_NONE ? 0 : layout->most_chunk_bytes;
    uint64_t bytes = chunks * (tenant->values_bytes + tenant->result_bytes) + HOLD_BYTES +
                     (uint64_t)tenant->inlet_count * layout->most_chunk_bytes;
    tenant->premises->refused_bytes = bytes > tenant->premises->free_bytes ? bytes : 0;
    if (!charge(tenant, bytes))
        return gw_fail(error, GW_EXHAUSTED,
                       "its shard needs %s, and %s of its --memory is free: raise that, or add "
                       "servers",
                       gw_bytes_text((double)bytes).text,
                       gw_bytes_text((double)tenant->premises->free_bytes).text);
    tenant->extra_buffers_allowed = chunks;
    while (chunks-- > 0)
        GW_TRY(add_buffer(tenant, error));
    return GW_OK;
}

gw_status gw_tenant_create(gw_premises *premises, const Gw__Plan *plan, uint32_t server,
                           gw_tenant **out, gw_error *error) {
    gw_tenant *tenant;
    GW_TRY(GW_NEW(tenant, 1, error));
    *tenant = (gw_tenant){.premises = premises,
                          .job_id = plan->job_id,
                          .generation = plan->generation,
                          .seed = plan->seed};
    if (gw_shard_create(plan, server, HOLD_BYTES, &tenant->shard, error) ||
        GW_NEW(tenant->inlets, plan->n_slot_workers, error))
        goto fail;
    tenant->inlet_count = (uint32_t)plan->n_slot_workers;
    for (uint32_t slot = 0, worker; slot < tenant->inlet_count; slot++)
        tenant->workers_expected +=
            gw_shard_find_worker(tenant->shard, plan->slot_workers[slot], &worker) &&
            worker == slot;
    tenant->layout = gw_shard_layout(tenant->shard);
    if (GW_NEW(tenant->open_sums, tenant->layout->chunk_count, error) ||
        reserve(tenant, server, error))
        goto fail;
    *out = tenant;
    return GW_OK;
fail:
    gw_tenant_close(tenant);
    return gw_error_status(error);
}

static void drop_all(gw_tenant *tenant, gw_contribution *list) {
    for (gw_contribution *next; list; list = next) {
        next = list->next;
        keep_delivery(tenant, (delivery *)list);
    }
}

void gw_tenant_close(gw_tenant *tenant) {
    if (!tenant)
        return;
    for (uint32_t i = 0; i < tenant->inlet_count; i++)
        gw_stream_abort(tenant->inlets[i].stream);
    tenant->inlet_count = 0;
    if (tenant->shard)
        drop_all(tenant, gw_shard_abandon(tenant->shard));
    tenant->premises->free_bytes += tenant->reserved_bytes;
    tenant->closed = true;
    destroy_if_unused(tenant);
}

static void send_result(gw_tenant *tenant, const gw_contribution *last, sum_buffer *buffer) {
    const gw_chunk *chunk = &tenant->layout->chunks[last->chunk];
    Gw__Result result = GW__RESULT__INIT;
    result.job_id = tenant->job_id;
    result.generation = tenant->generation;
    result.step = last->step;
    result.chunk = last->chunk;
    result.codec = (Gw__Codec)chunk->result_coding.codec;
    result.non_finite = buffer->sum.is_finite ? NULL : &buffer->sum.origin;
    gw_server_metrics *metrics = &tenant->premises->metrics;
    buffer->leaving = (gw_trace_span){"send result", gw_trace_now_us(), last->step,
                                      "chunk",       last->chunk,       .is_elsewhere = true};
    tenant->away++;
    gw_loan_begin(&buffer->loan, tenant->premises->loop,
                  (gw_piece){buffer->sum.result, chunk->result_bytes});
    for (uint32_t i = 0; i < tenant->inlet_count; i++) {
        if (!tenant->inlets[i].stream)
            continue;
        result.added_bytes = tenant->inlets[i].added_bytes;
        gw_stream_send(tenant->inlets[i].stream, &result.base, &buffer->loan);
        metrics->sent_bytes += chunk->result_bytes;
    }
    gw_loan_end(&buffer->loan);
}

static void send_receipt(const inlet *to, uint64_t pong) {
    Gw__Result receipt = GW__RESULT__INIT;
    receipt.added_bytes = to->added_bytes;
    receipt.pong = pong;
    if (to->stream)
        gw_stream_send(to->stream, &receipt.base, NULL);
}

static void regulate(gw_tenant *tenant, uint32_t worker) {
    if (worker < tenant->inlet_count && tenant->inlets[worker].stream)
        gw_stream_pause(tenant->inlets[worker].stream,
                        !gw_shard_has_room_for(tenant->shard, worker));
}

static void add(delivery *due) {
    const gw_contribution *contribution = &due->contribution;
    due->began_us = gw_now_us();
    gw_chunk_sum_add(&due->buffer->sum, due->tenant->layout, due->tenant->seed, contribution);
    due->added_us = gw_now_us();
    GW_TRACE("sum", due->began_us, contribution->step, "chunk", contribution->chunk);
}

static void count(const delivery *added) {
    gw_server_metrics *metrics = &added->tenant->premises->metrics;
    metrics->received_bytes += added->contribution.payload.remaining;
    gw_histogram_add(&metrics->sums, (double)(added->added_us - added->began_us) / 1e6);
    if (added->contribution.first)
        added->buffer->began_us = added->began_us;
    if (added->contribution.last)
        gw_histogram_add(&metrics->chunks,
                         (double)(added->added_us - added->buffer->began_us) / 1e6);
}

static void finish(delivery *added) {
    gw_tenant *tenant = added->tenant;
    count(added);
    inlet *from = &tenant->inlets[added->contribution.worker];
    from->added_bytes += added->contribution.payload.remaining;
    if (added->contribution.last)
        send_result(tenant, &added->contribution, added->buffer);
    else if (added->wants_receipt && !tenant->closed)
        send_receipt(from, 0);
    if (gw_shard_added(tenant->shard, &added->contribution))
        for (uint32_t worker = 0; worker < tenant->inlet_count; worker++)
            regulate(tenant, worker);
    else
        regulate(tenant, added->contribution.worker);
    keep_delivery(tenant, added);
}

static void back_from_lane(void *context) {
    gw_tenant *tenant = ((delivery *)context)->tenant;
    finish(context);
    tenant->away--;
    destroy_if_unused(tenant);
}

static void add_on_lane(void *context) {
    delivery *due = context;
    add(due);
    due->task.run = back_from_lane;
    gw_loop_post(due->tenant->premises->loop, &due->task);
}

static void dispatch(gw_tenant *tenant, delivery *due) {
    const gw_contribution *contribution = &due->contribution;
    sum_buffer **open = &tenant->open_sums[contribution->chunk];
    if (contribution->first) {
        *open = tenant->spare_buffers;
        tenant->spare_buffers = (*open)->next_spare;
    }
    due->buffer = *open;
    if (contribution->last)
        *open = NULL;

    const gw_premises *premises = tenant->premises;
    if (premises->lane_count == 0) {
        add(due);
        finish(due);
        return;
    }
    /* A chunk keeps to one lane, which keeps its order. A server's chunk numbers tend to share a
     * stride, so they are scattered first. */
    uint64_t scattered = (uint32_t)(contribution->chunk * 0x9e3779b9U);
    due->task = (gw_task){.run = add_on_lane, .context = due};
    tenant->away++;
    gw_lane_post(premises->lanes[scattered * premises->lane_count >> 32], &due->task);
}

static gw_status parse(const inlet *from, gw_message *message, delivery *out, gw_error *error) {
    gw_arena arena;
    gw_arena_init(&arena);
    gw_reader payload;
    const Gw__Contribution *header = gw_unpack(
        gw_message_reader(message), &gw__contribution__descriptor, &arena, &payload, error);
    gw_status status = header ? GW_OK : GW_INVALID;
    out->wants_receipt = header && header->wants_receipt;
    out->ping = header ? header->ping : 0;
    if (header)
        out->contribution = (gw_contribution){.job_id = header->job_id,
                                              .generation = header->generation,
                                              .step = header->step,
                                              .weight = header->weight,
                                              .chunk = header->chunk,
                                              .slot = header->slot,
                                              .worker = from->worker,
                                              .codec = (gw_codec)header->codec,
                                              .payload = payload};
    gw_arena_clear(&arena);
    return status;
}

static gw_status take(const inlet *from, gw_message *message, gw_error *error) {
    gw_tenant *tenant = from->tenant;
    delivery *arrived = tenant->spare_deliveries;
    if (arrived) {
        tenant->spare_deliveries = arrived->next_spare;
    } else if (GW_NEW(arrived, 1, error) != GW_OK) {
        gw_message_release(message);
        return GW_EXHAUSTED;
    }
    *arrived = (delivery){.tenant = tenant, .message = message};
    gw_offer_outcome outcome = {.ignored = true};
    gw_status status = parse(from, message, arrived, error);
    if (arrived->ping) {
        send_receipt(from, arrived->ping);
        keep_delivery(tenant, arrived);
        return GW_OK;
    }
    if (status == GW_OK && arrived->contribution.slot == 0 && !tenant->spare_buffers)
        status = add_extra_buffer(tenant, error);
    if (status == GW_OK)
        status = gw_shard_offer(tenant->shard, &arrived->contribution, &outcome, error);
    if (outcome.ignored)
        keep_delivery(tenant, arrived);
    for (gw_contribution *due = outcome.due, *next; due; due = next) {
        next = due->next;
        dispatch(tenant, (delivery *)due);
    }
    return status;
}

static void received(void *context, gw_message *message) {
    inlet *from = context;
    gw_error error;
    if (take(from, message, &error) == GW_OK) {
        regulate(from->tenant, from->worker);
    } else {
        gw_stream_close(from->stream, &error);
        from->stream = NULL;
    }
}

/* The coordinator hears of a lost worker by itself, and of a lost link from the worker. */
static void ended(void *context, const gw_error *why) {
    ((inlet *)context)->stream = NULL;
}

void gw_tenant_admit(gw_tenant *tenant, const Gw__Contribution *header, gw_stream *stream,
                     gw_message *first) {
    static const gw_stream_handler handler = {received, ended};
    uint32_t worker;
    if (!gw_shard_find_worker(tenant->shard, header->process_id, &worker) ||
        tenant->inlets[worker].tenant) {
        gw_message_release(first);
        gw_stream_close(stream, &(gw_error){GW_INVALID, "this process is not in the plan, or has "
                                                        "opened its stream before"});
        return;
    }
    tenant->workers_expected--;
    tenant->inlets[worker] = (inlet){tenant, stream, worker, header->is_greeting};
    gw_stream_handle(stream, &handler, &tenant->inlets[worker]);
    if (header->is_greeting && header->ping)
        send_receipt(&tenant->inlets[worker], header->ping);
    if (header->is_greeting)
        gw_message_release(first);
    else
        received(&tenant->inlets[worker], first);
}

bool gw_tenant_expects_workers(const gw_tenant *tenant) {
    return tenant->workers_expected > 0;
}

void gw_tenant_pulse(gw_tenant *tenant) {
    for (uint32_t i = 0; i < tenant->inlet_count; i++)
        if (tenant->inlets[i].wants_pulses)
            send_receipt(&tenant->inlets[i], 0);
}
