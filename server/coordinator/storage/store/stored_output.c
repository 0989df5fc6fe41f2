#include "server/coordinator/storage/store/stored_output.h"

#include "common/base/memory.h"
#include "common/formats/safetensors.h"
#include "server/coordinator/storage/metrics_file.h"
#include "server/coordinator/storage/store/mirror.h"
#include "server/coordinator/storage/store/stored_checkpoint.h"
#include "server/coordinator/storage/survey.h"

/* What one listing shows of a job's output. */
typedef struct stored_output {
    const gw_store_access *access;
    const char *job_name;
    gw_store_key key;
    gw_s3_listing objects;
    gw_step_list steps; /* that have a directory, the newest first */
} stored_output;

static gw_store_key directory_of(const stored_output *output, const char *name) {
    return gw_key_in(output->key.text, name);
}

static gw_store_key step_directory(const stored_output *output, size_t index) {
    return directory_of(output, gw_checkpoint_name(output->steps.steps[index]).text);
}

static const gw_s3_entry *find_file(const stored_output *output, const char *directory,
                                    const char *name) {
    return gw_store_find(&output->objects, gw_key_in(directory, name).text);
}

/* Close it even after a failure. */
static gw_status open_output(stored_output *output, const gw_store_access *access,
                             const char *job_name, gw_error *error) {
    *output = (stored_output){access, job_name, gw_output_key(job_name)};
    gw_store_key prefix = directory_of(output, "");
    GW_TRY(gw_store_list(access, prefix.text, &output->objects, error));
    uint64_t last = 0;
    for (size_t i = 0; i < output->objects.count; i++) {
        const char *path = output->objects.entries[i].key + strlen(prefix.text);
        gw_short_text name;
        gw_format(name.text, sizeof name.text, "%.*s", (int)strcspn(path, "/"), path);
        uint64_t step = strchr(path, '/') ? gw_checkpoint_step(name.text) : 0;
        if (step && step != last)
            GW_TRY(gw_step_list_add(&output->steps, last = step, error));
    }
    gw_step_list_sort(&output->steps);
    return GW_OK;
}

static gw_status close_output(stored_output *output, gw_status status) {
    gw_s3_listing_free(&output->objects);
    free(output->steps.steps);
    return status;
}

static gw_status consider(const stored_output *output, const char *name, gw_history *history,
                          gw_error *error) {
    gw_store_key directory = directory_of(output, name);
    gw_store_key url = gw_key_in(gw_bucket_url(output->access->s3.bucket), output->key.text);
    if (!find_file(output, directory.text, GW_CHECKPOINT_FILE)) {
        bool is_other_model = !gw_checkpoint_step(name) &&
                              find_file(output, directory.text, GW_WEIGHTS_FILE) &&
                              !find_file(output, directory.text, GW_UNFINISHED_FILE);
        return is_other_model ? gw_survey_refuse_final(url.text, error) : GW_OK;
    }
    gw_surveyed found = {name};
    found.status = gw_stored_checkpoint_read(output->access, directory.text, &found.checkpoint,
                                             &found.text, NULL, error);
    return gw_survey_take(history, url.text, &found, error);
}

static gw_status read_history(const stored_output *output, gw_history *history, gw_error *error) {
    for (size_t i = 0; i < output->steps.count && history->count + 1 < GW_HISTORY_LIMIT; i++)
        GW_TRY(consider(output, gw_checkpoint_name(output->steps.steps[i]).text, history, error));
    bool has_metrics = find_file(output, output->key.text, GW_METRICS_FILE);
    GW_TRY(gw_mirror_load_metrics(output->access, output->job_name, has_metrics, error));
    gw_metrics_file_read_last(gw_mirror_directory(output->access, output->job_name).text,
                              &history->metrics, &history->validation);
    return consider(output, GW_FINAL_DIRECTORY, history, error);
}

gw_status gw_stored_output_read_history(const gw_store_access *access, const char *job_name,
                                        gw_history *history, gw_error *error) {
    stored_output output;
    *history = (gw_history){.metrics = GW__METRICS__INIT, .validation = GW__VALIDATION__INIT};
    gw_status status = open_output(&output, access, job_name, error);
    return close_output(&output, status ? status : read_history(&output, history, error));
}

static gw_status sign_files(const stored_output *output, const char *directory,
                            const gw_checkpoint *checkpoint, Gw__CheckpointLocation **location,
                            gw_error *error) {
    Gw__StoredFile files[GW_CHECKPOINT_FILE_LIMIT + 1], *list[GW_COUNT(files)];
    Gw__CheckpointLocation found = GW__CHECKPOINT_LOCATION__INIT;
    found.files = list;
    gw_status status = GW_OK;
    for (size_t i = 0; status == GW_OK && i <= checkpoint->file_count; i++) {
        const gw_checkpoint_file *wanted =
            i < checkpoint->file_count ? &checkpoint->files[i] : NULL;
        const char *name = wanted ? wanted->name : GW_CHECKPOINT_FILE;
        const gw_s3_entry *object = find_file(output, directory, name);
        if (!object || (wanted && wanted->bytes != object->size))
            continue;
        Gw__StoredFile *file = list[found.n_files] = &files[found.n_files];
        gw__stored_file__init(file);
        file->name = (char *)name;
        file->bytes = object->size;
        status = gw_bucket_sign_get(output->access->s3.bucket, object->key, &file->url, error);
        found.n_files += status == GW_OK;
    }
    *location = status == GW_OK ? gw_wire_copy(&found.base, error) : NULL;
    for (size_t i = 0; i < found.n_files; i++)
        free(files[i].url);
    return *location ? GW_OK : (error->status = GW_FAILED);
}

