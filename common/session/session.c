#include "common/session/session.h"

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/codec/codec.h"

enum {
    RETRY_MS = 200,
    LEAST_ATTEMPT_MS = 1000
};

struct gw_session {
    gw_loop *loop;
    gw_node_options options;
    gw_node_events events;
    gw_address_text coordinator;
    Gw__Register *registration;
    gw_session_listener *listeners;
    gw_stream *stream;
    gw_timer timer; /* the next attempt, the end of this one, or the next heartbeat */
    bool registered, said_waiting;
    int64_t give_up_ms;
    int64_t heartbeat_ms, lease_ms;
    int64_t
        silent_ms; /* counted in heartbeats, so that a stall of our own is not held against it */
};

static void schedule(gw_session *session, void (*run)(void *), int64_t delay_ms) {
    session->timer.run = run;
    gw_loop_schedule(session->loop, &session->timer, delay_ms);
}

static void connect_now(void *context);

static void begin_connecting(gw_session *session) {
    session->give_up_ms = gw_now_ms() + (int64_t)session->options.connect_timeout_ms;
    session->said_waiting = false;
    schedule(session, connect_now, 0);
}

static void attempt_failed(gw_session *session, gw_error why) {
    double patience_s = (double)session->options.connect_timeout_ms / 1e3;
    if (why.status == GW_INVALID || why.status == GW_EXHAUSTED) {
        gw_error_prefix(&why, "the coordinator at %s refused this node", session->coordinator.text);
    } else if (gw_now_ms() >= session->give_up_ms) {
        why.status = GW_UNREACHABLE;
        gw_error_prefix(&why, "could not reach the coordinator at %s", session->coordinator.text);
    } else {
        if (!session->said_waiting)
            gw_log(GW_LOG_WARN, "waiting up to %s for the coordinator at %s: %s",
                   gw_duration_text(patience_s).text, session->coordinator.text, why.message);
        session->said_waiting = true;
        schedule(session, connect_now, RETRY_MS);
        return;
    }
    session->events.gave_up(session->events.context, &why);
}

static void tell_of_loss(gw_session *session, const gw_error *why) {
    session->registered = false;
    for (gw_session_listener *listener = session->listeners; listener; listener = listener->next)
        if (listener->lost)
            listener->lost(listener->context, why);
}

static void ended(void *context, const gw_error *why) {
    gw_session *session = context;
    session->stream = NULL;
    gw_loop_unschedule(session->loop, &session->timer);
    if (!session->registered) {
        attempt_failed(session, *why);
        return;
    }
    gw_error loss;
    gw_error_set(&loss, GW_UNREACHABLE, "lost the coordinator at %s: %s", session->coordinator.text,
                 why->message);
    tell_of_loss(session, &loss);
    if (session->registration->role == GW__ROLE__ROLE_LIBRARY) {
        session->events.gave_up(session->events.context, &loss);
    } else {
        gw_log(GW_LOG_WARN, "%s", loss.message);
        begin_connecting(session);
    }
}

static void break_off(gw_session *session, const gw_error *why) {
    gw_stream_abort(session->stream);
    ended(session, why);
}

static void answer_overdue(void *context) {
    break_off(context, &(gw_error){GW_UNREACHABLE, "it does not answer"});
}

static void beat(void *context) {
    gw_session *session = context;
    if (session->silent_ms >= session->lease_ms) {
        answer_overdue(session);
        return;
    }
    session->silent_ms += session->heartbeat_ms;
    Gw__Heartbeat heartbeat = GW__HEARTBEAT__INIT;
    for (gw_session_listener *listener = session->listeners; listener; listener = listener->next)
        if (listener->fill_heartbeat)
            listener->fill_heartbeat(listener->context, &heartbeat);
    gw_session_send(session, GW_FROM_NODE(HEARTBEAT, heartbeat, &heartbeat));
    schedule(session, beat, session->heartbeat_ms);
}

static void welcomed(gw_session *session, const Gw__Welcome *welcome) {
    session->registered = true;
    session->heartbeat_ms = (int64_t)GW_CLAMP(welcome->heartbeat_ms, 10, 60000);
    session->lease_ms = (int64_t)GW_MIN(welcome->lease_ms, 3600000);
    schedule(session, beat, session->heartbeat_ms);
    session->events.registered(session->events.context, welcome->name);
}

