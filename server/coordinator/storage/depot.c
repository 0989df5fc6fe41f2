#include "server/coordinator/storage/depot.h"

#include <inttypes.h>
#include <string.h>

#include "common/artifact/staging.h"
#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"

enum {
    SHELF_LIMIT = 4096, /* beside those of checkpoints, which running jobs need */
    FETCH_LIMIT = 64,
    IDLE_FETCH_MS = 300000,
    CROWDED_FETCH_MS = 10000, /* the same, when another wants its place */
    UNCLAIMED_MS = 10000      /* between an upload and the job that it is for */
};

typedef struct shelf {
    gw_depot *depot;
    gw_artifact *artifact;
    char name[GW_ARTIFACT_NAME_BYTES];
    gw_path directory; /* empty for an input */
    gw_file_set files; /* of a directory, if not all are meant */
    bool is_too_large;
    uint64_t job_id; /* of an output that is arriving */
    int64_t kept_until_ms;
    bool is_fetch; /* of a whole output, for one puller */
    uint64_t bytes_moved;
    int64_t moved_ms;
    struct shelf *next;
} shelf;

struct gw_depot {
    gw_depot_options options;
    gw_hub *hub;
    shelf *shelves;
    size_t shelf_count, fetch_count;
};

gw_status gw_depot_create(gw_loop *loop, const gw_depot_options *options, gw_depot **depot,
                          gw_error *error) {
    GW_TRY(GW_NEW(*depot, 1, error));
    (*depot)->options = *options;
    return gw_hub_create(loop, &(gw_node_options){0}, &(*depot)->hub, error);
}

static void clear(shelf *gone) {
    shelf **link = &gone->depot->shelves;
    while (*link != gone)
        link = &(*link)->next;
    *link = gone->next;
    gone->depot->shelf_count--;
    gone->depot->fetch_count -= gone->is_fetch;
    gw_artifact_close(gone->artifact);
}

void gw_depot_stop(gw_depot *depot) {
    if (!depot)
        return;
    while (depot->shelves)
        clear(depot->shelves);
    gw_hub_stop(depot->hub);
}

void gw_depot_destroy(gw_depot *depot) {
    if (depot)
        gw_hub_destroy(depot->hub);
    free(depot);
}

static void changed(void *context) {
    shelf *kept = context;
    const gw_depot_options *options = &kept->depot->options;
    gw_artifact_status status = gw_artifact_measure(kept->artifact);
    if (status.phase == GW_ARTIFACT_FAILED) {
        gw_log(GW_LOG_WARN, "artifact=%.20s failed: %s", kept->name, status.fault.message);
        kept->is_too_large = status.fault.status == GW_EXHAUSTED;
        clear(kept);
    } else if (status.phase == GW_ARTIFACT_WHOLE && kept->job_id) {
        clear(kept);
        options->stored(options->context, kept->job_id, kept->name);
    } else if (status.phase == GW_ARTIFACT_WHOLE && !kept->directory.text[0]) {
        kept->kept_until_ms = gw_now_ms() + UNCLAIMED_MS;
    }
}

/* A checkpoint that did not fit must not keep the disk full. */
static void closed(void *context) {
    shelf *gone = context;
    gw_path staging;
    gw_error error;
    if (gone->job_id && gone->is_too_large &&
        gw_target_staging(gone->directory.text, &staging, &error) == GW_OK)
        gw_directory_remove(staging.text);
    gw_file_set_free(&gone->files);
    free(gone);
}

static shelf *find(const gw_depot *depot, const char *name, uint64_t job_id) {
    shelf *found = depot->shelves;
    while (found && (strcmp(found->name, name) != 0 || found->job_id != job_id))
        found = found->next;
    return found;
}

static bool make_room_for_fetch(gw_depot *depot) {
    shelf *idlest = NULL;
    for (shelf *kept = depot->shelves; kept; kept = kept->next)
        if (kept->is_fetch && (!idlest || kept->moved_ms < idlest->moved_ms))
            idlest = kept;
    if (!idlest || gw_now_ms() - idlest->moved_ms < CROWDED_FETCH_MS)
        return false;
    clear(idlest);
    return true;
}

/* Without a directory, `spec.name` is the id of an input. */
static gw_status put_up(gw_depot *depot, gw_artifact_spec spec, shelf **out, gw_error *error) {
    if (spec.selection.is_live && depot->fetch_count == FETCH_LIMIT && !make_room_for_fetch(depot))
        return gw_fail(error, GW_EXHAUSTED, "it is already serving %d fetches", FETCH_LIMIT);
    if (!spec.job_id && spec.selection.count == 0 && depot->shelf_count >= SHELF_LIMIT)
        return gw_fail(error, GW_EXHAUSTED, "it has %d artifacts open", SHELF_LIMIT);
    shelf *added;
    GW_TRY(GW_NEW(added, 1, error));
    *added = (shelf){depot, .job_id = spec.job_id, .is_fetch = spec.selection.is_live,
                     .moved_ms = gw_now_ms(), .next = depot->shelves};
    gw_format(added->name, sizeof added->name, "%s", spec.name);
    if (spec.directory) {
        snprintf(added->directory.text, sizeof added->directory, "%s", spec.directory);
        spec.directory = added->directory.text;
    } else {
        spec.id = added->name;
        spec.cache = &depot->options.cache;
    }
    spec.name = added->name;
    spec.patience.still_ms = GW_PATIENCE_INIT.still_ms; /* the overall deadline is the caller's */
    spec.changed = changed;
    spec.closed = closed;
    spec.context = added;
    if (gw_artifact_open(depot->hub, &spec, &added->artifact, error) != GW_OK) {
        free(added);
        return gw_error_status(error);
    }
    *out = depot->shelves = added;
    depot->shelf_count++;
    depot->fetch_count += added->is_fetch;
    return GW_OK;
}

