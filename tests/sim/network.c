#include "tests/sim/network.h"

#include <string.h>

#include "tests/sim/loop.h"
#include "tests/sim/observer.h"
#include "tests/sim/trace.h"

enum {
    STUCK_WRITE_MS = 500 /* an aborted write to a peer that is out of reach may keep its memory */
};

typedef struct partition {
    const sim_process *one, *other;
    int64_t until_ms;
    struct partition *next;
} partition;

static const gw_error closed = {GW_UNREACHABLE, "the connection was closed"};
static sim_network_settings settings;
static partition *partitions;

void sim_network_begin(sim_network_settings chosen) {
    settings = chosen;
    partitions = NULL;
    sim_links_begin(chosen.link);
}

int64_t sim_latency_ms(void) {
    return sim_between(0, settings.spike_ms && sim_one_in(32) ? settings.spike_ms
                                                              : settings.latency_ms);
}

static int64_t parted_for_ms(const sim_process *a, const sim_process *b) {
    int64_t until_ms = sim.now_ms;
    for (const partition *each = partitions; each; each = each->next)
        if ((each->one == a && (!each->other || each->other == b)) ||
            (each->one == b && (!each->other || each->other == a)))
            until_ms = GW_MAX(until_ms, each->until_ms);
    return until_ms - sim.now_ms;
}

void sim_partition(const sim_process *one, const sim_process *other, int64_t duration_ms) {
    partition *added = sim_new(1, sizeof *added);
    *added = (partition){one, other, sim.now_ms + duration_ms, partitions};
    partitions = added;
}

bool sim_reaches(const sim_process *from, const sim_process *to) {
    return !to->is_dead && to->frozen_until_ms <= sim.now_ms && parted_for_ms(from, to) == 0;
}

/* ---- Lent memory is read as late as it may be, so a sender that changes it too early is found.
 * ---- */

static void end_loan(void *loan) {
    gw_loan_end(loan);
}

static void copy_payload(gw_message *message, int64_t return_after_ms) {
    gw_loan *loan = message->loan;
    if (!loan)
        return;
    message->loan = NULL;
    memcpy(message->bytes + message->piece.size - loan->memory.size, loan->memory.bytes,
           loan->memory.size);
    if (return_after_ms == 0)
        gw_loan_end(loan);
    else
        sim_after(return_after_ms, loan->loop->process, NULL, end_loan, loan);
}

static void buffer_oldest_payload(void *to) {
    gw_message *message = ((gw_stream *)to)->first;
    while (message && !message->loan)
        message = message->next;
    if (message)
        copy_payload(message, 0);
}

/* ---- Sending and closing. ---- */

/* Keeps the first `kept` of the messages that are on their way to `to`. */
static void drop_messages(gw_stream *to, int64_t kept) {
    gw_message **link = &to->first;
    for (to->last = NULL; *link && !(*link)->is_last && kept-- > 0; link = &(*link)->next)
        to->last = *link;
    for (gw_message *dropped; (dropped = *link); free(dropped)) {
        *link = dropped->next;
        copy_payload(dropped, 0);
    }
}

static void deliver(void *context);

static bool is_held_back(const gw_stream *to) {
    return !to->first || (to->is_paused && !to->first->is_last);
}

static void expect_next(gw_stream *to, int64_t least_ms) {
    if (to->is_due || is_held_back(to))
        return;
    to->is_due = true;
    sim_after(GW_MAX(to->first->due_ms - sim.now_ms, least_ms), to->owner, NULL, deliver, to);
}

/* NULL if nobody will read it. */
static gw_message *post(gw_stream *to, size_t size, int64_t delay_ms, bool is_last) {
    if (to->is_closed || to->is_severed)
        return NULL;
    gw_message *message = sim_allocate(sizeof *message + size);
    *message = (gw_message){NULL, sim.now_ms + delay_ms, NULL, is_last, {message->bytes, size}};
    *(to->first ? &to->last->next : &to->first) = message;
    to->last = message;
    expect_next(to, 0);
    return message;
}

static void post_last(gw_stream *to, const gw_error *why, int64_t delay_ms) {
    gw_message *message =
        post(to, offsetof(gw_error, message) + strlen(why->message) + 1, delay_ms, true);
    to->is_severed = true;
    if (message)
        memcpy(message->bytes, why, message->piece.size);
}

static void sever(gw_stream *to, int64_t delay_ms) {
    if (to->is_closed)
        return;
    drop_messages(to, to->first && sim_one_in(2) ? sim_between(1, 4) : 0);
    to->is_severed = false;
    post_last(to, &closed, delay_ms);
}

static void shut(gw_stream *stream) {
    stream->is_closed = true;
    drop_messages(stream, 0);
    for (gw_message *sent = stream->far->first; sent; sent = sent->next)
        if (sent->loan)
            copy_payload(sent, sim_reaches(stream->owner, stream->far->owner)
                                   ? sim_latency_ms()
                                   : sim_between(0, STUCK_WRITE_MS));
}

