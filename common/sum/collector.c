#include "common/sum/collector.h"

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/wire/link_meter.h"
#include "common/wire/padding.h"

typedef struct worker_stream {
    gw_collector *collector;
    gw_stream *stream;
    uint32_t worker;
    bool wants_keepalives;
    uint64_t added_bytes, padding_bytes;
} worker_stream;

struct gw_collector {
    gw_adder *adder;
    const gw_shard *shard;
    gw_collector_events events;
    worker_stream *workers; /* by worker, so with gaps */
    uint32_t worker_count, workers_expected;

    gw_link_meter link_meter;
    uint64_t probe_bytes; /* that each stream may carry */
    uint64_t result_count;
};

static void send_timed(const worker_stream *to, Gw__Result message, gw_loan *payload) {
    Gw__Timing timing;
    message.added_bytes = to->added_bytes;
    message.timing =
        gw_link_meter_stamp(&to->collector->link_meter, to->worker, gw_now_us(), &timing);
    gw_stream_send(to->stream, &message.base, payload);
}

uint32_t gw_collector_send_result(gw_collector *collector, const Gw__Result *result,
                                  gw_loan *payload) {
    uint32_t count = 0;
    Gw__Result mean = GW__RESULT__INIT; /* without what was meant for a summing worker alone */
    mean.job_id = result->job_id;
    mean.generation = result->generation;
    mean.step = result->step;
    mean.chunk = result->chunk;
    mean.codec = result->codec;
    mean.non_finite = result->non_finite;
    for (uint32_t i = 0; i < collector->worker_count; i++) {
        if (!collector->workers[i].stream)
            continue;
        send_timed(&collector->workers[i], mean, payload);
        count++;
    }
    if (++collector->result_count % gw_shard_measure(collector->shard).chunks == 0 &&
        gw_link_meter_count_step(&collector->link_meter, gw_now_us()))
        gw_link_meter_read(&collector->link_meter, gw_now_us(), gw_thread_load_now());
    return count;
}

static void send_receipt(const worker_stream *to, uint64_t pong) {
    Gw__Result receipt = GW__RESULT__INIT;
    receipt.pong = pong;
    if (to->stream)
        send_timed(to, receipt, NULL);
}

static gw_status return_padding(worker_stream *to, size_t bytes, gw_error *error) {
    to->padding_bytes += GW_MAX(bytes, 1);
    if (bytes > GW_MOST_PADDING_BYTES || to->padding_bytes > to->collector->probe_bytes)
        return gw_fail(error, GW_INVALID, "this is more padding than the plan allows");
    Gw__Result answer = GW__RESULT__INIT;
    answer.added_bytes = to->added_bytes;
    answer.is_padding = true;
    answer.payload = gw_padding(bytes);
    gw_stream_send(to->stream, &answer.base, NULL);
    return GW_OK;
}

static void update_flow_control(gw_collector *collector, uint32_t worker) {
    if (!collector->workers[worker].stream)
        return;
    bool is_paused = !gw_shard_has_room_for(collector->shard, worker);
    gw_link_meter_pause(&collector->link_meter, worker, is_paused, gw_now_us());
    gw_stream_pause(collector->workers[worker].stream, is_paused);
}

/* A mean is a receipt too, but a partial sum leaves in the other direction. */
static void counted(void *context, const gw_addition *addition, bool has_made_room) {
    gw_collector *collector = context;
    const gw_contribution *contribution = &addition->contribution;
    worker_stream *from = &collector->workers[contribution->worker];
    from->added_bytes += contribution->bytes;
    if (addition->wants_receipt && (!contribution->last || addition->sum->arithmetic.is_partial))
        send_receipt(from, 0);
    if (has_made_room)
        for (uint32_t worker = 0; worker < collector->worker_count; worker++)
            update_flow_control(collector, worker);
    else
        update_flow_control(collector, contribution->worker);
}

static void added(void *context, const gw_addition *addition) {
    const gw_collector_events *events = &((gw_collector *)context)->events;
    events->added(events->context, addition);
}

static gw_status growing(void *context, uint64_t bytes, gw_error *error) {
    const gw_collector_events *events = &((gw_collector *)context)->events;
    return events->growing ? events->growing(events->context, bytes, error) : GW_OK;
}

/* A worker's stream has the number of its lowest slot. */
static gw_status measure_link(gw_collector *collector, const Gw__Plan *plan, uint32_t server,
                              gw_error *error) {
    collector->probe_bytes = plan->servers[server]->probe_bytes;
    if (plan->n_slot_hosts != plan->n_slot_workers)
        return GW_OK;
    GW_TRY(gw_link_meter_init(&collector->link_meter, plan, server, collector->worker_count,
                              gw_now_us(), gw_thread_load_now(), error));
    for (uint32_t slot = 0; slot < collector->worker_count; slot++)
        if (plan->slot_hosts[slot] != plan->servers[server]->host)
            gw_link_meter_watch(&collector->link_meter, slot);
    return GW_OK;
}