gw_status gw_depot_keep_input(gw_depot *depot, const Gw__Input *input, gw_error *error) {
    gw_path path;
    shelf *kept = find(depot, input->id, 0);
    GW_TRY(gw_cache_path(&depot->options.cache, input->id, &path, error));
    if (!gw_sha256_is_text(input->id) || !gw_path_exists(path.text))
        return gw_fail(error, GW_INVALID,
                       "%s has not been uploaded, or the cache was too small to keep it beside the "
                       "job's other inputs",
                       input->key);
    gw_artifact_spec spec = {input->id, .is_source = true, .most_bytes = input->bytes};
    return kept ? GW_OK : put_up(depot, spec, &kept, error);
}

void gw_depot_take_upload(gw_depot *depot, const Gw__UploadLabel *label, const char *output,
                          gw_stream *stream) {
    gw_error error;
    gw_path target;
    gw_artifact_spec spec = {label->name, .directory = output ? target.text : NULL,
                             .most_bytes = label->bytes, .job_id = label->job_id};
    shelf *kept = find(depot, label->name, label->job_id);
    if (!output && !gw_sha256_is_text(label->name))
        gw_stream_close(stream, &(gw_error){GW_INVALID, "an input must be named by its id"});
    else if (kept || ((!output || gw_path_join(&target, output, label->name, &error) == GW_OK) &&
                      put_up(depot, spec, &kept, &error) == GW_OK))
        gw_artifact_accept(kept->artifact, stream);
    else
        gw_stream_close(stream, &error);
}

void gw_depot_cancel_uploads(gw_depot *depot, uint64_t job_id) {
    for (shelf *kept = depot->shelves, *next; kept; kept = next) {
        next = kept->next;
        if (kept->job_id == job_id)
            clear(kept);
    }
}

void gw_depot_serve_input(gw_depot *depot, const char *id, gw_stream *stream) {
    shelf *kept = find(depot, id, 0);
    if (kept)
        gw_artifact_serve(kept->artifact, stream);
    else
        gw_stream_close(stream,
                        &(gw_error){GW_INVALID, "it does not have this: submit the job again"});
}

void gw_depot_serve_files(gw_depot *depot, const char *name, gw_file_set *files,
                          gw_stream *stream) {
    gw_error error;
    gw_artifact_spec spec = {
        name, .is_source = true, .directory = files->directory.text,
        .selection = {(const char *const *)files->names, files->count, .is_live = !files->names}};
    shelf *kept = files->names ? find(depot, name, 0) : NULL;
    if (!kept && put_up(depot, spec, &kept, &error) == GW_OK) {
        kept->files = *files;
        *files = (gw_file_set){0};
    }
    if (kept)
        gw_artifact_serve(kept->artifact, stream);
    else
        gw_stream_close(stream, &error);
}

bool gw_depot_is_serving(const gw_depot *depot, const char *directory) {
    const shelf *kept = depot->shelves;
    while (kept && (strcmp(kept->directory.text, directory) != 0 ||
                    gw_artifact_measure(kept->artifact).pullers == 0))
        kept = kept->next;
    return kept != NULL;
}

/* While an output is being fetched, its checkpoints are not pruned. */
static bool is_idle_fetch(shelf *kept, const gw_artifact_status *status) {
    if (kept->bytes_moved != status->bytes_held + status->bytes_sent)
        kept->moved_ms = gw_now_ms();
    kept->bytes_moved = status->bytes_held + status->bytes_sent;
    return kept->is_fetch && gw_now_ms() - kept->moved_ms > IDLE_FETCH_MS;
}

void gw_depot_sweep(gw_depot *depot) {
    for (shelf *kept = depot->shelves, *next; kept; kept = next) {
        next = kept->next;
        gw_artifact_status status = gw_artifact_measure(kept->artifact);
        bool is_input = !kept->directory.text[0];
        if (kept->job_id || (status.pullers > 0 && !is_idle_fetch(kept, &status)) ||
            gw_now_ms() < kept->kept_until_ms ||
            (is_input && (status.phase < GW_ARTIFACT_WHOLE ||
                          depot->options.is_needed(depot->options.context, kept->name))))
            continue;
        clear(kept);
    }
}
