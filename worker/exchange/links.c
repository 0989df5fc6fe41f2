/* A chunk goes from the outbox into a send buffer, to the encoding thread and back, and then to the
 * network, which returns the buffer when the bytes have left. */
#include "worker/exchange/links.h"

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/trace.h"
#include "common/wire/digest.h"
#include "common/wire/padding.h"
#include "worker/exchange/dial.h"
#include "worker/exchange/window.h"

/* Double buffers: one chunk is encoded while the other is sent. */
#define BUFFERS_PER_LINK 2

typedef struct server_link server_link;

typedef struct send_buffer {
    server_link *link;
    bool out;
    gw_outgoing_chunk outgoing;
    Gw__Contribution header;
    gw_run *runs;
    uint8_t *buffer, *place; /* its own memory, and where this chunk is encoded */
    gw_task task;
    gw_loan loan;
    int64_t sent_us; /* for the trace */
} send_buffer;

struct server_link {
    gw_server_links *links;
    uint32_t server;
    gw_stream *stream;
    gw_window window;
    send_buffer buffers[BUFFERS_PER_LINK];
};

/* The links of one plan. They outlast it for as long as a write to a frozen server holds a buffer.
 */
struct gw_server_links {
    gw_exchange *exchange;
    const gw_layout *layout;
    server_link *servers;
    uint32_t server_count;
    gw_run *runs;    /* each send buffer's, and then those of the result being decoded */
    uint8_t *memory; /* of all send buffers */
    bool is_cut, is_retired;
    uint32_t buffers_out, buffers_unsent; /* the latter still read the layout and the gradients */

    gw_task_queue encoding; /* the encoder's: send buffers that a device is still working on */
    gw_task encoder_failed;
    gw_error encoder_fault;
};

static const gw_chunk *chunk_of(const send_buffer *held) {
    return &held->link->links->layout->chunks[held->outgoing.chunk];
}

static void free_if_unused(gw_server_links *links) {
    if (!links->is_retired || links->buffers_out > 0)
        return;
    links->exchange->caller.staging->release(links->exchange->caller.staging, links->memory);
    free(links->runs);
    free(links->servers);
    free(links);
}

static void buffer_returned(void *context) {
    send_buffer *returned = context;
    gw_server_links *links = returned->link->links;
    gw_exchange *exchange = links->exchange;
    gw_participant *participant = &exchange->plan.participant;
    bool has_left = returned->link->stream != NULL; /* a broken stream drops what it has */
    GW_TRACE("send", returned->sent_us, returned->header.step, "chunk", returned->header.chunk,
             .is_elsewhere = true);
    returned->out = false;
    links->buffers_out--;
    gw_monitor_enter(&exchange->monitor);
    exchange->buffers_out--;
    if (has_left) {
        exchange->progress++;
        gw_link_monitor_moved(&exchange->plan.link_monitor);
        gw_meter_left(&exchange->meter,
                      gw_participant_is_last_turn(participant, returned->outgoing.turn),
                      gw_now_us());
    }
    if (!has_left || gw_participant_sent(participant, returned->header.step, &returned->outgoing))
        gw_monitor_notify(&exchange->monitor);
    gw_monitor_leave(&exchange->monitor);
    if (has_left)
        gw_server_links_pump(exchange);
    else
        free_if_unused(links);
}

static void send_timed(server_link *link, Gw__Contribution message, gw_loan *payload) {
    Gw__Timing timing;
    message.timing = gw_link_meter_stamp(&link->links->exchange->plan.link_meter, link->server,
                                         gw_now_us(), &timing);
    gw_stream_send(link->stream, &message.base, payload);
}

static void send_from(send_buffer *ready, const void *payload) {
    gw_server_links *links = ready->link->links;
    gw_exchange *exchange = links->exchange;
    ready->sent_us = gw_trace_now_us();
    gw_loan_begin(&ready->loan, exchange->loop, (gw_piece){payload, chunk_of(ready)->bytes});
    if (ready->link->stream) {
        gw_monitor_enter(&exchange->monitor);
        gw_meter_leaving(
            &exchange->meter, chunk_of(ready),
            gw_participant_is_last_turn(&exchange->plan.participant, ready->outgoing.turn),
            gw_now_us());
        gw_monitor_leave(&exchange->monitor);
        send_timed(ready->link, ready->header, &ready->loan);
    }
    gw_loan_end(&ready->loan);
    if (--links->buffers_unsent == 0 && links->is_cut) /* the next plan may be waiting for that */
        gw_loop_post(exchange->loop, &exchange->pump);
}

