/* An artifact's work on the lanes: opening its storage, hashing what is there, and publishing. */
#include <string.h>

#include "common/artifact/artifact_state.h"
#include "common/artifact/staging.h"
#include "common/base/memory.h"

#define SURVEY_BYTES (2 * GW_MIB)

static void finish_chore(void *context) {
    gw_chore *chore = context;
    chore->artifact->chores--;
    gw_artifact_advance(chore->artifact);
    chore->finish(chore);
}

static void work_on_chore(void *context) {
    gw_chore *chore = context;
    gw_status status = chore->work(chore, &chore->outcome);
    chore->outcome.status = status;
    chore->task.run = finish_chore;
    gw_loop_post(chore->artifact->hub->loop, &chore->task);
}

void gw_chore_start(gw_artifact *artifact, gw_chore *chore, gw_lane *lane) {
    gw_hub *hub = artifact->hub;
    chore->artifact = artifact;
    chore->task = (gw_task){work_on_chore, chore};
    artifact->chores++;
    gw_lane_post(lane ? lane : hub->lanes[hub->next_lane++ % hub->lane_count], &chore->task);
}

static gw_status find_directory(gw_artifact *artifact, gw_path *directory, gw_error *error) {
    const gw_artifact_spec *spec = &artifact->spec;
    if (!spec->cache)
        return gw_path_absolute(directory, ".", spec->directory, error);
    if (artifact->pin < 0)
        GW_TRY(gw_cache_admit(spec->cache, spec->id, spec->most_bytes, &artifact->pin, error));
    return gw_cache_path(spec->cache, spec->id, directory, error);
}

static gw_status open_source(gw_chore *chore, gw_error *error) {
    gw_artifact *artifact = chore->artifact;
    const gw_artifact_spec *spec = &artifact->spec;
    if (!spec->directory && !spec->cache)
        return gw_storage_lend(&artifact->storage, spec->files, spec->file_count,
                               &artifact->listing, error);
    gw_path directory;
    GW_TRY(find_directory(artifact, &directory, error));
    return gw_storage_scan(&artifact->storage, directory.text, spec->selection, &artifact->listing,
                           error);
}

/* GW_TIMEOUT stands for: another process is filling this place in the cache. */
static gw_status open_target(gw_chore *chore, gw_error *error) {
    gw_artifact *artifact = chore->artifact;
    const gw_artifact_spec *spec = &artifact->spec;
    if (!spec->directory && artifact->listing.bytes > spec->most_bytes)
        return gw_fail(error, GW_INVALID, "it is %s, where at most %s was expected",
                       gw_bytes_text((double)artifact->listing.bytes).text,
                       gw_bytes_text((double)spec->most_bytes).text);
    if (!spec->directory && !spec->cache)
        return gw_storage_allocate(&artifact->storage, &artifact->listing, error);
    gw_path directory;
    GW_TRY(find_directory(artifact, &directory, error));
    gw_staging_request request = {&artifact->listing, directory.text, .repairs = spec->cache};
    gw_status status = gw_staging_open(&artifact->storage, &request, error);
    if (status != GW_OK)
        gw_storage_close(&artifact->storage);
    return request.is_busy && spec->cache ? GW_TIMEOUT : status;
}

static bool end_big_chore(gw_chore *chore) {
    chore->artifact->is_in_big_chore = false;
    gw_artifact_moved(chore->artifact);
    if (chore->outcome.status != GW_OK)
        gw_artifact_fail(chore->artifact, &chore->outcome);
    return !gw_artifact_is_over(chore->artifact);
}

static void opened(gw_chore *chore) {
    gw_artifact *artifact = chore->artifact;
    artifact->has_tried_opening = true;
    if (chore->outcome.status == GW_TIMEOUT) {
        artifact->is_contended = true;
        chore->outcome.status = GW_OK;
    } else if (chore->outcome.status == GW_OK && artifact->spec.is_source &&
               !gw_artifact_is_over(artifact)) {
        gw_artifact_listed(artifact, &chore->outcome);
    } else {
        artifact->listed_ms = artifact->now_ms; /* the deadline does not grow with the files */
    }
    artifact->is_open = end_big_chore(chore) && !artifact->is_contended;
}

static gw_status publish(gw_chore *chore, gw_error *error) {
    gw_artifact *artifact = chore->artifact;
    GW_TRY(gw_staging_publish(&artifact->storage, error));
    artifact->copy_id = gw_staging_copy_id(&artifact->storage);
    return GW_OK;
}

static void published(gw_chore *chore) {
    if (!end_big_chore(chore))
        return;
    chore->artifact->phase = GW_ARTIFACT_WHOLE;
    chore->artifact->lingering_ms = chore->artifact->now_ms;
    gw_links_close(chore->artifact, NULL);
}

static void start_big_chore(gw_artifact *artifact, gw_chore chore) {
    artifact->big_chore = chore;
    artifact->is_in_big_chore = true;
    gw_chore_start(artifact, &artifact->big_chore, NULL);
}

