/* The streams to the servers. A chunk goes from the outbox into a parcel, to the encoding thread
 * and back, and then to the network, which returns the parcel when the bytes have left. */
#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/wire/digest.h"
#include "worker/exchange/exchange_state.h"

/* Double buffers: one chunk is encoded while the other is sent. */
#define PARCELS_PER_LINK 2

typedef struct server_link server_link;

typedef struct parcel {
    server_link *link;
    bool out;
    gw_consignment consignment;
    Gw__Contribution header;
    gw_run *runs;
    uint8_t *buffer;
    gw_task task;
    gw_loan loan;
} parcel;

struct server_link {
    gw_links *links;
    uint32_t server;
    gw_stream *stream;
    char label[GW_NAME_BYTES + GW_ADDRESS_BYTES];
    parcel parcels[PARCELS_PER_LINK];
};

struct gw_links {
    gw_exchange *exchange;
    const gw_layout *layout;
    server_link *servers;
    uint32_t server_count;
    gw_run *runs; /* each parcel's, and then those of the result being decoded */
    bool staging_begun;
    gw_error loss;        /* of a link, until the coordinator has been told */
    uint32_t parcels_out; /* guarded by the exchange's monitor */

    gw_lane *encoder;
    gw_task_queue encoding; /* the encoder's: parcels that a device is still working on */
    gw_task encoder_failed;
    gw_error encoder_fault;
};

static const gw_chunk *chunk_of(const parcel *held) {
    return &held->link->links->layout->chunks[held->consignment.chunk];
}

static void parcel_returned(void *context) {
    parcel *returned = context;
    gw_links *links = returned->link->links;
    gw_exchange *exchange = links->exchange;
    gw_participant *participant = &exchange->participant;
    returned->out = false;
    gw_monitor_enter(&exchange->monitor);
    links->parcels_out--;
    exchange->progress++;
    gw_meter_left(&exchange->meter,
                  gw_participant_is_last_turn(participant, returned->consignment.turn),
                  gw_now_us());
    /* A chunk that a broken stream dropped has not been sent. */
    if (!returned->link->stream ||
        gw_participant_sent(participant, returned->header.step, &returned->consignment))
        gw_monitor_notify(&exchange->monitor);
    gw_monitor_leave(&exchange->monitor);
    if (returned->link->stream)
        gw_links_pump(exchange);
}

static void send_from(parcel *ready, const void *payload) {
    gw_exchange *exchange = ready->link->links->exchange;
    gw_monitor_enter(&exchange->monitor);
    gw_meter_leaving(&exchange->meter, chunk_of(ready),
                     gw_participant_is_last_turn(&exchange->participant, ready->consignment.turn),
                     gw_now_us());
    gw_monitor_leave(&exchange->monitor);
    gw_loan_begin(&ready->loan, exchange->loop, (gw_piece){payload, chunk_of(ready)->bytes});
    if (ready->link->stream)
        gw_stream_send(ready->link->stream, &ready->header.base, &ready->loan);
    gw_loan_end(&ready->loan);
}

static void send_encoded(void *context) {
    send_from(context, ((parcel *)context)->buffer);
}

static void begin_encoding(parcel *taken) {
    gw_links *links = taken->link->links;
    gw_staging *staging = links->exchange->staging;
    staging->encode(staging, chunk_of(taken)->bucket, links->layout->codec, taken->runs,
                    chunk_of(taken)->span_count, taken->buffer);
}

static void encoder_failed(void *context) {
    gw_links *links = context;
    gw_links_cut(links);
    gw_exchange_complain(links->exchange, &links->encoder_fault);
}

/* On the encoding thread. A device is given all that is waiting before we wait for the device. */
static void encode(void *context) {
    parcel *taken = context;
    gw_links *links = taken->link->links;
    gw_staging *staging = links->exchange->staging;
    begin_encoding(taken);
    taken->task.run = send_encoded;
    gw_task_queue_push(&links->encoding, &taken->task);
    if (!staging->in_host_memory && gw_lane_has_backlog(links->encoder))
        return;
    if (links->encoder_fault.status == GW_OK && staging->encoded(staging, &links->encoder_fault))
        gw_loop_post(links->exchange->loop, &links->encoder_failed);
    for (gw_task *task; (task = gw_task_queue_pop(&links->encoding));)
        gw_loop_post(links->exchange->loop, task);
}

