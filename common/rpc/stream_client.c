/* Opens a client's stream, on one address or on the first of several that answers. */
#include <sys/socket.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/rpc/stream_state.h"

#define REDIAL_MS 200
#define PROBED_METHOD "/grpc.health.v1.Health/Check"

/* Breaks a call off although its peer may never read again. */
static void cut(gw_stream *stream, const gw_error *why) {
    gw_stream_break_off(stream, why);
    gw_tcp_sockets_shut(stream->sockets);
}

static gw_status create_client(gw_loop *loop, const gw_security *security,
                               const gw_address *address, const char *method, int64_t deadline_ms,
                               gw_stream **out, gw_error *error) {
    GW_TRY(gw_stream_create(loop, security->tls, out, error));
    gw_stream *stream = *out;
    stream->is_client = true;
    stream->security = *security;
    stream->wanted = stream->address = *address;
    stream->method = method;
    stream->deadline_ms = deadline_ms;
    stream->user_check =
        (gw_user_check){loop, &stream->security.allowed, {gw_stream_listener_checked, stream}};
    return GW_OK;
}

static void call_on_channel(gw_stream *stream) {
    stream->call = grpc_channel_create_call(stream->channel, NULL, 0, stream->loop->queue,
                                            grpc_slice_from_static_string(stream->method), NULL,
                                            gw_rpc_deadline(stream->deadline_ms), NULL);
    gw_stream_start_call(
        stream, &(grpc_op){.op = GRPC_OP_RECV_STATUS_ON_CLIENT,
                           .data.recv_status_on_client = {&stream->trailing_metadata, &stream->code,
                                                          &stream->details}});
    grpc_op answer = {.op = GRPC_OP_RECV_INITIAL_METADATA,
                      .data.recv_initial_metadata = {&stream->initial_metadata}};
    gw_stream_start_batch(stream, &answer, 1, &stream->on_other);
}

static void dial_one(gw_stream *stream, gw_flow flow) {
    if (gw_user_check_applies(&stream->security, &stream->address)) {
        stream->trust = UNCHECKED;
        gw_user_check_note_listener(&stream->user_check, &stream->address);
    }
    int family = gw_address_family(&stream->address);
    char target[GW_ADDRESS_BYTES + 8];
    gw_format(target, sizeof target, "%s%s",
              family == AF_INET    ? "ipv4:"
              : family == AF_INET6 ? "ipv6:"
                                   : "dns:///",
              gw_address_format(&stream->address).text);
    stream->sockets = gw_tcp_sockets_create();
    stream->channel = gw_credentials_channel(stream->tls, target, flow, stream->sockets);
    call_on_channel(stream);
}

gw_status gw_stream_open_probe(gw_loop *loop, const gw_security *security,
                               const gw_address *address, gw_flow flow,
                               void (*connected)(void *context), gw_stream **probe,
                               gw_error *error) {
    GW_TRY(create_client(loop, security, address, PROBED_METHOD, GW_NEVER, probe, error));
    (*probe)->probe_connected = connected;
    dial_one(*probe, flow);
    return GW_OK;
}

/* The call takes over the probe's channel. That may connect anew, so the listener is checked again
 * against the one that the probe found. */
static void dialer_connected(void *context, gw_stream *probe, int64_t handshake_ms) {
    gw_stream *stream = context;
    stream->dialer = NULL;
    stream->address = probe->address;
    stream->channel = probe->channel;
    stream->sockets = probe->sockets;
    stream->trust = probe->user_check.is_of_listener ? UNCHECKED : TRUSTED;
    stream->user_check.is_of_listener = probe->user_check.is_of_listener;
    stream->user_check.owner = probe->user_check.owner;
    probe->channel = NULL;
    probe->sockets = NULL;
    gw_stream_abort(probe);
    call_on_channel(stream);
    if (stream->owned && stream->loop->watches_for_takeovers) {
        stream->watch = (gw_takeover_watch){stream->loop,    stream,           &stream->security,
                                            &stream->wanted, &stream->address, cut};
        gw_takeover_watch_begin(&stream->watch);
    }
    gw_stream_resume(stream);
    gw_stream_complete_batch(stream);
}

static void dialer_failed(void *context, const gw_error *why) {
    gw_stream *stream = context;
    stream->dialer = NULL;
    stream->why = *why;
    gw_stream_dialing_ended(stream);
}

static gw_status dial(gw_loop *loop, const gw_security *security, const gw_address *address,
                      const char *method, gw_flow flow, int64_t deadline_ms, gw_stream **out,
                      gw_error *error) {
    gw_stream *stream;
    GW_TRY(create_client(loop, security, address, method, deadline_ms, &stream, error));
    gw_dialer_options options = {loop,
                                 &stream->security,
                                 &stream->wanted,
                                 .is_bulk = flow == GW_FLOW_BULK,
                                 .redial_ms = REDIAL_MS,
                                 .deadline_ms = deadline_ms,
                                 .connected = dialer_connected,
                                 .failed = dialer_failed,
                                 .context = stream};
    if (!gw_dialer_is_needed(address)) {
        dial_one(stream, flow);
    } else if (gw_dialer_begin(options, &stream->dialer, error) == GW_OK) {
        stream->trust = NOT_FOUND;
        stream->batches++;
    } else {
        gw_stream_abort(stream);
        return gw_error_status(error);
    }
    *out = stream;
    return GW_OK;
}

gw_status gw_stream_open(gw_loop *loop, gw_security security, const gw_address *address,
                         const char *method, int64_t deadline_ms, gw_stream **stream,
                         gw_error *error) {
    return dial(loop, &security, address, method, gw_flow_at(address), deadline_ms, stream, error);
}

gw_status gw_stream_open_bulk(gw_loop *loop, gw_security security, const gw_address *address,
                              const char *method, gw_stream **stream, gw_error *error) {
    return dial(loop, &security, address, method, GW_FLOW_BULK, GW_NEVER, stream, error);
}

void gw_stream_end_calls(gw_loop *loop, const gw_address *address, const gw_stream *kept,
                         const gw_error *why) {
    for (gw_stream *stream = loop->streams; stream; stream = stream->next)
        if (stream->owned && stream->channel && !stream->probe_connected &&
            gw_address_equals(&stream->wanted, address) &&
            !(kept && gw_address_equals(&stream->address, &kept->address)))
            cut(stream, why);
}
