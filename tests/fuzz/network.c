#include "tests/fuzz/network.h"

#include <stdlib.h>

#include "common/base/text.h"

fake_network network;

/* Its payload stays lent until it is taken, as with a slow peer. */
typedef struct letter {
    struct letter *next;
    ProtobufCMessage *message;
    gw_loan *payload;
} letter;

struct gw_message {
    gw_piece bytes;
};

/* CMakeLists.txt finds the functions to wrap by this word. */
#define FAKE(name) __typeof__(name) fake_##name __asm__("__wrap_" #name)

FAKE(gw_loop_post);
void fake_gw_loop_post(gw_loop *loop, gw_task *task) {
    gw_task_queue_push(&network.tasks, task);
}

FAKE(gw_loop_unschedule);
void fake_gw_loop_unschedule(gw_loop *loop, gw_timer *timer) {
    gw_timer **link = &network.timers;
    while (*link && *link != timer)
        link = &(*link)->next;
    if (*link)
        *link = timer->next;
}

FAKE(gw_loop_schedule);
void fake_gw_loop_schedule(gw_loop *loop, gw_timer *timer, int64_t delay_ms) {
    fake_gw_loop_unschedule(loop, timer);
    timer->next = network.timers;
    network.timers = timer;
}

FAKE(gw_lane_create);
gw_status fake_gw_lane_create(const char *name, gw_lane **lane, gw_error *error) {
    *lane = NULL;
    return GW_OK;
}

FAKE(gw_lane_post);
void fake_gw_lane_post(gw_lane *lane, gw_task *task) {
    gw_task_queue_push(&network.tasks, task);
}

FAKE(gw_loan_begin);
void fake_gw_loan_begin(gw_loan *loan, gw_loop *loop, gw_piece memory) {
    loan->memory = memory;
    loan->holders = 1;
    network.loans++;
}

FAKE(gw_loan_end);
void fake_gw_loan_end(gw_loan *loan) {
    if (--loan->holders > 0)
        return;
    network.loans--;
    gw_task_queue_push(&network.tasks, &loan->returned);
}

FAKE(gw_message_reader);
gw_reader fake_gw_message_reader(const gw_message *message) {
    return gw_reader_of(&message->bytes);
}

FAKE(gw_message_release);
void fake_gw_message_release(gw_message *message) {
    free((void *)message->bytes.bytes);
    free(message);
}

gw_stream *network_dial(const char *method) {
    if (network.count == END_LIMIT)
        return NULL;
    network.ends[network.count++] = (gw_stream){method, .is_owned = true};
    network.ends[network.count++] = (gw_stream){method, .is_owned = true};
    return &network.ends[network.count - 2];
}

FAKE(gw_stream_open_bulk);
gw_status fake_gw_stream_open_bulk(gw_loop *loop, gw_security security, const gw_address *address,
                                   const char *method, gw_stream **stream, gw_error *error) {
    *stream = network_dial(method);
    return *stream ? GW_OK : gw_fail(error, GW_UNREACHABLE, "connection refused");
}

FAKE(gw_stream_handle);
void fake_gw_stream_handle(gw_stream *stream, const gw_stream_handler *handler, void *context) {
    GW_ASSERT(stream->is_owned);
    stream->handler = handler;
    stream->context = context;
}

FAKE(gw_stream_carry_payloads);
void fake_gw_stream_carry_payloads(gw_stream *stream, uint32_t threads) {
}

FAKE(gw_stream_peer);
void fake_gw_stream_peer(gw_stream *stream, char host[GW_HOST_BYTES]) {
    gw_format(host, GW_HOST_BYTES, "10.0.0.7");
}

FAKE(gw_stream_send);
void fake_gw_stream_send(gw_stream *stream, const ProtobufCMessage *message, gw_loan *payload) {
    gw_error error;
    letter **link = &other_end(stream)->inbox;
    while (*link)
        link = &(*link)->next;
    *link = malloc(sizeof **link);
    GW_ASSERT(stream->is_owned && *link);
    **link = (letter){NULL, gw_wire_copy(message, &error), payload};
    GW_ASSERT((*link)->message);
    if (payload)
        payload->holders++;
}

FAKE(gw_stream_close);
void fake_gw_stream_close(gw_stream *stream, const gw_error *why) {
    if (!stream)
        return;
    GW_ASSERT(stream->is_owned);
    stream->is_owned = false;
    stream->why = why ? *why : (gw_error){GW_OK};
    assert_is_text(stream->why.message);
}

/* Its header needs gRPC's. */
void gw_stream_close_as(gw_stream *stream, int code, const char *why);
FAKE(gw_stream_close_as);
void fake_gw_stream_close_as(gw_stream *stream, int code, const char *why) {
    fake_gw_stream_close(stream, &(gw_error){GW_INVALID, "it was refused"});
}

FAKE(gw_stream_abort);
void fake_gw_stream_abort(gw_stream *stream) {
    fake_gw_stream_close(stream, &(gw_error){GW_UNREACHABLE, "the connection was closed"});
    if (stream)
        other_end(stream)->is_cut = true;
}

static void drop_first(gw_stream *end) {
    letter *first = end->inbox;
    end->inbox = first->next;
    if (first->payload)
        fake_gw_loan_end(first->payload);
    gw_wire_free(first->message);
    free(first);
}

gw_piece network_take(gw_stream *end, bool with_payload) {
    const letter *first = end->inbox;
    if (!first)
        return (gw_piece){0};
    gw_piece bytes = changed_bytes(first->message, (gw_piece){0});
    if (first->payload && with_payload) {
        Gw__Delivery rest = GW__DELIVERY__INIT;
        rest.payload.data = (uint8_t *)first->payload->memory.bytes;
        rest.payload.len = first->payload->memory.size;
        bytes = changed_bytes(&rest, bytes);
    }
    drop_first(end);
    return bytes;
}

void network_deliver(gw_stream *end, gw_piece message) {
    if (!end->is_owned || !end->handler)
        return;
    gw_message *copy = malloc(sizeof *copy);
    uint8_t *bytes = malloc(GW_MAX(message.size, 1));
    GW_ASSERT(copy && bytes);
    if (message.size > 0)
        memcpy(bytes, message.bytes, message.size);
    copy->bytes = (gw_piece){bytes, message.size};
    end->handler->received(end->context, copy);
}

/* A server never hears that a call has ended well. */
void network_end_if_due(gw_stream *end) {
    const gw_stream *other = other_end(end);
    while (end->inbox && (end->is_cut || !end->is_owned))
        drop_first(end);
    if (!end->is_owned || !end->handler || end->inbox || (other->is_owned && !end->is_cut))
        return;
    end->is_owned = false;
    end->why = (gw_error){GW_UNREACHABLE, "the connection was closed"};
    end->handler->ended(end->context, end->is_cut || other < end ? &end->why : &other->why);
}

void network_run_tasks(void) {
    size_t count = 0;
    for (gw_task *task; (task = gw_task_queue_pop(&network.tasks)); task->run(task->context))
        GW_ASSERT(++count < 100000); /* or the driver spins */
}

void network_fire_timers(void) {
    gw_timer *due = network.timers;
    network.timers = NULL;
    for (gw_timer *next; due; due = next) {
        next = due->next;
        due->run(due->context);
    }
}

void network_clear(void) {
    for (size_t i = 0; i < network.count; i++)
        while (network.ends[i].inbox)
            drop_first(&network.ends[i]);
    network_run_tasks();
    GW_ASSERT(network.loans == 0 && !network.timers);
    network.count = 0;
}