gw_status gw_stored_output_locate(const gw_store_access *access, const char *job_name,
                                  const char *name, Gw__CheckpointLocation **location,
                                  gw_error *error) {
    stored_output output;
    gw_checkpoint checkpoint = {0};
    gw_status status = open_output(&output, access, job_name, error);
    gw_store_key directory = directory_of(&output, name);
    if (status == GW_OK)
        status = gw_stored_checkpoint_read(access, directory.text, &checkpoint, NULL, NULL, error);
    if (status == GW_OK)
        status = sign_files(&output, directory.text, &checkpoint, location, error);
    gw_checkpoint_free(&checkpoint);
    return close_output(&output, status);
}

static gw_status abandon_up_to(const stored_output *output, uint64_t step, gw_error *error) {
    for (size_t i = 0; i < output->steps.count; i++) {
        gw_store_key directory = step_directory(output, i);
        if (output->steps.steps[i] <= step && find_file(output, directory.text, GW_UNFINISHED_FILE))
            GW_TRY(gw_stored_checkpoint_abandon(output->access, directory.text, error));
    }
    return GW_OK;
}

static gw_status begin(const stored_output *output, uint64_t step, gw_error *error) {
    GW_TRY(abandon_up_to(output, UINT64_MAX, error));
    for (size_t i = 0; i < output->steps.count && output->steps.steps[i] > step; i++) {
        gw_store_key directory = step_directory(output, i), stem, aside;
        if (!find_file(output, directory.text, GW_CHECKPOINT_FILE))
            continue;
        gw_format(stem.text, sizeof stem.text, "%s.damaged", directory.text);
        GW_TRY(gw_store_find_free_directory(output->access, stem.text, false, &aside, error));
        GW_TRY(gw_stored_checkpoint_move(output->access, directory.text, aside.text, error));
    }
    return GW_OK;
}

gw_status gw_stored_output_begin(const gw_store_access *access, const char *job_name, uint64_t step,
                                 gw_error *error) {
    stored_output output;
    gw_status status = open_output(&output, access, job_name, error);
    return close_output(&output, status ? status : begin(&output, step, error));
}

static gw_status move_directory(const stored_output *output, const char *name, const char *aside,
                                gw_error *error) {
    return gw_stored_checkpoint_move(output->access, directory_of(output, name).text,
                                     gw_key_in(aside, name).text, error);
}

/* The newest checkpoint is moved last, so that after a crash the next job is compared with it. */
static gw_status move_aside(const stored_output *output, gw_short_text *name, gw_error *error) {
    const gw_store_access *access = output->access;
    gw_store_key aside;
    GW_TRY(abandon_up_to(output, UINT64_MAX, error));
    GW_TRY(gw_store_find_free_directory(access, directory_of(output, "old").text, true, &aside,
                                        error));
    gw_format(name->text, sizeof name->text, "%s", strrchr(aside.text, '/') + 1);
    const gw_s3_entry *metrics = find_file(output, output->key.text, GW_METRICS_FILE);
    if (metrics) {
        GW_TRY(gw_store_copy(access, metrics->key, gw_key_in(aside.text, GW_METRICS_FILE).text,
                             error));
        GW_TRY_STORE(gw_s3_delete(access->s3, metrics->key, &metrics->etag, error));
    }
    gw_directory_remove(gw_mirror_directory(access, output->job_name).text);
    GW_TRY(move_directory(output, GW_EVENTS_DIRECTORY, aside.text, error));
    GW_TRY(move_directory(output, GW_FINAL_DIRECTORY, aside.text, error));
    for (size_t i = output->steps.count; i-- > 0;)
        GW_TRY(move_directory(output, gw_checkpoint_name(output->steps.steps[i]).text, aside.text,
                              error));
    return GW_OK;
}

gw_status gw_stored_output_move_aside(const gw_store_access *access, const char *job_name,
                                      gw_short_text *name, gw_error *error) {
    stored_output output;
    GW_TRY(gw_mirror_save_metrics(access, job_name, error));
    gw_status status = open_output(&output, access, job_name, error);
    return close_output(&output, status ? status : move_aside(&output, name, error));
}