gw_stream *sim_connect(gw_loop *loop, sim_process *to, const char *method) {
    sim_process *from = loop->process;
    gw_stream *ends = sim_new(2, sizeof *ends);
    ends[0] = (gw_stream){from, loop, method, .far = &ends[1], from->streams, .is_client = true};
    ends[1] = (gw_stream){to, NULL, method, .far = &ends[0], to->streams, .is_closed = to->is_dead};
    from->streams = &ends[0];
    to->streams = &ends[1];
    if (to->is_dead)
        post_last(ends, &closed, to->has_vanished ? GW_DEAD_LINK_MS : sim_latency_ms());
    return ends;
}

uint8_t *sim_send(gw_stream *stream, size_t size, gw_loan *payload) {
    return sim_send_over_links(stream, size, payload, 0);
}

uint8_t *sim_send_over_links(gw_stream *stream, size_t size, gw_loan *payload, size_t link_bytes) {
    int64_t delay_ms =
        sim_latency_ms() + sim_link_delay_ms(stream->owner, stream->far->owner, link_bytes);
    gw_message *message =
        post(stream->far, size + (payload ? payload->memory.size : 0), delay_ms, false);
    if (message && payload) {
        message->loan = payload;
        payload->holders++;
        if (settings.has_buffers)
            sim_after(sim_latency_ms(), stream->owner, NULL, buffer_oldest_payload, stream->far);
    }
    return message ? message->bytes : NULL;
}

void sim_pause(gw_stream *stream, bool is_paused) {
    stream->is_paused = is_paused;
    expect_next(stream, 0);
}

/* A server never hears that a call has ended well. */
void sim_close(gw_stream *stream, const gw_error *why) {
    shut(stream);
    post_last(stream->far, stream->is_client ? &closed : why, sim_latency_ms());
}

void sim_abort(gw_stream *stream) {
    if (stream->is_closed)
        return;
    shut(stream);
    if (!stream->far->is_severed)
        sever(stream->far, sim_latency_ms());
}

void sim_break(gw_stream *stream, int64_t near_delay_ms, int64_t far_delay_ms) {
    sever(stream, near_delay_ms);
    sever(stream->far, far_delay_ms);
}

void sim_kill(sim_process *process, int64_t silence_ms) {
    process->is_dead = true;
    for (gw_stream *stream = process->streams; stream; stream = stream->next) {
        if (stream->is_closed)
            continue;
        shut(stream);
        if (!stream->far->is_severed)
            sever(stream->far, silence_ms + sim_latency_ms());
    }
}

/* ---- Receiving. ---- */

const void *sim_unpack(gw_piece packed, const ProtobufCMessageDescriptor *type, gw_arena *arena) {
    gw_error error;
    const void *message = gw_unpack(gw_reader_of(&packed), type, arena, NULL, &error);
    SIM_REQUIRE(message, "%s", error.message);
    return message;
}

static void accept_call(gw_stream *stream) {
    const gw_listener *listener = stream->owner->listener;
    const gw_method *method = listener ? listener->methods : NULL;
    while (method && method->path && strcmp(method->path, stream->method) != 0)
        method++;
    if (!method || !method->path || stream->first->is_last) {
        sim_abort(stream);
    } else if (listener->loop->is_running) {
        stream->loop = listener->loop;
        method->called(listener->context, stream);
    }
}

static void tell_end(gw_stream *stream, gw_message *last) {
    gw_error why;
    memcpy(&why, last->bytes, last->piece.size);
    free(last);
    SIM_TRACE(stream->owner, "finds its stream with %s ended", stream->far->owner->name);
    shut(stream);
    stream->handler->ended(stream->context, &why);
}

static void hand_over(gw_stream *stream, gw_message *message) {
    copy_payload(message, 0);
    sim.history += message->piece.size;
    if (sim.is_traced)
        sim_trace_message(stream, message->piece);
    if (stream->is_client && stream->far->owner->role == SIM_COORDINATOR)
        sim_node_heard(stream, message->piece);
    sim_memory_adopt(message);
    stream->handler->received(stream->context, message);
}

/* A connection gives up by itself in a long partition. */
static void deliver(void *context) {
    gw_stream *stream = context;
    gw_message *message = stream->first;
    stream->is_due = false;
    if (is_held_back(stream))
        return;
    int64_t parted_ms = parted_for_ms(stream->owner, stream->far->owner);
    if (parted_ms > GW_DEAD_LINK_MS && !stream->is_severed) {
        sim_break(stream, GW_DEAD_LINK_MS, GW_DEAD_LINK_MS);
        return;
    }
    if (message->due_ms > sim.now_ms || parted_ms > 0) {
        expect_next(stream, parted_ms);
        return;
    }
    if (!stream->loop)
        accept_call(stream);
    if (stream->is_closed || !stream->handler || !stream->loop || !stream->loop->is_running) {
        expect_next(stream, 1);
        return;
    }
    stream->first = message->next;
    expect_next(stream, 0);
    if (message->is_last)
        tell_end(stream, message);
    else
        hand_over(stream, message);
}
