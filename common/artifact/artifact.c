#include <string.h>
#include <unistd.h>

#include "common/artifact/artifact_state.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/random.h"

/* Beyond this, the manifest's memory is taken from that of the pieces. */
#define LONG_MANIFEST_BYTES (2 * GW_MIB)

void gw_artifact_advance(gw_artifact *artifact) {
    gw_loop_post(artifact->hub->loop, &artifact->advance);
}

void gw_artifact_moved(gw_artifact *artifact) {
    artifact->moved_ms = artifact->now_ms;
    artifact->hub->progress++;
}

/* A receiver that stops is, to its peers, only one that they can no longer reach. */
static void hang_up(gw_artifact *artifact, const gw_error *why) {
    gw_error told = *why;
    told.status = artifact->spec.is_source ? why->status : GW_UNREACHABLE;
    gw_supplies_close(&artifact->supplies, &told);
    gw_links_close(artifact, why);
    gw_membership_leave(artifact, &told);
    artifact->upload.stream = NULL;
    gw_loop_unschedule(artifact->hub->loop, &artifact->tick);
    gw_artifact_advance(artifact);
}

void gw_artifact_fail(gw_artifact *artifact, const gw_error *why) {
    if (gw_artifact_is_over(artifact))
        return;
    artifact->fault = *why;
    artifact->phase = GW_ARTIFACT_FAILED;
    hang_up(artifact, why);
}

void gw_artifact_close(gw_artifact *artifact) {
    gw_artifact **link = &artifact->hub->artifacts;
    while (*link != artifact)
        link = &(*link)->next;
    *link = artifact->next;
    artifact->is_closing = true;
    hang_up(artifact, &(gw_error){GW_UNREACHABLE, "it has stopped serving this"});
}

void gw_artifact_hold(gw_artifact *artifact, uint32_t piece) {
    gw_bits_add(artifact->held, piece);
    artifact->held_count++;
    artifact->bytes_held += gw_piece_size(&artifact->listing, piece);
}

/* While it is staged, a piece can be fetched again. Once it is published the files are their
 * owner's to change, and a receiver only stops offering them. */
void gw_artifact_lose(gw_artifact *artifact, uint32_t piece, const gw_error *why) {
    if (artifact->spec.is_source)
        gw_artifact_fail(artifact, why);
    if (gw_artifact_is_over(artifact) || !gw_bits_has(artifact->held, piece))
        return;
    gw_log(GW_LOG_WARN, "%s", why->message);
    gw_bits_remove(artifact->held, piece);
    if (artifact->phase != GW_ARTIFACT_MOVING)
        return;
    if (artifact->is_in_big_chore || !artifact->storage.is_writable) {
        gw_artifact_fail(artifact, why);
        return;
    }
    artifact->held_count--;
    artifact->bytes_held -= gw_piece_size(&artifact->listing, piece);
    gw_picker_lose(&artifact->picker, piece);
}

gw_status gw_artifact_listed(gw_artifact *artifact, gw_error *error) {
    const gw_listing *listing = &artifact->listing;
    GW_TRY(GW_NEW(artifact->digests, listing->piece_count, error));
    GW_TRY(GW_NEW(artifact->held, gw_bits_words(listing->piece_count), error));
    if (!artifact->spec.is_source)
        GW_TRY(gw_picker_init(&artifact->picker, listing->piece_count, listing->piece_bytes,
                              gw_random_id(), error));
    if (listing->packed.size + listing->piece_count * sizeof(gw_sha256) > LONG_MANIFEST_BYTES) {
        artifact->picker.in_flight_bytes /= 2;
        artifact->recent.is_frugal = true;
    }
    artifact->is_listed = true;
    artifact->phase = GW_ARTIFACT_MOVING;
    artifact->listed_ms = artifact->now_ms;
    gw_artifact_moved(artifact);
    return GW_OK;
}

bool gw_line_dial(gw_artifact *artifact, gw_line *line, const char *method) {
    gw_hub *hub = artifact->hub;
    if (line->stream || artifact->now_ms < line->redial_ms)
        return false;
    line->redial_ms = artifact->now_ms + GW_REDIAL_MS;
    return gw_stream_open_bulk(hub->loop, hub->node.security, &hub->node.coordinator, method,
                               &line->stream, &line->why) == GW_OK;
}

void gw_line_broke(gw_artifact *artifact, gw_line *line, const gw_error *why) {
    if (line->has_answered)
        line->lost_ms = artifact->now_ms;
    line->stream = NULL;
    line->has_answered = false;
    line->why = *why;
}

/* The owner may free what it lent once no chore can touch it. The manifest is ours, and stays until
 * the network has let go of it. */
