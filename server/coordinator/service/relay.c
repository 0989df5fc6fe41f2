#include "server/coordinator/service/relay.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/wire/protocol.h"

/* A source is not read while this much of it waits for the receiver. */
#define HELD_LIMIT_BYTES (4 * GW_MIB)

enum {
    CALL_LIMIT = 256
};

typedef struct gw_relayed_call {
    gw_relay *relay;
    char name[GW_ARTIFACT_NAME_BYTES];
    gw_stream *source, *receiver; /* the second is NULL while the source waits */
    size_t held_bytes;
    bool has_ended;
    struct gw_relayed_call *next;
} relayed_call;

typedef struct held_payload {
    relayed_call *call;
    gw_loan loan;
    uint8_t bytes[];
} held_payload;

static void free_if_unused(relayed_call *call) {
    if (call->has_ended && call->held_bytes == 0)
        free(call);
}

/* Whatever happened, the receiver may try again. */
static void end(relayed_call *call) {
    static const gw_error why = {GW_UNREACHABLE, "the other end of the relay has gone"};
    relayed_call **link = &call->relay->calls;
    while (*link != call)
        link = &(*link)->next;
    *link = call->next;
    call->relay->count--;
    gw_stream_abort(call->source);
    gw_stream_close(call->receiver, &why);
    call->has_ended = true;
    free_if_unused(call);
}

static void payload_left(void *context) {
    held_payload *held = context;
    relayed_call *call = held->call;
    call->held_bytes -= sizeof *held + held->loan.memory.size;
    free(held);
    if (!call->has_ended)
        gw_stream_pause(call->source, call->held_bytes > HELD_LIMIT_BYTES);
    free_if_unused(call);
}

static gw_status pass_delivery(relayed_call *call, gw_reader bytes, gw_arena *arena,
                               gw_error *error) {
    gw_reader payload;
    const Gw__Delivery *delivery =
        gw_unpack(bytes, &gw__delivery__descriptor, arena, &payload, error);
    held_payload *held =
        delivery ? gw_allocate_aligned(sizeof *held + payload.remaining, error) : NULL;
    if (!held)
        return gw_error_status(error);
    *held = (held_payload){call, .loan.returned = {payload_left, held}};
    gw_loan_begin(&held->loan, call->relay->loop, (gw_piece){held->bytes, payload.remaining});
    call->held_bytes += sizeof *held + payload.remaining;
    gw_reader_take(&payload, held->bytes, payload.remaining);
    gw_stream_send(call->receiver, &delivery->base, &held->loan);
    gw_stream_pause(call->source, call->held_bytes > HELD_LIMIT_BYTES);
    gw_loan_end(&held->loan);
    return GW_OK;
}

static void source_said(void *context, gw_message *message) {
    relayed_call *call = context;
    gw_error error;
    gw_arena arena;
    gw_arena_init(&arena);
    if (!call->receiver || pass_delivery(call, gw_message_reader(message), &arena, &error))
        end(call);
    gw_arena_clear(&arena);
    gw_message_release(message);
}

static void receiver_said(void *context, gw_message *message) {
    relayed_call *call = context;
    gw_error error;
    gw_arena arena;
    gw_arena_init(&arena);
    const ProtobufCMessage *request =
        gw_unpack(gw_message_reader(message), &gw__pull_request__descriptor, &arena, NULL, &error);
    if (request)
        gw_stream_send(call->source, request, NULL);
    else
        end(call);
    gw_arena_clear(&arena);
    gw_message_release(message);
}

static void source_ended(void *call, const gw_error *why) {
    ((relayed_call *)call)->source = NULL;
    end(call);
}

static void receiver_ended(void *call, const gw_error *why) {
    ((relayed_call *)call)->receiver = NULL;
    end(call);
}

static void half_closed(void *call) {
    end(call);
}

void gw_relay_add_source(gw_relay *relay, const char *name, gw_stream *stream) {
    static const gw_stream_handler handler = {source_said, source_ended, half_closed};
    relayed_call *call;
    gw_error error = {GW_UNREACHABLE, "it is relaying as many transfers as it can"};
    if (gw_stream_authorize(stream, GW_NODES, &error) || relay->count == CALL_LIMIT ||
        GW_NEW(call, 1, &error)) {
        gw_stream_close(stream, &error);
        return;
    }
    *call = (relayed_call){relay, .source = stream, .next = relay->calls};
    gw_format(call->name, sizeof call->name, "%s", name);
    relay->calls = call;
    relay->count++;
    gw_stream_handle(stream, &handler, call);
}

/* The source that has waited longest is taken, so that several share the receivers. */
void gw_relay_add_receiver(gw_relay *relay, const char *name, gw_stream *stream) {
    static const gw_stream_handler handler = {receiver_said, receiver_ended, half_closed};
    relayed_call *found = NULL;
    gw_error error = {GW_UNREACHABLE, "no source is waiting to be relayed"};
    for (relayed_call *call = relay->calls; call; call = call->next)
        found = !call->receiver && strcmp(call->name, name) == 0 ? call : found;
    if (gw_stream_authorize(stream, GW_NODES, &error) || !found) {
        gw_stream_close(stream, &error);
        return;
    }
    found->receiver = stream;
    gw_stream_handle(stream, &handler, found);
    Gw__PullRequest first = GW__PULL_REQUEST__INIT;
    first.name = found->name;
    gw_stream_send(found->source, &first.base, NULL);
}

void gw_relay_stop(gw_relay *relay) {
    for (relayed_call *call = relay->calls, *next; call; call = next) {
        next = call->next;
        end(call);
    }
}
