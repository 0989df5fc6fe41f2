#include "worker/exchange/neighbours.h"

#include "common/base/memory.h"

typedef struct gw_waiting_neighbour {
    gw_neighbours *owner;
    gw_stream *stream;
    Gw__Contribution greeting; /* without its parts; `is_greeting` is false until it has come */
    struct gw_waiting_neighbour *next;
} waiting_neighbour;

static void forget(void *context, const gw_error *why) {
    waiting_neighbour *gone = context, **link = &gone->owner->waiting;
    while (*link != gone)
        link = &(*link)->next;
    *link = gone->next;
    gone->owner->waiting_count--;
    free(gone);
}

static void refuse(waiting_neighbour *caller, const gw_error *why) {
    gw_stream_close(caller->stream, why);
    forget(caller, NULL);
}

static void admit_if_due(waiting_neighbour *caller) {
    const gw_neighbours *neighbours = caller->owner;
    const Gw__Contribution *greeting = &caller->greeting;
    if (!greeting->is_greeting || greeting->generation > neighbours->generation)
        return;
    if (greeting->job_id != neighbours->job_id || greeting->generation < neighbours->generation ||
        !neighbours->collector) {
        refuse(caller, &(gw_error){GW_INVALID, "this worker does not sum under that plan"});
        return;
    }
    gw_collector_admit(neighbours->collector, greeting, caller->stream, NULL);
    forget(caller, NULL);
}

static void greeted(void *context, gw_message *message) {
    waiting_neighbour *caller = context;
    gw_error error = {GW_INVALID, "a stream to a worker must begin with a greeting"};
    gw_arena arena;
    gw_arena_init(&arena);
    gw_reader payload;
    const Gw__Contribution *first = gw_unpack(
        gw_message_reader(message), &gw__contribution__descriptor, &arena, &payload, &error);
    if (first && first->is_greeting) {
        caller->greeting = (Gw__Contribution){.job_id = first->job_id,
                                              .generation = first->generation,
                                              .process_id = first->process_id,
                                              .is_greeting = true,
                                              .ping = first->ping};
        gw_stream_pause(caller->stream, true);
        admit_if_due(caller);
    } else {
        refuse(caller, &error);
    }
    gw_arena_clear(&arena);
    gw_message_release(message);
}

void gw_neighbours_called(gw_neighbours *neighbours, gw_stream *stream) {
    static const gw_stream_handler handler = {greeted, forget};
    waiting_neighbour *caller;
    gw_error error = {GW_EXHAUSTED, "too many streams are waiting for this worker's next plan"};
    if (neighbours->waiting_count >= GW_SLOT_LIMIT || GW_NEW(caller, 1, &error) != GW_OK) {
        gw_stream_close(stream, &error);
        return;
    }
    *caller = (waiting_neighbour){neighbours, stream, .next = neighbours->waiting};
    neighbours->waiting = caller;
    neighbours->waiting_count++;
    gw_stream_carry_payloads(stream, neighbours->threads);
    gw_stream_handle(stream, &handler, caller);
}

void gw_neighbours_adopt(gw_neighbours *neighbours, const Gw__Plan *plan, gw_collector *collector) {
    neighbours->job_id = plan->job_id;
    neighbours->generation = plan->generation;
    neighbours->collector = collector;
    for (waiting_neighbour *each = neighbours->waiting, *next; each; each = next) {
        next = each->next;
        admit_if_due(each);
    }
}

void gw_neighbours_tick(gw_neighbours *neighbours, int64_t elapsed_ms, int64_t lease_ms) {
    neighbours->since_keepalive_ms += elapsed_ms;
    if (neighbours->since_keepalive_ms < lease_ms / GW_KEEPALIVES_IN_A_LEASE)
        return;
    neighbours->since_keepalive_ms = 0;
    if (neighbours->collector)
        gw_collector_send_keepalives(neighbours->collector);
    Gw__Result keepalive = GW__RESULT__INIT;
    for (waiting_neighbour *each = neighbours->waiting; each; each = each->next)
        if (each->greeting.is_greeting)
            gw_stream_send(each->stream, &keepalive.base, NULL);
}

void gw_neighbours_close(gw_neighbours *neighbours) {
    for (waiting_neighbour *caller; (caller = neighbours->waiting); free(caller)) {
        neighbours->waiting = caller->next;
        gw_stream_abort(caller->stream);
    }
    neighbours->waiting_count = 0;
}