static gw_status prune(const stored_output *output, uint64_t step, uint64_t keep, gw_error *error) {
    GW_TRY(abandon_up_to(output, step, error));
    gw_status status = GW_OK;
    for (size_t i = 0, seen = 0; status != GW_FAILED && i < output->steps.count; i++) {
        gw_store_key directory = step_directory(output, i);
        gw_checkpoint checkpoint;
        bool is_ours;
        if (output->steps.steps[i] > step || !find_file(output, directory.text, GW_CHECKPOINT_FILE))
            continue;
        status = gw_stored_checkpoint_read(output->access, directory.text, &checkpoint, NULL,
                                           &is_ours, error);
        if (status == GW_OK && is_ours && checkpoint.step == output->steps.steps[i] &&
            ++seen > keep)
            status =
                gw_stored_checkpoint_remove(output->access, directory.text, &checkpoint, error);
        gw_checkpoint_free(&checkpoint);
    }
    return status == GW_FAILED ? status : GW_OK;
}

gw_status gw_stored_output_prune(const gw_store_access *access, const char *job_name, uint64_t step,
                                 uint64_t keep, gw_error *error) {
    stored_output output;
    gw_status status = open_output(&output, access, job_name, error);
    return close_output(&output, status ? status : prune(&output, step, keep, error));
}

/* Its small files are its owner's to edit. */
static gw_status has_weights_of(const stored_output *output, const char *final, uint64_t step,
                                bool *has_them, gw_error *error) {
    gw_checkpoint checkpoint;
    gw_status status =
        gw_stored_checkpoint_read(output->access, final, &checkpoint, NULL, NULL, error);
    *has_them = status == GW_OK && checkpoint.step == step;
    for (size_t i = 0; *has_them && i < checkpoint.file_count; i++) {
        const gw_checkpoint_file *file = &checkpoint.files[i];
        const gw_s3_entry *object = find_file(output, final, file->name);
        *has_them = !gw_checkpoint_is_tensor_file(file) || (object && object->size == file->bytes);
    }
    gw_checkpoint_free(&checkpoint);
    return status == GW_FAILED ? status : GW_OK;
}

/* The store copies the files by itself. */
static gw_status write_model(const gw_store_access *access, gw_checkpoint *checkpoint,
                             const char *from, const char *final, gw_error *error) {
    gw_checkpoint_drop_optimizer(checkpoint);
    GW_TRY(gw_stored_checkpoint_prepare(access, final, checkpoint, "kept", error));
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        const char *name = checkpoint->files[i].name;
        GW_TRY(
            gw_store_copy(access, gw_key_in(from, name).text, gw_key_in(final, name).text, error));
    }
    char *text = gw_checkpoint_format(checkpoint, error);
    gw_status status =
        text ? gw_stored_checkpoint_commit(access, final, text, error) : GW_EXHAUSTED;
    free(text);
    return status;
}

static gw_status finalize(const stored_output *output, uint64_t step, gw_error *error) {
    gw_store_key from = directory_of(output, gw_checkpoint_name(step).text);
    gw_store_key final = directory_of(output, GW_FINAL_DIRECTORY);
    bool is_there;
    GW_TRY(abandon_up_to(output, UINT64_MAX, error));
    GW_TRY(has_weights_of(output, final.text, step, &is_there, error));
    if (is_there)
        return gw_stored_checkpoint_abandon(output->access, final.text, error);
    gw_checkpoint checkpoint;
    gw_status status =
        gw_stored_checkpoint_read(output->access, from.text, &checkpoint, NULL, NULL, error);
    if (status == GW_OK)
        status = write_model(output->access, &checkpoint, from.text, final.text, error);
    gw_checkpoint_free(&checkpoint);
    if (status != GW_OK)
        return gw_fail_within(error, "the model is in %s/%s, but could not be copied",
                              gw_bucket_url(output->access->s3.bucket), from.text);
    return GW_OK;
}

gw_status gw_stored_output_finalize(const gw_store_access *access, const char *job_name,
                                    uint64_t step, gw_error *error) {
    stored_output output;
    gw_status status = open_output(&output, access, job_name, error);
    return close_output(&output, status ? status : finalize(&output, step, error));
}

/* No checkpoint may seem whole once its first file is gone. */
static gw_status delete_metadata(const stored_output *output, gw_error *error) {
    for (size_t i = 0; i < output->objects.count; i++) {
        const char *key = output->objects.entries[i].key;
        if (strcmp(strrchr(key, '/') + 1, GW_CHECKPOINT_FILE) == 0)
            GW_TRY(gw_store_delete_if_ours(output->access, key, error));
    }
    return GW_OK;
}

gw_status gw_stored_output_discard(const gw_store_access *access, const char *job_name,
                                   gw_error *error) {
    stored_output output;
    gw_status status = open_output(&output, access, job_name, error);
    if (status == GW_OK)
        status = abandon_up_to(&output, UINT64_MAX, error);
    if (status == GW_OK)
        status = gw_stored_checkpoint_abandon(
            access, directory_of(&output, GW_FINAL_DIRECTORY).text, error);
    GW_TRY(close_output(&output, status ? status : delete_metadata(&output, error)));
    GW_TRY(gw_store_delete_tree(access, output.key.text, error));
    return gw_mirror_discard(access, job_name, error);
}