static void dispatch(parcel *taken) {
    gw_links *links = taken->link->links;
    if (links->layout->codec != GW_CODEC_NONE || !links->exchange->staging->in_host_memory) {
        taken->task = (gw_task){.run = encode, .context = taken};
        gw_lane_post(links->encoder, &taken->task);
    } else if (chunk_of(taken)->span_count == 1 && taken->runs[0].values) {
        send_from(taken, taken->runs[0].values);
    } else {
        begin_encoding(taken); /* only a copy, and made here to keep the stream's order */
        send_encoded(taken);
    }
}

static void fill_link(server_link *link) {
    gw_exchange *exchange = link->links->exchange;
    for (parcel *each = link->parcels; each < link->parcels + PARCELS_PER_LINK; each++) {
        if (each->out || !link->stream)
            continue;
        gw_monitor_enter(&exchange->monitor);
        each->out = gw_participant_take(&exchange->participant, link->server, &each->consignment,
                                        &each->header, each->runs);
        link->links->parcels_out += each->out;
        gw_monitor_leave(&exchange->monitor);
        if (!each->out)
            return;
        dispatch(each);
    }
}

static void report_if_due(gw_exchange *exchange) {
    Gw__Report report;
    gw_monitor_enter(&exchange->monitor);
    bool due = gw_participant_take_report(&exchange->participant, &report);
    gw_monitor_leave(&exchange->monitor);
    if (due && exchange->session)
        gw_session_send(exchange->session, GW_FROM_NODE(REPORT, report, &report));
}

/* Between steps it can wait: after a job's last step, a lost link does not matter. */
static void report_loss(gw_links *links) {
    gw_exchange *exchange = links->exchange;
    gw_monitor_enter(&exchange->monitor);
    bool in_step = exchange->participant.stage != GW_STAGE_BETWEEN_STEPS;
    gw_monitor_leave(&exchange->monitor);
    if (in_step) {
        gw_exchange_complain(exchange, &links->loss);
        links->loss.status = GW_OK;
    }
}

void gw_links_pump(void *context) {
    gw_exchange *exchange = context;
    if (exchange->links->loss.status != GW_OK)
        report_loss(exchange->links);
    for (uint32_t i = 0; i < exchange->links->server_count; i++)
        fill_link(&exchange->links->servers[i]);
    report_if_due(exchange);
}

static gw_status store_result(server_link *link, const Gw__Result *result, gw_reader payload,
                              gw_error *error) {
    gw_links *links = link->links;
    gw_exchange *exchange = links->exchange;
    gw_run *runs = links->runs +
                   (size_t)links->server_count * PARCELS_PER_LINK * links->layout->most_chunk_spans;
    bool wanted;
    gw_monitor_enter(&exchange->monitor);
    gw_status status = gw_participant_check_result(&exchange->participant, link->server, result,
                                                   payload.remaining, &wanted, error);
    const gw_chunk *chunk = wanted ? &links->layout->chunks[result->chunk] : NULL;
    for (uint32_t i = 0; chunk && i < chunk->span_count; i++) {
        float *average = exchange->averages[chunk->spans[i].tensor];
        runs[i] =
            gw_span_run(&chunk->spans[i], average ? average + chunk->spans[i].offset : NULL, 0);
    }
    gw_monitor_leave(&exchange->monitor);
    if (!chunk)
        return status;

    uint64_t digest = gw_digest(payload, result->chunk);
    exchange->staging->decode(exchange->staging, links->layout->codec, &payload, runs,
                              chunk->span_count);

    gw_monitor_enter(&exchange->monitor);
    exchange->progress++;
    bool whole = gw_participant_stored(&exchange->participant, result, digest);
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
    gw_error_set(&link->links->loss, GW_FAILED, "lost %s: %s", link->label, why->message);
    report_loss(link->links);
}