static void send_encoded(void *context) {
    send_from(context, ((send_buffer *)context)->place);
}

static void begin_encoding(send_buffer *taken) {
    gw_server_links *links = taken->link->links;
    gw_staging *staging = links->exchange->caller.staging;
    int64_t began_us = gw_trace_now_us();
    staging->encode(staging, chunk_of(taken)->bucket, chunk_of(taken)->coding, taken->runs,
                    chunk_of(taken)->span_count, taken->place);
    GW_TRACE("encode", began_us, taken->header.step, "chunk", taken->header.chunk);
}

static void encoder_failed(void *context) {
    gw_server_links *links = context;
    gw_server_links_cut(links);
    links->exchange->owner.fail(links->exchange->owner.context, &links->encoder_fault);
}

/* On the encoding thread. A device is given all that is waiting before we wait for the device. */
static void encode(void *context) {
    send_buffer *taken = context;
    gw_server_links *links = taken->link->links;
    gw_staging *staging = links->exchange->caller.staging;
    begin_encoding(taken);
    taken->task.run = send_encoded;
    gw_task_queue_push(&links->encoding, &taken->task);
    if (!staging->in_host_memory && gw_lane_has_backlog(links->exchange->encoder))
        return;
    if (links->encoder_fault.status == GW_OK && staging->encoded(staging, &links->encoder_fault))
        gw_loop_post(links->exchange->loop, &links->encoder_failed);
    /* The links may be freed as soon as their last send buffer is back. */
    gw_loop *loop = links->exchange->loop;
    gw_task_queue encoded = links->encoding;
    links->encoding = (gw_task_queue){0};
    for (gw_task *task; (task = gw_task_queue_pop(&encoded));)
        gw_loop_post(loop, task);
}

static void dispatch(send_buffer *taken, uint8_t *kept, bool is_encoded) {
    gw_server_links *links = taken->link->links;
    links->buffers_out++;
    links->buffers_unsent++;
    taken->place = kept ? kept : taken->buffer;
    if (is_encoded) {
        send_encoded(taken);
    } else if (links->layout->codec != GW_CODEC_NONE ||
               !links->exchange->caller.staging->in_host_memory) {
        taken->task = (gw_task){.run = encode, .context = taken};
        gw_lane_post(links->exchange->encoder, &taken->task);
    } else if (!kept && chunk_of(taken)->span_count == 1 && taken->runs[0].values) {
        send_from(taken, taken->runs[0].values);
    } else {
        begin_encoding(taken); /* only a copy, and made here to keep the stream's order */
        send_encoded(taken);
    }
}

static void ping(server_link *link, int64_t now_us) {
    Gw__Contribution message = GW__CONTRIBUTION__INIT;
    message.ping = (uint64_t)now_us;
    send_timed(link, message, NULL);
}

static void fill_link(server_link *link) {
    gw_exchange *exchange = link->links->exchange;
    gw_participant *participant = &exchange->plan.participant;
    if (gw_link_probe_is_running(&exchange->plan.link_probe, link->server))
        return;
    for (send_buffer *each = link->buffers; each < link->buffers + BUFFERS_PER_LINK; each++) {
        if (each->out || !link->stream || !gw_window_is_open(&link->window))
            continue;
        bool is_encoded = false;
        gw_monitor_enter(&exchange->monitor);
        each->out = gw_participant_take(participant, link->server, &each->outgoing, &each->header,
                                        each->runs);
        uint8_t *kept =
            each->out ? gw_participant_place_for(participant, each->outgoing.chunk, &is_encoded)
                      : NULL;
        exchange->buffers_out += each->out;
        gw_monitor_leave(&exchange->monitor);
        if (!each->out)
            return;
        int64_t now_us = gw_now_us();
        if (gw_window_wants_ping(&link->window, now_us))
            ping(link, now_us);
        each->header.wants_receipt = gw_window_take(&link->window, chunk_of(each)->bytes, now_us);
        dispatch(each, kept, is_encoded);
    }
}

