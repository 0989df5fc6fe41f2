/* Puts an artifact together from its parts, and lets each react whenever one of them wakes it. */
#include "common/artifact/deadlines.h"
#include "common/artifact/relay_source.h"
#include "common/base/memory.h"

/* A part calls only the parts before it, and each is written only by its own file. */
struct gw_artifact {
    gw_lifecycle life;
    gw_content content;
    gw_local_copy copy;
    gw_piece_server server;
    gw_downloader downloader;
    gw_uploader uploader;
    gw_relay_source relay;
    gw_tracker_client tracker;
    gw_artifact_deadlines deadlines;

    gw_timer tick;
    gw_artifact_phase reported_phase;
    bool has_closed;
};

/* To its peers, a receiver that stops is only a node that they can no longer reach. */
static void disconnect(gw_artifact *artifact) {
    static const gw_error closed = {GW_UNREACHABLE, "it has stopped serving this"};
    const gw_lifecycle *life = &artifact->life;
    const gw_error *why = life->phase == GW_ARTIFACT_FAILED ? &life->fault : &closed;
    gw_error told = *why;
    told.status = life->spec.is_source ? why->status : GW_UNREACHABLE;
    gw_piece_server_close(&artifact->server, &told);
    gw_downloader_close(&artifact->downloader, why);
    gw_relay_source_close(&artifact->relay);
    gw_tracker_client_leave(&artifact->tracker, &told);
    gw_loop_unschedule(life->context->loop, &artifact->tick);
}

void gw_artifact_close(gw_artifact *artifact) {
    gw_lifecycle_close(&artifact->life);
    disconnect(artifact);
}

/* The owner may free what it lent once no disk task can touch it. The manifest is the artifact's
 * own, and stays until the network has given it back. */
static void free_if_unused(gw_artifact *artifact) {
    if (artifact->life.disk_tasks == 0 && !artifact->has_closed) {
        artifact->has_closed = true;
        gw_local_copy_close(&artifact->copy);
        artifact->life.spec.closed(artifact->life.spec.context);
    }
    if (!artifact->has_closed || artifact->server.puller_count > 0)
        return;
    gw_piece_cache_clear(&artifact->server.cache);
    gw_content_free(&artifact->content);
    gw_wire_free(artifact->tracker.plan);
    free(artifact);
}

static bool is_done(const gw_artifact *artifact) {
    if (artifact->life.spec.is_uploaded)
        return artifact->uploader.is_uploaded;
    return artifact->life.spec.is_shared && !gw_tracker_client_is_needed(&artifact->tracker);
}

static gw_status advance_parts(gw_artifact *artifact, gw_error *error) {
    GW_TRY(gw_local_copy_advance(&artifact->copy, error));
    gw_tracker_client_advance(&artifact->tracker);
    GW_TRY(gw_uploader_advance(&artifact->uploader, error));
    gw_relay_source_advance(&artifact->relay);
    gw_downloader_advance(&artifact->downloader);
    gw_piece_server_advance(&artifact->server);
    if (artifact->life.phase == GW_ARTIFACT_WHOLE && is_done(artifact))
        gw_lifecycle_enter(&artifact->life, GW_ARTIFACT_DONE);
    return GW_OK;
}

static void advance(void *context) {
    gw_artifact *artifact = context;
    gw_lifecycle *life = &artifact->life;
    gw_error error;
    if (life->is_closing) {
        free_if_unused(artifact);
        return;
    }
    if (life->phase != GW_ARTIFACT_FAILED && advance_parts(artifact, &error) != GW_OK)
        gw_lifecycle_fail(life, &error);
    if (artifact->reported_phase == life->phase)
        return;
    artifact->reported_phase = life->phase;
    if (life->phase == GW_ARTIFACT_FAILED)
        disconnect(artifact);
    life->spec.changed(life->spec.context);
}

static void tick(void *context) {
    gw_artifact *artifact = context;
    gw_error error;
    gw_lifecycle_tick(&artifact->life);
    gw_loop_schedule(artifact->life.context->loop, &artifact->tick, GW_ARTIFACT_TICK_MS);
    if (gw_artifact_deadlines_check(&artifact->deadlines, &error) != GW_OK)
        gw_lifecycle_fail(&artifact->life, &error);
}

gw_status gw_artifact_open(gw_hub *hub, const gw_artifact_spec *spec, gw_artifact **out,
                           gw_error *error) {
    gw_artifact_context *context = gw_hub_context(hub);
    GW_ASSERT((context->address.text[0] || !spec->is_shared) && (spec->id || !spec->cache));
    if (spec->id && !gw_sha256_is_text(spec->id))
        return gw_fail(error, GW_INVALID, "'%.80s' is not the id of an artifact", spec->id);
    GW_TRY(GW_NEW(*out, 1, error));
    gw_artifact *artifact = *out;
    gw_lifecycle *life = &artifact->life;
    *artifact =
        (gw_artifact){.life = gw_lifecycle_make(context, spec, (gw_task){advance, artifact}),
                      .downloader = {life, &artifact->content, &artifact->server,
                                     &artifact->tracker.call, UINT64_MAX},
                      .uploader = {&artifact->server, {life}},
                      .relay = {&artifact->server, {life}},
                      .tracker = {&artifact->downloader, {life}},
                      .deadlines = {life, &artifact->copy, &artifact->tracker, &artifact->uploader},
                      .tick = {tick, artifact}};
    gw_content_expect(&artifact->content, spec->id ? spec->id : "");
    gw_local_copy_init(&artifact->copy, life, &artifact->content);
    gw_piece_server_open(&artifact->server, gw_hub_send_pool(hub), &artifact->copy);
    if (!spec->is_shared)
        gw_downloader_follow(&artifact->downloader, &(Gw__TransferPlan){.parts = 1});
    gw_loop_schedule(context->loop, &artifact->tick, GW_ARTIFACT_TICK_MS);
    gw_lifecycle_wake(life);
    return GW_OK;
}

void gw_artifact_serve(gw_artifact *artifact, gw_stream *stream) {
    gw_piece_server_accept(&artifact->server, stream);
}

void gw_artifact_accept(gw_artifact *artifact, gw_stream *stream) {
    gw_downloader_accept(&artifact->downloader, stream);
}

gw_artifact_status gw_artifact_measure(const gw_artifact *artifact) {
    const gw_content *content = &artifact->content;
    const Gw__TransferPlan *plan = artifact->tracker.plan;
    return (gw_artifact_status){.phase = artifact->life.phase,
                                .files = content->listing.file_count,
                                .bytes = content->listing.bytes,
                                .bytes_held = content->bytes_held,
                                .bytes_fetched = artifact->downloader.bytes_fetched,
                                .bytes_sent = artifact->server.bytes_sent,
                                .id = content->id,
                                .served = plan ? (uint32_t)plan->n_served : 0,
                                .receiving = plan ? plan->parts : 0,
                                .pullers = artifact->server.puller_count,
                                .fault = artifact->life.fault,
                                .is_disk_fault = artifact->life.is_disk_fault};
}

void gw_artifact_limit(gw_artifact *artifact, uint64_t bytes) {
    artifact->downloader.limit_bytes = bytes;
    gw_lifecycle_wake(&artifact->life);
}

gw_piece gw_artifact_file(const gw_artifact *artifact, const char *path) {
    const gw_listing *listing = &artifact->content.listing;
    const gw_entry *entry = gw_listing_find(listing, path);
    if (!entry)
        return (gw_piece){0};
    return (gw_piece){artifact->copy.storage.blocks[entry - listing->entries], entry->size};
}
