#include "common/artifact/coordinator_call.h"

bool gw_coordinator_call_dial(gw_coordinator_call *call, const char *method) {
    const gw_artifact_context *context = call->life->context;
    if (call->stream || call->life->now_ms < call->redial_ms)
        return false;
    call->redial_ms = call->life->now_ms + GW_REDIAL_MS;
    return gw_stream_open_bulk(context->loop, context->node.security, &context->node.coordinator,
                               method, &call->stream, &call->why) == GW_OK;
}

void gw_coordinator_call_defer(gw_coordinator_call *call) {
    call->lost_ms = call->life->now_ms;
}

void gw_coordinator_call_answered(gw_coordinator_call *call) {
    call->has_answered = call->ever_answered = true;
}

void gw_coordinator_call_ended(gw_coordinator_call *call, const gw_error *why) {
    if (call->has_answered)
        call->lost_ms = call->life->now_ms;
    call->stream = NULL;
    call->has_answered = false;
    call->why = *why;
    gw_lifecycle_wake(call->life);
}

void gw_coordinator_call_reset(gw_coordinator_call *call, bool flushes) {
    if (flushes)
        gw_stream_close(call->stream, NULL);
    else
        gw_stream_abort(call->stream);
    *call = (gw_coordinator_call){call->life, .lost_ms = call->life->now_ms};
}