static void report_if_due(gw_exchange *exchange) {
    Gw__Report report;
    gw_monitor_enter(&exchange->monitor);
    bool due = gw_plan_state_take_report(&exchange->plan, &report);
    report.sending_us = due ? gw_meter_take_sending_us(&exchange->meter) : 0;
    gw_monitor_leave(&exchange->monitor);
    if (due && gw_link_meter_count_step(&exchange->plan.link_meter, gw_now_us()))
        gw_link_meter_read(&exchange->plan.link_meter, gw_now_us(), gw_thread_load_now());
    if (due && !exchange->is_disconnected)
        exchange->owner.report(exchange->owner.context, &report);
}

static gw_status store_result(server_link *link, const Gw__Result *result, gw_reader payload,
                              gw_error *error) {
    gw_server_links *links = link->links;
    gw_exchange *exchange = links->exchange;
    gw_run *runs = links->runs +
                   (size_t)links->server_count * BUFFERS_PER_LINK * links->layout->most_chunk_spans;
    bool wanted;
    gw_monitor_enter(&exchange->monitor);
    gw_link_monitor_heard(&exchange->plan.link_monitor, link->server);
    gw_status status = gw_participant_check_result(&exchange->plan.participant, link->server,
                                                   result, payload.remaining, &wanted, error);
    const gw_chunk *chunk = wanted ? &links->layout->chunks[result->chunk] : NULL;
    bool is_written =
        wanted && !gw_participant_has_average(&exchange->plan.participant, result->chunk);
    if (is_written)
        gw_exchange_average_runs(exchange, chunk, runs);
    gw_monitor_leave(&exchange->monitor);
    if (!chunk)
        return status;

    int64_t began_us = gw_trace_now_us();
    uint64_t digest = gw_digest(payload, result->chunk);
    if (is_written)
        exchange->caller.staging->decode(exchange->caller.staging, chunk->result_coding, &payload,
                                         runs, chunk->span_count);
    GW_TRACE("decode", began_us, result->step, "chunk", result->chunk);

    gw_monitor_enter(&exchange->monitor);
    exchange->progress++;
    gw_link_monitor_moved(&exchange->plan.link_monitor);
    bool whole = gw_participant_stored(&exchange->plan.participant, result, digest);
    gw_meter_result(&exchange->meter, chunk, whole, gw_now_us());
    if (whole)
        gw_monitor_notify(&exchange->monitor);
    gw_monitor_leave(&exchange->monitor);
    if (whole)
        report_if_due(exchange);
    return GW_OK;
}

static void ended(void *context, const gw_error *why) {
    server_link *link = context;
    link->stream = NULL;
    gw_exchange *exchange = link->links->exchange;
    gw_monitor_enter(&exchange->monitor);
    gw_link_monitor_ended(&exchange->plan.link_monitor, link->server, why->message);
    gw_monitor_leave(&exchange->monitor);
    exchange->owner.link_ended(exchange->owner.context);
}

/* Before the result is decoded, so that the link does not idle meanwhile. */
static void take_receipt(server_link *link, const Gw__Result *result) {
    bool was_open = gw_window_is_open(&link->window);
    int64_t now_us = gw_now_us();
    if (gw_window_hear(&link->window, result->added_bytes, result->pong, now_us))
        ping(link, now_us);
    if (!was_open)
        fill_link(link);
}

