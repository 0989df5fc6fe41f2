#include "worker/trainer/saver.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "worker/trainer/trainer_state.h"

enum {
    PROGRESS_MS = 250,
    NOTICED_WAIT_MS = 1000
};

/* The files that are the same in every checkpoint come first. */
struct gw_saver {
    gw_trainer *trainer;
    gw_snapshot snapshot;
    gw_memory_file files[GW_CHECKPOINT_FILE_LIMIT];
    gw_mapped_file companions[GW_CHECKPOINT_FILE_LIMIT];
    size_t file_count;
    char *config;
    uint64_t step;
    bool has_copy;
    gw_lane *lane;
    gw_task task;

    gw_monitor monitor; /* guards the rest */
    bool is_busy;
};

static gw_status upload(gw_saver *saver, gw_watcher watcher, gw_error *error) {
    if (!gw_snapshot_is_finite(&saver->snapshot))
        return gw_fail(error, GW_FAILED,
                       "the weights or the optimizer's moments are not finite; the likely cause is "
                       "too high a learning rate");
    return gw_custody_upload(&saver->trainer->custody, saver->step, saver->files, saver->file_count,
                             watcher, error);
}

static void set_busy(gw_saver *saver, bool is_busy) {
    gw_monitor_enter(&saver->monitor);
    saver->is_busy = is_busy;
    gw_monitor_notify(&saver->monitor);
    gw_monitor_leave(&saver->monitor);
}

static void work(void *context) {
    gw_saver *saver = context;
    gw_error error;
    if (saver->step == 0)
        gw_snapshot_touch(&saver->snapshot);
    else if (upload(saver, gw_engagement_watcher(saver->trainer->engagement), &error) != GW_OK)
        gw_custody_report_unsaved(&saver->trainer->custody, saver->step, &error);
    set_busy(saver, false);
}

static void start_work(gw_saver *saver) {
    set_busy(saver, true);
    gw_lane_post(saver->lane, &saver->task);
}

static gw_status gather_files(gw_saver *saver, gw_error *error) {
    const gw_inputs *inputs = &saver->trainer->inputs;
    const gw_file_set *companions = &inputs->origin.companions;
    if (companions->count + 3 > GW_CHECKPOINT_FILE_LIMIT)
        return gw_fail(error, GW_INVALID, "model.from has too many tokenizer files");
    for (size_t i = 0; i < companions->count; i++) {
        gw_path path;
        gw_mapped_file *file = &saver->companions[i];
        GW_TRY(gw_path_join(&path, companions->directory.text, companions->names[i], error));
        GW_TRY(gw_file_map(file, path.text, error));
        saver->files[saver->file_count++] =
            (gw_memory_file){companions->names[i], {file->bytes, file->size}};
    }
    size_t size;
    FILE *stream = open_memstream(&saver->config, &size);
    gw_status status = stream ? gw_pretrained_write_config(&inputs->origin,
                                                           &inputs->parameters.shape, stream, error)
                              : GW_OK;
    if (!stream || fclose(stream) != 0)
        return gw_fail(error, GW_EXHAUSTED, "out of memory: could not write the config");
    const gw_image *weights = &saver->snapshot.weights, *optimizer = &saver->snapshot.optimizer;
    saver->files[saver->file_count++] =
        (gw_memory_file){GW_CONFIG_FILE, {(uint8_t *)saver->config, size}};
    saver->files[saver->file_count++] =
        (gw_memory_file){GW_WEIGHTS_FILE, {weights->bytes, weights->size}};
    saver->files[saver->file_count++] =
        (gw_memory_file){GW_OPTIMIZER_FILE, {optimizer->bytes, optimizer->size}};
    return status;
}

gw_status gw_saver_create(gw_trainer *trainer, gw_saver **out, gw_error *error) {
    if (*out)
        return GW_OK;
    GW_TRY(GW_NEW(*out, 1, error));
    gw_saver *saver = *out;
    *saver = (gw_saver){trainer, .task = {work, saver}};
    gw_monitor_init(&saver->monitor);
    if (gw_snapshot_init(&saver->snapshot, &trainer->replica, error) != GW_OK)
        return gw_fail_within(error, "checkpoints");
    GW_TRY(gather_files(saver, error));
    GW_TRY(gw_lane_create("gw-save", &saver->lane, error));
    start_work(saver);
    return GW_OK;
}

void gw_saver_destroy(gw_saver *saver) {
    if (!saver)
        return;
    gw_lane_destroy(saver->lane);
    for (size_t i = 0; i < GW_COUNT(saver->companions); i++)
        gw_file_unmap(&saver->companions[i]);
    gw_snapshot_free(&saver->snapshot);
    gw_monitor_destroy(&saver->monitor);
    free(saver->config);
    free(saver);
}

static bool await_rest(gw_saver *saver, int64_t deadline_ms) {
    gw_monitor_enter(&saver->monitor);
    while (saver->is_busy && gw_monitor_wait(&saver->monitor, deadline_ms)) {
    }
    bool is_at_rest = !saver->is_busy;
    gw_monitor_leave(&saver->monitor);
    return is_at_rest;
}

/* The upload has deadlines of its own, so waiting for it counts as progress. */
gw_status gw_saver_copy(gw_saver *saver, uint64_t step, gw_error *error) {
    gw_trainer *trainer = saver->trainer;
    int64_t began_ms = gw_now_ms();
    while (!await_rest(saver, gw_now_ms() + PROGRESS_MS))
        GW_TRY(gw_exchange_note_progress(trainer->exchange, error));
    if (saver->step && step < trainer->settings->train.steps &&
        gw_now_ms() - began_ms > NOTICED_WAIT_MS)
        gw_engagement_notice(trainer->engagement, 0,
                             "a checkpoint takes longer than the steps between two, so training "
                             "waits: raise checkpoint.every");
    saver->step = step;
    saver->has_copy = true;
    return gw_snapshot_take(&saver->snapshot, &trainer->replica,
                            (gw_onlooker){gw_trainer_moved, trainer}, error);
}

void gw_saver_send(gw_saver *saver) {
    if (saver && saver->has_copy)
        start_work(saver);
    gw_saver_drop_copy(saver);
}

void gw_saver_drop_copy(gw_saver *saver) {
    if (saver)
        saver->has_copy = false;
}

gw_status gw_saver_save(gw_saver *saver, uint64_t step, gw_error *error) {
    gw_error why;
    GW_TRY(gw_saver_copy(saver, step, error));
    gw_saver_drop_copy(saver);
    if (upload(saver, saver->trainer->custody.duty, &why) == GW_OK)
        return GW_OK;
    GW_TRY(gw_exchange_check(saver->trainer->exchange, error));
    gw_custody_report_unsaved(&saver->trainer->custody, step, &why);
    return GW_OK;
}
