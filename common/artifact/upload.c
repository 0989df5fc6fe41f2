/* An upload is a pull on a call that the source made, since the coordinator cannot dial a client.
 */
#include "common/artifact/artifact_state.h"

/* An input goes by its id, so that a coordinator that has it is spared the bytes. An output leaves
 * while it is still being hashed. */
void gw_upload_advance(gw_artifact *artifact) {
    const gw_artifact_spec *spec = &artifact->spec;
    gw_line *line = &artifact->upload;
    if (!spec->is_uploaded || artifact->is_uploaded)
        return;
    if (artifact->phase < (spec->job_id ? GW_ARTIFACT_MOVING : GW_ARTIFACT_WHOLE)) {
        line->lost_ms = artifact->now_ms;
        return;
    }
    if (!gw_line_dial(artifact, line, GW_METHOD_UPLOAD))
        return;
    Gw__UploadLabel label = GW__UPLOAD_LABEL__INIT;
    label.name = spec->job_id ? (char *)spec->name : artifact->id.text;
    label.job_id = spec->job_id;
    label.bytes = artifact->listing.bytes;
    Gw__Delivery first = GW__DELIVERY__INIT;
    first.label = &label;
    gw_stream_send(line->stream, &first.base, NULL);
    gw_error error;
    if (gw_supply_upload(artifact, line->stream, &error) != GW_OK) {
        gw_stream_abort(line->stream);
        gw_upload_ended(artifact, &error);
    }
}

void gw_upload_ended(gw_artifact *artifact, const gw_error *why) {
    gw_error refusal = *why;
    gw_line_broke(artifact, &artifact->upload, why);
    artifact->is_uploaded = why->status == GW_OK;
    gw_error_prefix(&refusal, "the coordinator");
    if (why->status != GW_OK && why->status != GW_UNREACHABLE)
        gw_artifact_fail(artifact, &refusal);
    gw_artifact_advance(artifact);
}