/* A probe begins with the stream's first Result, which shows that it is connected. */
static void measure(server_link *link, const Gw__Result *result, size_t payload_bytes) {
    gw_exchange *exchange = link->links->exchange;
    gw_link_probe *probe = &exchange->plan.link_probe;
    int64_t now_us = gw_now_us();
    gw_link_meter_hear(&exchange->plan.link_meter, link->server, result->timing, payload_bytes,
                       now_us);
    if (!gw_link_probe_is_running(probe, link->server))
        return;
    if (result->is_padding) {
        gw_link_probe_hear(probe, link->server, payload_bytes, now_us);
        gw_monitor_enter(&exchange->monitor);
        exchange->progress++;
        gw_monitor_leave(&exchange->monitor);
    }
    for (size_t bytes; (bytes = gw_link_probe_take(probe, link->server, now_us));) {
        Gw__Contribution message = GW__CONTRIBUTION__INIT;
        message.is_padding = true;
        message.payload = gw_padding(bytes);
        gw_stream_send(link->stream, &message.base, NULL);
    }
    fill_link(link);
}

static void received(void *context, gw_message *message) {
    server_link *link = context;
    gw_error error;
    gw_reader payload;
    gw_arena arena;
    gw_arena_init(&arena);
    const Gw__Result *result =
        gw_unpack(gw_message_reader(message), &gw__result__descriptor, &arena, &payload, &error);
    if (result) {
        measure(link, result, payload.remaining);
        take_receipt(link, result);
    }
    if (!result || store_result(link, result, payload, &error) != GW_OK) {
        gw_stream_abort(link->stream);
        ended(link, &error);
    }
    gw_arena_clear(&arena);
    gw_message_release(message);
}

static uint32_t count_workers(const Gw__Plan *plan) {
    uint32_t workers = 0;
    for (size_t slot = 0, first; slot < plan->n_slot_workers; slot++) {
        for (first = 0; plan->slot_workers[first] != plan->slot_workers[slot];)
            first++;
        workers += first == slot;
    }
    return workers;
}

static gw_status connect_link(server_link *link, const Gw__Plan *plan, uint32_t workers,
                              gw_error *error) {
    static const gw_stream_handler handler = {received, ended};
    const Gw__PlannedServer *server = plan->servers[link->server];
    Gw__Contribution greeting;
    GW_TRY(gw_exchange_dial(link->links->exchange, plan, link->server, &link->stream, &greeting,
                            error));
    gw_stream_handle(link->stream, &handler, link);
    if (server->paces)
        link->window = gw_window_for(link->links->layout, link->server, workers);
    greeting.ping = server->paces ? (uint64_t)gw_now_us() : 0;
    if (server->pulses)
        send_timed(link, greeting, NULL);
    return GW_OK;
}

static gw_status open_links(gw_exchange *exchange, const Gw__Plan *plan, gw_error *error) {
    const gw_layout *layout = &exchange->plan.participant.layout;
    GW_TRY(GW_NEW(exchange->links, 1, error));
    gw_server_links *links = exchange->links;
    *links = (gw_server_links){exchange, layout, .encoder_failed = {encoder_failed, links}};
    gw_staging_needs needs = {layout->bucket_count, layout->server_count * BUFFERS_PER_LINK,
                              GW_ROUND_UP((size_t)layout->most_chunk_bytes, 64)};
    GW_TRY(
        exchange->caller.staging->begin(exchange->caller.staging, &needs, &links->memory, error));
    GW_TRY(GW_NEW(links->servers, layout->server_count, error));
    GW_TRY(GW_NEW(links->runs, (size_t)(needs.buffers + 1) * layout->most_chunk_spans, error));
    links->server_count = layout->server_count;
    uint32_t workers = count_workers(plan);
    for (uint32_t server = 0; server < links->server_count; server++) {
        server_link *link = &links->servers[server];
        *link = (server_link){links, .server = server};
        for (size_t i = 0; i < BUFFERS_PER_LINK; i++) {
            size_t index = (size_t)server * BUFFERS_PER_LINK + i;
            link->buffers[i] = (send_buffer){.link = link,
                                             .runs = links->runs + index * layout->most_chunk_spans,
                                             .buffer = links->memory + index * needs.buffer_bytes,
                                             .loan.returned = {buffer_returned, &link->buffers[i]}};
        }
        GW_TRY(connect_link(link, plan, workers, error));
    }
    return GW_OK;
}

