/* A replica's way from the workers that hold it to one that does not. */
#include "common/formats/checkpoint.h"
#include "worker/trainer/trainer_state.h"

/* What the two headers can take. */
#define HEADER_BYTES (2 * GW_MESSAGE_LIMIT_BYTES)

void gw_trainer_stop_sharing(gw_trainer *trainer) {
    gw_transfer_end(trainer->shared);
    trainer->shared = NULL;
    gw_snapshot_free(&trainer->offered);
}

gw_status gw_trainer_pull(gw_trainer *trainer, gw_artifact_spec spec, gw_error *error) {
    gw_trainer_stop_sharing(trainer);
    gw_format(trainer->shared_name, sizeof trainer->shared_name, "%s", spec.name);
    spec.name = trainer->shared_name;
    spec.is_shared = true;
    spec.patience = gw_job_patience(trainer->settings);
    GW_TRY(gw_transfer_begin(trainer->workplace->hub, &spec, &trainer->shared, error));
    return gw_transfer_await(trainer->shared, GW_ARTIFACT_WHOLE, gw_trainer_duty_watcher(trainer),
                             NULL, error);
}

gw_status gw_trainer_load_pulled(gw_trainer *trainer, gw_error *error) {
    return gw_snapshot_restore(&trainer->replica,
                               gw_transfer_file(trainer->shared, GW_WEIGHTS_FILE),
                               gw_transfer_file(trainer->shared, GW_OPTIMIZER_FILE),
                               (gw_onlooker){gw_trainer_moved, trainer}, error);
}

gw_status gw_trainer_fetch(gw_trainer *trainer, const char *name, gw_error *error) {
    uint64_t bytes = 3 * sizeof(float) * trainer->inputs.parameters.values;
    GW_TRY(gw_trainer_pull(trainer, (gw_artifact_spec){name, .most_bytes = bytes + HEADER_BYTES},
                           error));
    if (gw_transfer_file(trainer->shared, GW_OPTIMIZER_FILE).size == 0)
        return gw_fail(error, GW_FAILED, "it came without the optimizer's state");
    return gw_trainer_load_pulled(trainer, error);
}

/* The copy is not the saver's, which an upload may be reading for minutes. */
static gw_status offer(gw_trainer *trainer, const char *name, gw_error *error) {
    gw_snapshot *snapshot = &trainer->offered;
    GW_TRY(gw_snapshot_init(snapshot, &trainer->replica, error));
    GW_TRY(gw_snapshot_take(snapshot, &trainer->replica, (gw_onlooker){gw_trainer_moved, trainer},
                            error));
    gw_memory_file *files = trainer->offered_files;
    files[0] = (gw_memory_file){GW_WEIGHTS_FILE, {snapshot->weights.bytes, snapshot->weights.size}};
    files[1] =
        (gw_memory_file){GW_OPTIMIZER_FILE, {snapshot->optimizer.bytes, snapshot->optimizer.size}};
    gw_format(trainer->shared_name, sizeof trainer->shared_name, "%s", name);
    gw_artifact_spec spec = {trainer->shared_name, .is_source = true, .files = files,
                             .file_count = GW_COUNT(trainer->offered_files), .is_shared = true};
    return gw_transfer_begin(trainer->workplace->hub, &spec, &trainer->shared, error);
}

void gw_trainer_offer(gw_trainer *trainer, const char *name) {
    gw_error error;
    gw_trainer_stop_sharing(trainer);
    if (offer(trainer, name, &error) != GW_OK)
        gw_trainer_notice(trainer, 0, "a worker could not offer its replica: %s", error.message);
}