static gw_status survey_piece(gw_survey *survey, uint32_t piece, uint8_t *bytes, gw_error *error) {
    gw_artifact *artifact = survey->chore.artifact;
    gw_sha256 digest;
    if (gw_storage_has_hole(&artifact->storage, piece))
        return GW_OK;
    GW_TRY(gw_storage_read(&artifact->storage, piece, bytes, error));
    GW_TRY(
        gw_sha256_of((gw_piece){bytes, gw_piece_size(&artifact->listing, piece)}, &digest, error));
    if (artifact->spec.is_source)
        artifact->digests[piece] = digest;
    if (memcmp(&digest, &artifact->digests[piece], sizeof digest) == 0)
        survey->matches |= (uint64_t)1 << (piece - survey->first);
    return GW_OK;
}

static gw_status run_survey(gw_chore *chore, gw_error *error) {
    gw_survey *survey = (gw_survey *)chore;
    uint8_t *bytes = gw_storage_buffer(chore->artifact->listing.piece_bytes, error);
    gw_status status = bytes ? GW_OK : GW_EXHAUSTED;
    for (uint32_t i = 0; i < survey->count && status == GW_OK; i++)
        status = survey_piece(survey, survey->first + i, bytes, error);
    free(bytes);
    return status;
}

static void survey_finished(gw_chore *chore) {
    ((gw_survey *)chore)->is_finished = true;
}

static gw_status retire(gw_artifact *artifact, const gw_survey *survey, gw_error *error) {
    if (survey->chore.outcome.status != GW_OK)
        return (*error = survey->chore.outcome).status;
    for (uint32_t piece = survey->first; piece < survey->first + survey->count; piece++) {
        bool matches = survey->matches >> (piece - survey->first) & 1;
        if (!matches && !artifact->storage.is_writable)
            return gw_fail_on_occupied(error, artifact->storage.path.text,
                                       gw_piece_label_of(&artifact->listing, piece).text);
        if (matches)
            gw_artifact_hold(artifact, piece);
        if (artifact->spec.is_source)
            artifact->digest_count++;
        else
            gw_picker_judge(&artifact->picker, !matches, gw_now_us());
    }
    if (survey->matches)
        gw_supplies_offer(artifact, survey->first, survey->count);
    gw_artifact_moved(artifact);
    return GW_OK;
}

/* Runs of pieces are hashed side by side, and taken in order. */
static gw_status advance_surveys(gw_artifact *artifact, gw_error *error) {
    const gw_listing *listing = &artifact->listing;
    uint32_t lanes = artifact->hub->lane_count;
    uint32_t end = artifact->spec.is_source ? listing->piece_count : artifact->digest_count;
    for (; artifact->storage.is_blank && artifact->surveyed < end; artifact->surveyed++)
        gw_picker_judge(&artifact->picker, true, gw_now_us());
    while (artifact->surveys_retired < artifact->surveys_begun &&
           artifact->surveys[artifact->surveys_retired % lanes].is_finished)
        GW_TRY(retire(artifact, &artifact->surveys[artifact->surveys_retired++ % lanes], error));
    while (artifact->surveyed < end &&
           artifact->surveys_begun - artifact->surveys_retired < lanes) {
        gw_survey *survey = &artifact->surveys[artifact->surveys_begun++ % lanes];
        uint32_t count =
            GW_MIN(end - artifact->surveyed, (uint32_t)SURVEY_BYTES / listing->piece_bytes);
        *survey = (gw_survey){{run_survey, survey_finished}, artifact->surveyed, count};
        artifact->surveyed += count;
        gw_chore_start(artifact, &survey->chore, NULL);
    }
    return GW_OK;
}

/* Peers pass the digests on, so only the id vouches for them, unless the coordinator sent them. */
static gw_status check_id(gw_artifact *artifact, bool *is_vouched_for, gw_error *error) {
    const gw_artifact_spec *spec = &artifact->spec;
    const char *wanted = artifact->wanted_id.text;
    if (!artifact->id.text[0])
        GW_TRY(gw_listing_identify(&artifact->listing, artifact->digests, &artifact->id, error));
    if (wanted[0] && strcmp(wanted, artifact->id.text) != 0)
        return gw_fail(
            error, GW_INVALID, "the content of %s is not what was announced (%.12s, not %.12s): %s",
            spec->is_source ? artifact->storage.path.text : spec->name, artifact->id.text, wanted,
            spec->is_source ? "it has been changed" : "its source has changed");
    *is_vouched_for = wanted[0] || spec->is_source || spec->is_at_coordinator || !spec->is_shared;
    return GW_OK;
}

gw_status gw_disk_advance(gw_artifact *artifact, gw_error *error) {
    bool is_source = artifact->spec.is_source, is_vouched_for = false;
    if (artifact->is_in_big_chore || artifact->phase >= GW_ARTIFACT_WHOLE)
        return GW_OK;
    if (!artifact->is_open && !artifact->is_contended && (is_source || artifact->is_listed))
        start_big_chore(artifact, (gw_chore){is_source ? open_source : open_target, opened});
    if (!artifact->is_open)
        return GW_OK;
    GW_TRY(advance_surveys(artifact, error));
    if (artifact->digest_count == artifact->listing.piece_count)
        GW_TRY(check_id(artifact, &is_vouched_for, error));
    if (!is_vouched_for || artifact->held_count < artifact->listing.piece_count)
        return GW_OK;
    if (is_source)
        artifact->phase = GW_ARTIFACT_WHOLE;
    else
        start_big_chore(artifact, (gw_chore){publish, published});
    return GW_OK;
}