static void wind_up(gw_artifact *artifact) {
    if (artifact->chores == 0 && !artifact->has_closed) {
        artifact->has_closed = true;
        gw_storage_close(&artifact->storage);
        if (artifact->pin >= 0)
            close(artifact->pin);
        artifact->spec.closed(artifact->spec.context);
    }
    if (!artifact->has_closed || artifact->supply_count > 0)
        return;
    gw_recent_clear(&artifact->recent);
    gw_listing_free(&artifact->listing);
    gw_picker_free(&artifact->picker);
    gw_wire_free(artifact->plan);
    free(artifact->digests);
    free(artifact->held);
    free(artifact);
}

static bool is_done(const gw_artifact *artifact) {
    if (artifact->spec.is_uploaded)
        return artifact->is_uploaded;
    return artifact->spec.is_shared && !gw_membership_is_needed(artifact);
}

static void advance(void *context) {
    static void (*const steps[])(gw_artifact *) = {gw_membership_advance, gw_upload_advance,
                                                   gw_links_advance, gw_supplies_advance};
    gw_artifact *artifact = context;
    gw_error error;
    if (artifact->is_closing) {
        wind_up(artifact);
        return;
    }
    if (!gw_artifact_is_over(artifact) && gw_disk_advance(artifact, &error) != GW_OK)
        gw_artifact_fail(artifact, &error);
    for (size_t i = 0; i < GW_COUNT(steps) && !gw_artifact_is_over(artifact); i++)
        steps[i](artifact);
    if (artifact->phase == GW_ARTIFACT_WHOLE && is_done(artifact))
        artifact->phase = GW_ARTIFACT_DONE;
    if (artifact->told_phase != artifact->phase) {
        artifact->told_phase = artifact->phase;
        artifact->spec.changed(artifact->spec.context);
    }
}

static void tick(void *context) {
    gw_artifact *artifact = context;
    gw_error error;
    int64_t clock_ms = gw_now_ms();
    artifact->now_ms += GW_MIN(clock_ms - artifact->ticked_ms, 10L * GW_ARTIFACT_TICK_MS);
    artifact->ticked_ms = clock_ms;
    if (!artifact->supplies && artifact->phase >= GW_ARTIFACT_WHOLE)
        gw_recent_clear(&artifact->recent);
    artifact->is_contended = false; /* try again */
    gw_loop_schedule(artifact->hub->loop, &artifact->tick, GW_ARTIFACT_TICK_MS);
    if (gw_deadlines_check(artifact, &error) != GW_OK)
        gw_artifact_fail(artifact, &error);
    gw_artifact_advance(artifact);
}

gw_status gw_artifact_open(gw_hub *hub, const gw_artifact_spec *spec, gw_artifact **out,
                           gw_error *error) {
    GW_ASSERT((hub->listener || !spec->is_shared) && (spec->id || !spec->cache));
    if (spec->id && !gw_sha256_is_text(spec->id))
        return gw_fail(error, GW_INVALID, "'%.80s' is not the id of an artifact", spec->id);
    GW_TRY(GW_NEW(*out, 1, error));
    gw_artifact *artifact = *out;
    *artifact = (gw_artifact){hub,
                              hub->artifacts,
                              *spec,
                              .advance = {advance, artifact},
                              .tick = {tick, artifact},
                              .storage = GW_STORAGE_INIT,
                              .pin = -1,
                              .ticked_ms = gw_now_ms()};
    hub->artifacts = artifact;
    gw_format(artifact->wanted_id.text, sizeof artifact->wanted_id, "%s", spec->id ? spec->id : "");
    if (!spec->is_shared)
        gw_links_follow(artifact, &(Gw__TransferPlan){.parts = 1});
    gw_loop_schedule(hub->loop, &artifact->tick, GW_ARTIFACT_TICK_MS);
    gw_artifact_advance(artifact);
    return GW_OK;
}

gw_artifact_status gw_artifact_measure(const gw_artifact *artifact) {
    gw_artifact_status status = {.phase = artifact->phase,
                                 .bytes_held = artifact->bytes_held,
                                 .bytes_fetched = artifact->bytes_fetched,
                                 .bytes_sent = artifact->bytes_sent,
                                 .id = artifact->id,
                                 .pullers = artifact->supply_count,
                                 .fault = artifact->fault};
    if (artifact->is_listed) {
        status.files = artifact->listing.file_count;
        status.bytes = artifact->listing.bytes;
    }
    if (artifact->plan) {
        status.served = (uint32_t)artifact->plan->n_served;
        status.receiving = artifact->plan->parts;
    }
    return status;
}

gw_piece gw_artifact_file(const gw_artifact *artifact, const char *path) {
    const gw_entry *entry = gw_listing_find(&artifact->listing, path);
    if (!entry)
        return (gw_piece){0};
    return (gw_piece){artifact->storage.blocks[entry - artifact->listing.entries], entry->size};
}