void gw_server_links_cut(gw_server_links *links) {
    if (!links || links->is_cut)
        return;
    links->is_cut = true;
    for (uint32_t i = 0; i < links->server_count; i++) {
        gw_stream_abort(links->servers[i].stream);
        links->servers[i].stream = NULL;
    }
    gw_monitor_enter(&links->exchange->monitor);
    gw_meter_abandon(&links->exchange->meter, gw_now_us());
    gw_monitor_leave(&links->exchange->monitor);
}

static void retire_links(gw_exchange *exchange) {
    gw_server_links *links = exchange->links;
    if (!links)
        return;
    exchange->caller.staging->end(exchange->caller.staging);
    exchange->links = NULL;
    links->is_retired = true;
    free_if_unused(links);
}

typedef struct retirement {
    gw_exchange *exchange;
    bool is_done;
} retirement;

static void retire_if_quiet(void *context) {
    retirement *call = context;
    gw_server_links *links = call->exchange->links;
    gw_server_links_cut(links);
    call->is_done = !links || links->buffers_unsent == 0;
    if (call->is_done)
        retire_links(call->exchange);
}

bool gw_server_links_retire(gw_exchange *exchange) {
    retirement call = {exchange};
    gw_loop_call(exchange->loop, retire_if_quiet, &call);
    return call.is_done;
}

static gw_status adopt(gw_exchange *exchange, Gw__Plan **plan, gw_error *error) {
    GW_TRY(gw_plan_state_adopt(&exchange->plan, exchange->caller.staging, plan, error));
    GW_TRY(gw_exchange_check_fit(exchange, *plan, error));
    GW_TRY(gw_meter_begin_plan(&exchange->meter, exchange->plan.participant.layout.bucket_count,
                               error));
    retire_links(exchange);
    GW_TRY(gw_plan_state_measure_links(&exchange->plan, *plan, gw_now_us(), gw_thread_load_now(),
                                       error));
    GW_TRY(gw_plan_state_keep_residuals(&exchange->plan, exchange->caller.staging, error));
    return open_links(exchange, *plan, error);
}

/* If an open exchange cannot adopt the plan, the verdict is set before the lock is released, so
 * that no call uses the half-built plan. */
static void adopt_if_due(gw_exchange *exchange) {
    Gw__Plan *plan = NULL;
    gw_error error;
    gw_monitor_enter(&exchange->monitor);
    bool is_due = exchange->plan.next_plan && exchange->verdict.status == GW_OK &&
                  (exchange->plan.is_fixed || (exchange->is_idle && !exchange->plan.is_stepping));
    bool has_failed = is_due && adopt(exchange, &plan, &error) != GW_OK;
    if (has_failed && exchange->is_open)
        exchange->verdict = error;
    exchange->plan.is_live &= !has_failed;
    exchange->is_open |= is_due && !has_failed;
    gw_monitor_notify(&exchange->monitor);
    gw_monitor_leave(&exchange->monitor);
    gw_wire_free(plan);
    if (has_failed) {
        gw_server_links_cut(exchange->links);
        exchange->owner.fail(exchange->owner.context, &error);
    }
}

/* Only this thread changes `is_live`. */
void gw_server_links_pump(void *context) {
    gw_exchange *exchange = context;
    if (!exchange->plan.is_live) {
        gw_server_links_cut(exchange->links);
        if (!exchange->is_disconnected &&
            (!exchange->links || exchange->links->buffers_unsent == 0))
            adopt_if_due(exchange);
    }
    for (uint32_t i = 0; exchange->links && i < exchange->links->server_count; i++)
        fill_link(&exchange->links->servers[i]);
    report_if_due(exchange);
}

static void nothing(void *context) {
}

bool gw_server_links_destroy(gw_exchange *exchange) {
    int64_t deadline_ms = gw_now_ms() + 2L * GW_DEAD_LINK_MS;
    gw_monitor_enter(&exchange->monitor);
    while (exchange->buffers_out > 0 && gw_monitor_wait(&exchange->monitor, deadline_ms)) {
    }
    bool settled = exchange->buffers_out == 0;
    gw_monitor_leave(&exchange->monitor);
    if (!settled)
        return false;
    if (exchange->loop) /* no task of ours is queued or running after it */
        gw_loop_call(exchange->loop, nothing, NULL);
    retire_links(exchange);
    return true;
}