static void received(void *context, gw_message *raw) {
    gw_session *session = context;
    gw_error error;
    gw_arena arena;
    gw_arena_init(&arena);
    const Gw__CoordinatorMessage *message = gw_unpack(
        gw_message_reader(raw), &gw__coordinator_message__descriptor, &arena, NULL, &error);
    gw_message_release(raw);
    session->silent_ms = 0;
    if (!message)
        break_off(session, &error);
    else if (message->kind_case == GW__COORDINATOR_MESSAGE__KIND_WELCOME && !session->registered)
        welcomed(session, message->welcome);
    else
        for (gw_session_listener *each = session->listeners; each; each = each->next)
            if (each->received)
                each->received(each->context, message);
    gw_arena_clear(&arena);
}

/* Each attempt has a new connection, and so asks DNS anew. */
static void connect_now(void *context) {
    static const gw_stream_handler handler = {received, ended};
    gw_session *session = context;
    gw_error error;
    if (gw_stream_open(session->loop, &session->options.coordinator, GW_METHOD_ATTEND, GW_NEVER,
                       &session->stream, &error) != GW_OK) {
        session->events.gave_up(session->events.context, &error);
        return;
    }
    gw_stream_handle(session->stream, &handler, session);
    gw_stream_send(session->stream,
                   &GW_FROM_NODE(REGISTRATION, registration, session->registration)->base, NULL);
    int64_t left_ms = session->give_up_ms - gw_now_ms();
    schedule(session, answer_overdue, GW_MAX(left_ms, LEAST_ATTEMPT_MS));
}

gw_status gw_session_open(gw_loop *loop, const gw_node_options *options,
                          const Gw__Register *registration, gw_node_events events, gw_session **out,
                          gw_error *error) {
    GW_TRY(gw_address_check_plain_text(&options->coordinator, options->insecure, error));
    Gw__Codec codecs[GW_CODEC_COUNT];
    for (int codec = 0; codec < GW_CODEC_COUNT; codec++)
        codecs[codec] = (Gw__Codec)codec;
    Gw__Register whole = *registration;
    whole.protocol_version = GW_PROTOCOL_VERSION;
    whole.process_id = gw_random_id();
    whole.name = options->name ? (char *)options->name : "";
    whole.codecs = codecs;
    whole.n_codecs = GW_CODEC_COUNT;

    gw_session *session;
    GW_TRY(GW_NEW(session, 1, error));
    *session = (gw_session){.loop = loop,
                            .options = *options,
                            .events = events,
                            .coordinator = gw_address_format(&options->coordinator),
                            .registration = gw_wire_copy(&whole.base, error),
                            .timer = {.context = session}};
    if (!session->registration) {
        free(session);
        return GW_EXHAUSTED;
    }
    begin_connecting(session);
    *out = session;
    return GW_OK;
}

void gw_session_leave(gw_session *session) {
    Gw__Leave leave = GW__LEAVE__INIT;
    if (gw_session_send(session, GW_FROM_NODE(LEAVE, leave, &leave)))
        gw_stream_close(session->stream, NULL);
    else
        gw_stream_abort(session->stream);
    session->stream = NULL;
    gw_loop_unschedule(session->loop, &session->timer);
    tell_of_loss(session, &(gw_error){GW_FAILED, "this process is stopping"});
}

void gw_session_close(gw_session *session) {
    if (!session)
        return;
    gw_session_leave(session);
    gw_wire_free(session->registration);
    free(session);
}

void gw_session_listen(gw_session *session, gw_session_listener *listener) {
    listener->next = session->listeners;
    session->listeners = listener;
}

void gw_session_ignore(gw_session *session, gw_session_listener *listener) {
    gw_session_listener **link = &session->listeners;
    while (*link && *link != listener)
        link = &(*link)->next;
    if (*link)
        *link = listener->next;
}

bool gw_session_send(gw_session *session, const Gw__NodeMessage *message) {
    if (session->registered)
        gw_stream_send(session->stream, &message->base, NULL);
    return session->registered;
}

bool gw_session_send_failure(gw_session *session, uint64_t job_id, const gw_error *why) {
    Gw__Fault fault = gw_fault_from_error(why);
    Gw__Failure failure = GW__FAILURE__INIT;
    failure.job_id = job_id;
    failure.fault = &fault;
    return gw_session_send(session, GW_FROM_NODE(FAILURE, failure, &failure));
}

uint64_t gw_session_process_id(const gw_session *session) {
    return session->registration->process_id;
}
