#include "common/artifact/uploader.h"

static void begin(gw_uploader *uploader, const gw_artifact_spec *spec) {
    const gw_content *content = uploader->server->content;
    Gw__UploadLabel label = GW__UPLOAD_LABEL__INIT;
    label.name = (char *)(spec->job_id ? spec->name : content->id.text);
    label.job_id = spec->job_id;
    label.bytes = content->listing.bytes;
    Gw__Delivery first = GW__DELIVERY__INIT;
    first.label = &label;
    gw_stream_send(uploader->call.stream, &first.base, NULL);
    uploader->is_calling = true;
    gw_piece_server_upload(uploader->server, &uploader->call);
}

/* An input is named by its id, so that a coordinator that has it is spared the bytes. An output
 * starts to leave while it is still being hashed. */
gw_status gw_uploader_advance(gw_uploader *uploader, gw_error *error) {
    gw_coordinator_call *call = &uploader->call;
    const gw_artifact_spec *spec = &call->life->spec;
    if (uploader->is_calling && !call->stream) {
        uploader->is_calling = false;
        uploader->is_uploaded = call->why.status == GW_OK;
        *error = call->why;
        if (error->status != GW_OK && error->status != GW_UNREACHABLE)
            return gw_fail_within(error, "the coordinator");
    }
    if (!spec->is_uploaded || uploader->is_uploaded)
        return GW_OK;
    if (call->life->phase < (spec->job_id ? GW_ARTIFACT_MOVING : GW_ARTIFACT_WHOLE))
        gw_coordinator_call_defer(call);
    else if (gw_coordinator_call_dial(call, GW_METHOD_UPLOAD))
        begin(uploader, spec);
    return GW_OK;
}
