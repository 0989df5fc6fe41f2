/* When an artifact has waited too long, and what to say about it. */
#include <inttypes.h>

#include "common/artifact/artifact_state.h"

static gw_short_text text_of(uint64_t time_ms) {
    return gw_duration_text((double)time_ms / 1e3);
}

static bool has_passed(const gw_artifact *artifact, int64_t since_ms, uint64_t limit_ms) {
    return limit_ms > 0 && artifact->now_ms - since_ms > (int64_t)limit_ms;
}

/* Adds who is waited for, and how far the first unfinished file has come. */
static gw_status add_position(const gw_artifact *artifact, gw_error *error) {
    const gw_listing *listing = &artifact->listing;
    char peer[400] = "the coordinator";
    bool has_all = artifact->is_listed && artifact->held_count == listing->piece_count;
    if (artifact->is_listed && !has_all && !artifact->spec.is_source) {
        uint32_t piece = 0;
        while (gw_bits_has(artifact->held, piece))
            piece++;
        const gw_entry *entry = gw_piece_entry(listing, piece);
        gw_append(error->message, sizeof error->message,
                  ", with %" PRIu64 " of %" PRIu64
                  " bytes here and %.100s whole up to byte %" PRIu64,
                  artifact->bytes_held, listing->bytes, entry->path,
                  gw_piece_offset(listing, piece) - entry->offset);
    } else if (artifact->spec.is_source) {
        gw_append(error->message, sizeof error->message,
                  ", with %" PRIu64 " of %" PRIu64 " bytes of %.100s sent", artifact->bytes_sent,
                  listing->bytes,
                  listing->count == 1 ? listing->entries[0].path : artifact->spec.name);
    }
    if (artifact->is_listed && !artifact->is_open)
        gw_format(peer, sizeof peer, "another process that is filling the cache");
    else if (!artifact->spec.is_source && (!has_all || artifact->membership.has_answered))
        gw_links_blame(artifact, peer, sizeof peer);
    gw_append(error->message, sizeof error->message, "; waiting for %s", peer);
    return GW_TIMEOUT;
}

static gw_status fail_to_reach(const gw_artifact *artifact, const gw_line *line, gw_error *error) {
    return gw_fail(error, GW_UNREACHABLE, "%s the coordinator at %s: %s",
                   line->ever_answered ? "lost" : "could not reach",
                   gw_address_format(&artifact->hub->node.coordinator).text,
                   line->why.status ? line->why.message : "it does not answer");
}

static gw_status check_overall(const gw_artifact *artifact, gw_error *error) {
    const gw_patience *patience = &artifact->spec.patience;
    if (!artifact->is_listed || patience->least_bytes_per_second == 0)
        return GW_OK;
    uint64_t limit_ms =
        patience->grace_ms + artifact->listing.bytes * 1000 / patience->least_bytes_per_second;
    if (!has_passed(artifact, artifact->listed_ms, limit_ms))
        return GW_OK;
    gw_error_set(error, GW_TIMEOUT,
                 "the transfer passed its deadline of %s (%s, and its size at %s/s)",
                 text_of(limit_ms).text, text_of(patience->grace_ms).text,
                 gw_bytes_text((double)patience->least_bytes_per_second).text);
    return add_position(artifact, error);
}

static gw_status check_receiver(gw_artifact *artifact, gw_error *error) {
    const gw_artifact_spec *spec = &artifact->spec;
    const Gw__TransferPlan *plan = artifact->plan;
    bool is_alone = spec->is_shared && !spec->is_at_coordinator && !artifact->is_listed &&
                    (!plan || plan->n_sources == 0);
    if (spec->is_shared && !artifact->is_listed && gw_membership_is_orphaned(artifact))
        return fail_to_reach(artifact, &artifact->membership, error);
    if (is_alone && has_passed(artifact, 0, spec->patience.meeting_ms))
        return gw_fail(error, GW_TIMEOUT, "nobody has offered %s in %s", spec->name,
                       text_of(spec->patience.meeting_ms).text);
    if (is_alone || artifact->chores > 0) /* a slow disk is nobody else's fault */
        artifact->moved_ms = artifact->now_ms;
    bool is_timed = artifact->has_tried_opening && !artifact->is_in_big_chore;
    if (!has_passed(artifact, artifact->moved_ms, spec->patience.still_ms))
        return is_timed ? check_overall(artifact, error) : GW_OK;
    gw_error_set(error, GW_TIMEOUT, "no progress for %s", text_of(spec->patience.still_ms).text);
    return add_position(artifact, error);
}

/* The coordinator watches an upload's progress itself, and ends the call. */
static gw_status check_upload(const gw_artifact *artifact, gw_error *error) {
    const gw_line *line = &artifact->upload;
    if (!line->stream && has_passed(artifact, line->lost_ms, artifact->spec.patience.still_ms))
        return fail_to_reach(artifact, line, error);
    return check_overall(artifact, error);
}

/* Receivers have deadlines of their own, so a source waits for as long as there are any. */
static gw_status check_shared_source(gw_artifact *artifact, gw_error *error) {
    const gw_artifact_spec *spec = &artifact->spec;
    const Gw__TransferPlan *plan = artifact->plan;
    if (gw_membership_is_orphaned(artifact) && !artifact->supplies)
        return fail_to_reach(artifact, &artifact->membership, error);
    if (!plan || plan->parts > 0)
        artifact->moved_ms = artifact->now_ms;
    if (!plan || !has_passed(artifact, artifact->moved_ms, spec->patience.meeting_ms))
        return GW_OK;
    return gw_fail(error, GW_TIMEOUT, "%zu of %u receivers have %s, and no other has come in %s",
                   plan->n_served, plan->receivers, spec->name,
                   text_of(spec->patience.meeting_ms).text);
}

gw_status gw_deadlines_check(gw_artifact *artifact, gw_error *error) {
    const gw_artifact_spec *spec = &artifact->spec;
    if (artifact->phase >= (spec->is_source ? GW_ARTIFACT_DONE : GW_ARTIFACT_WHOLE))
        return GW_OK;
    if (!spec->is_source)
        return check_receiver(artifact, error);
    if (spec->is_uploaded)
        return check_upload(artifact, error);
    return spec->is_shared ? check_shared_source(artifact, error) : GW_OK;
}