gw_status gw_collector_create(const Gw__Plan *plan, gw_shard_scope scope,
                              gw_summing_threads threads, gw_collector_events events,
                              gw_collector **out, gw_error *error) {
    gw_collector *collector;
    GW_TRY(GW_NEW(collector, 1, error));
    collector->events = events;
    if (gw_adder_create(plan, scope, threads, (gw_adder_events){counted, added, growing, collector},
                        &collector->adder, error) ||
        GW_NEW(collector->workers, plan->n_slot_workers, error))
        goto fail;
    collector->shard = gw_adder_shard(collector->adder);
    collector->worker_count = (uint32_t)plan->n_slot_workers;
    collector->workers_expected = gw_shard_measure(collector->shard).workers;
    if (!scope.summer && measure_link(collector, plan, scope.server, error))
        goto fail;
    *out = collector;
    return GW_OK;
fail:
    gw_collector_close(collector);
    return gw_error_status(error);
}

void gw_collector_close(gw_collector *collector) {
    if (!collector)
        return;
    for (uint32_t i = 0; i < collector->worker_count; i++)
        gw_stream_abort(collector->workers[i].stream);
    gw_adder_close(collector->adder);
    gw_link_meter_free(&collector->link_meter);
    free(collector->workers);
    free(collector);
}

gw_adder *gw_collector_adder(const gw_collector *collector) {
    return collector->adder;
}

/* Takes ownership of the message. */
static gw_status take(worker_stream *from, const Gw__Contribution *header, gw_reader payload,
                      gw_message *message, gw_error *error) {
    gw_collector *collector = from->collector;
    gw_link_meter_hear(&collector->link_meter, from->worker, header->timing, payload.remaining,
                       gw_now_us());
    if (!header->ping && !header->is_padding)
        return gw_adder_offer(collector->adder,
                              &(gw_addition){gw_contribution_of(header, payload, from->worker),
                                             message, .wants_receipt = header->wants_receipt},
                              error);
    gw_message_release(message);
    if (!header->ping)
        return return_padding(from, payload.remaining, error);
    send_receipt(from, header->ping);
    return GW_OK;
}

static void received(void *context, gw_message *message) {
    worker_stream *from = context;
    gw_error error;
    gw_arena arena;
    gw_arena_init(&arena);
    gw_reader payload;
    const Gw__Contribution *header = gw_unpack(
        gw_message_reader(message), &gw__contribution__descriptor, &arena, &payload, &error);
    if (!header)
        gw_message_release(message);
    if (header && take(from, header, payload, message, &error) == GW_OK) {
        update_flow_control(from->collector, from->worker);
    } else {
        gw_stream_close(from->stream, &error);
        from->stream = NULL;
    }
    gw_arena_clear(&arena);
}

/* The coordinator hears of a lost worker by itself, and of a lost link from the worker. */
static void ended(void *context, const gw_error *why) {
    ((worker_stream *)context)->stream = NULL;
}

void gw_collector_admit(gw_collector *collector, const Gw__Contribution *header, gw_stream *stream,
                        gw_message *first) {
    static const gw_stream_handler handler = {received, ended};
    uint32_t worker;
    if (!gw_shard_find_worker(collector->shard, header->process_id, &worker) ||
        collector->workers[worker].collector) {
        gw_message_release(first);
        gw_stream_close(stream, &(gw_error){GW_INVALID, "this process is not in the plan, or has "
                                                        "opened its stream before"});
        return;
    }
    collector->workers_expected--;
    collector->workers[worker] = (worker_stream){collector, stream, worker, header->is_greeting};
    gw_stream_handle(stream, &handler, &collector->workers[worker]);
    if (!header->is_greeting) {
        received(&collector->workers[worker], first);
        return;
    }
    gw_link_meter_hear(&collector->link_meter, worker, header->timing, 0, gw_now_us());
    if (header->ping)
        send_receipt(&collector->workers[worker], header->ping);
    gw_message_release(first);
    update_flow_control(collector, worker);
}

bool gw_collector_expects_workers(const gw_collector *collector) {
    return collector->workers_expected > 0;
}

Gw__LinkReading *gw_collector_take_link_reading(gw_collector *collector) {
    return gw_link_meter_take(&collector->link_meter);
}

void gw_collector_send_keepalives(gw_collector *collector) {
    for (uint32_t i = 0; i < collector->worker_count; i++)
        if (collector->workers[i].wants_keepalives)
            send_receipt(&collector->workers[i], 0);
}
