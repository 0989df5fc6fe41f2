#include "common/artifact/relay_source.h"

/* The first message only says that a receiver is there. */
static void received(void *context, gw_message *message) {
    gw_relay_source *source = context;
    gw_stream *stream = source->call.stream;
    gw_message_release(message);
    source->call.stream = NULL;
    source->call.redial_ms = 0;
    gw_piece_server_accept(source->server, stream);
}

static void ended(void *source, const gw_error *why) {
    gw_coordinator_call_ended(&((gw_relay_source *)source)->call, why);
}

void gw_relay_source_advance(gw_relay_source *source) {
    static const gw_stream_handler handler = {received, ended};
    const gw_artifact_spec *spec = &source->call.life->spec;
    if (!spec->is_source || !spec->may_be_relayed ||
        !gw_coordinator_call_dial(&source->call, GW_METHOD_UPLOAD))
        return;
    Gw__UploadLabel label = GW__UPLOAD_LABEL__INIT;
    label.name = (char *)spec->name;
    label.is_for_relay = true;
    Gw__Delivery first = GW__DELIVERY__INIT;
    first.label = &label;
    gw_stream_handle(source->call.stream, &handler, source);
    gw_stream_send(source->call.stream, &first.base, NULL);
}

void gw_relay_source_close(gw_relay_source *source) {
    gw_coordinator_call_reset(&source->call, false);
}