static void received(void *context, gw_message *message) {
    server_link *link = context;
    gw_error error;
    gw_reader payload;
    gw_arena arena;
    gw_arena_init(&arena);
    const Gw__Result *result =
        gw_unpack(gw_message_reader(message), &gw__result__descriptor, &arena, &payload, &error);
    if (!result || store_result(link, result, payload, &error) != GW_OK) {
        gw_stream_abort(link->stream);
        ended(link, &error);
    }
    gw_arena_clear(&arena);
    gw_message_release(message);
}

static gw_status connect_link(server_link *link, const Gw__PlannedServer *server, gw_error *error) {
    static const gw_stream_handler handler = {received, ended};
    gw_exchange *exchange = link->links->exchange;
    gw_address address;
    gw_format(link->label, sizeof link->label, "%s (%s)", server->name, server->address);
    if (gw_address_parse(server->address, &address, error) ||
        gw_address_check_plain_text(&address, exchange->insecure, error) ||
        gw_stream_open(exchange->loop, &address, GW_METHOD_EXCHANGE, GW_NEVER, &link->stream,
                       error))
        return gw_fail_within(error, "%s", server->name);
    gw_stream_handle(link->stream, &handler, link);
    return GW_OK;
}

gw_status gw_links_open(gw_exchange *exchange, const Gw__Plan *plan, gw_error *error) {
    const gw_layout *layout = &exchange->participant.layout;
    GW_TRY(GW_NEW(exchange->links, 1, error));
    gw_links *links = exchange->links;
    *links = (gw_links){exchange, layout, .encoder_failed = {encoder_failed, links}};
    gw_staging_needs needs = {layout->bucket_count, layout->server_count * PARCELS_PER_LINK,
                              GW_ROUND_UP((size_t)layout->most_chunk_bytes, 64)};
    uint8_t *buffers;
    GW_TRY(GW_NEW(links->servers, layout->server_count, error));
    GW_TRY(GW_NEW(links->runs, (size_t)(needs.buffers + 1) * layout->most_chunk_spans, error));
    GW_TRY(gw_lane_create("gw-encode", &links->encoder, error));
    links->staging_begun = true;
    GW_TRY(exchange->staging->begin(exchange->staging, &needs, &buffers, error));
    links->server_count = layout->server_count;
    for (uint32_t server = 0; server < links->server_count; server++) {
        server_link *link = &links->servers[server];
        *link = (server_link){links, .server = server};
        for (size_t i = 0; i < PARCELS_PER_LINK; i++) {
            size_t index = (size_t)server * PARCELS_PER_LINK + i;
            link->parcels[i] = (parcel){.link = link,
                                        .runs = links->runs + index * layout->most_chunk_spans,
                                        .buffer = buffers + index * needs.buffer_bytes,
                                        .loan.returned = {parcel_returned, &link->parcels[i]}};
        }
        GW_TRY(connect_link(link, plan->servers[server], error));
    }
    return GW_OK;
}

void gw_links_cut(gw_links *links) {
    for (uint32_t i = 0; links && i < links->server_count; i++) {
        gw_stream_abort(links->servers[i].stream);
        links->servers[i].stream = NULL;
    }
}

static void nothing(void *context) {
}

bool gw_links_destroy(gw_links *links) {
    if (!links)
        return true;
    gw_exchange *exchange = links->exchange;
    gw_lane_destroy(links->encoder);
    int64_t deadline_ms = gw_now_ms() + 2L * GW_DEAD_LINK_MS;
    gw_monitor_enter(&exchange->monitor);
    while (links->parcels_out > 0 && gw_monitor_wait(&exchange->monitor, deadline_ms)) {
    }
    bool settled = links->parcels_out == 0;
    gw_monitor_leave(&exchange->monitor);
    if (!settled)
        return false;
    gw_loop_call(exchange->loop, nothing, NULL); /* no task of ours is queued or running after it */
    if (links->staging_begun)
        exchange->staging->end(exchange->staging);
    if (links->server_count > 0)
        exchange->staging->release(exchange->staging, links->servers[0].parcels[0].buffer);
    free(links->runs);
    free(links->servers);
    free(links);
    return true;
}
