#include "common/artifact/deadlines.h"

#include <inttypes.h>

static gw_short_text text_of(uint64_t time_ms) {
    return gw_duration_text((double)time_ms / 1e3);
}

static bool has_passed(const gw_lifecycle *life, int64_t since_ms, uint64_t limit_ms) {
    return limit_ms > 0 && life->now_ms - since_ms > (int64_t)limit_ms;
}

static bool has_stalled(const gw_artifact_deadlines *deadlines, uint64_t limit_ms) {
    const gw_lifecycle *life = deadlines->life;
    return has_passed(life, GW_MAX(life->progress_ms, deadlines->excused_ms), limit_ms);
}

/* Adds how far the first unfinished file has come, and which node is being waited for. */
static gw_status add_position(const gw_artifact_deadlines *deadlines, gw_error *error) {
    const gw_artifact_spec *spec = &deadlines->life->spec;
    const gw_content *content = deadlines->copy->content;
    const gw_listing *listing = &content->listing;
    char peer[400] = "the coordinator";
    bool has_all = content->is_listed && content->held_count == listing->piece_count;
    if (content->is_listed && !has_all && !spec->is_source) {
        uint32_t piece = 0;
        while (gw_bits_has(content->held, piece))
            piece++;
        const gw_entry *entry = gw_piece_entry(listing, piece);
        gw_append(error->message, sizeof error->message,
                  ", with %" PRIu64 " of %" PRIu64
                  " bytes here and %.100s whole up to byte %" PRIu64,
                  content->bytes_held, listing->bytes, entry->path,
                  gw_piece_offset(listing, piece) - entry->offset);
    } else if (spec->is_source) {
        gw_append(error->message, sizeof error->message,
                  ", with %" PRIu64 " of %" PRIu64 " bytes of %.100s sent",
                  deadlines->uploader->server->bytes_sent, listing->bytes,
                  listing->count == 1 ? listing->entries[0].path : spec->name);
    }
    if (content->is_listed && !deadlines->copy->is_open)
        gw_format(peer, sizeof peer, "another process that is filling the cache");
    else if (!spec->is_source && (!has_all || deadlines->tracker->call.has_answered))
        gw_downloader_describe_wait(deadlines->tracker->downloader, peer, sizeof peer);
    gw_append(error->message, sizeof error->message, "; waiting for %s", peer);
    return GW_TIMEOUT;
}

static gw_status fail_to_reach(const gw_coordinator_call *call, gw_error *error) {
    return gw_fail(error, GW_UNREACHABLE, "%s the coordinator at %s: %s",
                   call->ever_answered ? "lost" : "could not reach",
                   gw_address_format(&call->life->context->node.coordinator).text,
                   call->why.status ? call->why.message : "it does not answer");
}

/* The time that it takes to create the files does not count. */
static gw_status check_overall(const gw_artifact_deadlines *deadlines, gw_error *error) {
    const gw_transfer_timeouts *limits = &deadlines->life->spec.timeouts;
    const gw_content *content = deadlines->copy->content;
    if (!content->is_listed || limits->least_bytes_per_second == 0)
        return GW_OK;
    uint64_t limit_ms =
        limits->grace_ms + content->listing.bytes * 1000 / limits->least_bytes_per_second;
    if (!has_passed(deadlines->life, GW_MAX(content->listed_ms, deadlines->copy->opened_ms),
                    limit_ms))
        return GW_OK;
    gw_error_set(error, GW_TIMEOUT,
                 "the transfer passed its deadline of %s (%s, and its size at %s/s)",
                 text_of(limit_ms).text, text_of(limits->grace_ms).text,
                 gw_bytes_text((double)limits->least_bytes_per_second).text);
    return add_position(deadlines, error);
}

static gw_status check_receiver(gw_artifact_deadlines *deadlines, gw_error *error) {
    const gw_lifecycle *life = deadlines->life;
    const gw_artifact_spec *spec = &life->spec;
    const gw_local_copy *copy = deadlines->copy;
    const Gw__TransferPlan *plan = deadlines->tracker->plan;
    bool needs_plan = spec->is_shared && !copy->content->is_listed;
    bool is_alone = needs_plan && !spec->is_at_coordinator && (!plan || plan->n_sources == 0);
    if (needs_plan && gw_tracker_client_has_timed_out(deadlines->tracker))
        return fail_to_reach(&deadlines->tracker->call, error);
    if (is_alone && has_passed(life, 0, spec->timeouts.peer_wait_ms))
        return gw_fail(error, GW_TIMEOUT, "nobody has offered %s in %s", spec->name,
                       text_of(spec->timeouts.peer_wait_ms).text);
    if (is_alone || life->disk_tasks > 0) /* a slow disk is not a peer's fault */
        deadlines->excused_ms = life->now_ms;
    if (!has_stalled(deadlines, spec->timeouts.stall_ms))
        return copy->has_tried_opening && !copy->is_busy ? check_overall(deadlines, error) : GW_OK;
    gw_error_set(error, GW_TIMEOUT, "no progress for %s", text_of(spec->timeouts.stall_ms).text);
    return add_position(deadlines, error);
}

/* The coordinator watches an upload's progress itself, and ends the call if there is none. */
static gw_status check_upload(const gw_artifact_deadlines *deadlines, gw_error *error) {
    const gw_lifecycle *life = deadlines->life;
    const gw_coordinator_call *call = &deadlines->uploader->call;
    if (!deadlines->uploader->is_calling &&
        has_passed(life, call->lost_ms, life->spec.timeouts.stall_ms))
        return fail_to_reach(call, error);
    return check_overall(deadlines, error);
}

/* Receivers have deadlines of their own, so a source waits for as long as there are receivers. */
static gw_status check_shared_source(gw_artifact_deadlines *deadlines, gw_error *error) {
    const gw_artifact_spec *spec = &deadlines->life->spec;
    const gw_tracker_client *tracker = deadlines->tracker;
    const Gw__TransferPlan *plan = tracker->plan;
    if (gw_tracker_client_has_timed_out(tracker) && !tracker->downloader->server->pullers)
        return fail_to_reach(&tracker->call, error);
    if (!plan || plan->parts > 0)
        deadlines->excused_ms = deadlines->life->now_ms;
    if (!plan || !has_stalled(deadlines, spec->timeouts.peer_wait_ms))
        return GW_OK;
    return gw_fail(error, GW_TIMEOUT, "%zu of %u receivers have %s, and no other has come in %s",
                   plan->n_served, plan->receivers, spec->name,
                   text_of(spec->timeouts.peer_wait_ms).text);
}

gw_status gw_artifact_deadlines_check(gw_artifact_deadlines *deadlines, gw_error *error) {
    const gw_artifact_spec *spec = &deadlines->life->spec;
    if (deadlines->life->phase >= (spec->is_source ? GW_ARTIFACT_DONE : GW_ARTIFACT_WHOLE))
        return GW_OK;
    if (!spec->is_source)
        return check_receiver(deadlines, error);
    if (spec->is_uploaded)
        return check_upload(deadlines, error);
    return spec->is_shared ? check_shared_source(deadlines, error) : GW_OK;
}
