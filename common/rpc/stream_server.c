/* Accepts a call as a server's stream, and says who its caller is. */
#include "common/base/text.h"
#include "common/rpc/stream_state.h"

static void evicted(void *stream, const gw_error *why) {
    gw_stream_break_off(stream, why);
}

static void tick_limiter(void *context) {
    gw_loop *loop = context;
    gw_call_limiter_tick(&loop->limiter);
    if (loop->limiter.oldest)
        gw_loop_schedule(loop, &loop->limiter_tick, GW_LIMITER_TICK_MS);
    else
        loop->limiter_tick.run = NULL;
}

gw_stream *gw_stream_accept(gw_loop *loop, gw_credentials *tls, grpc_call *call,
                            const char *bearer) {
    gw_stream *stream;
    gw_error error;
    if (gw_stream_create(loop, tls, &stream, &error) != GW_OK) {
        grpc_call_unref(call);
        return NULL;
    }
    stream->call = call;
    gw_format(stream->bearer, sizeof stream->bearer, "%s", bearer);
    stream->limited = (gw_limited_call){evicted, stream};
    gw_call_limiter_add(&loop->limiter, &stream->limited);
    if (!loop->limiter_tick.run) {
        loop->limiter_tick = (gw_timer){tick_limiter, loop};
        gw_loop_schedule(loop, &loop->limiter_tick, GW_LIMITER_TICK_MS);
    }
    gw_stream_start_call(stream, &(grpc_op){.op = GRPC_OP_RECV_CLOSE_ON_SERVER,
                                            .data.recv_close_on_server = {&stream->cancelled}});
    return stream;
}

void gw_stream_extend_first_message(gw_stream *stream) {
    stream->limited.silent_ticks = 0;
}

void gw_stream_close_as(gw_stream *stream, grpc_status_code code, const char *message) {
    gw_error why;
    gw_error_set(&why, GW_INVALID, "%s", message);
    stream->code = code;
    gw_stream_close(stream, &why);
}

gw_status gw_stream_authorize(gw_stream *stream, gw_roles roles, gw_error *error) {
    gw_error flaw;
    if (roles == GW_NOBODY)
        gw_error_set(error, GW_INVALID, "this method names no role that may call it");
    else if (stream->tls && roles != GW_ANYONE &&
             gw_credentials_check_caller(stream->call, roles, &flaw) != GW_OK)
        gw_error_set(error, GW_INVALID, "the caller's certificate %s", flaw.message);
    else
        return GW_OK;
    stream->code = GRPC_STATUS_PERMISSION_DENIED;
    return GW_INVALID;
}

const char *gw_stream_bearer(const gw_stream *stream) {
    return stream->bearer;
}

void gw_stream_peer(gw_stream *stream, char host[GW_HOST_BYTES]) {
    gw_format(host, GW_HOST_BYTES, "%s", gw_rpc_peer(stream->call).host);
}
