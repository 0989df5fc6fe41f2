/* A replica's way from the workers that hold it to one that does not. */
#include "common/formats/checkpoint.h"
#include "worker/trainer/trainer_state.h"

/* What the two headers can take. */
#define HEADER_BYTES (2 * GW_MESSAGE_LIMIT_BYTES)

void gw_trainer_stop_sharing(gw_trainer *trainer) {
    gw_custody_stop_sharing(&trainer->custody);
    gw_snapshot_free(&trainer->offered);
}

gw_status gw_trainer_load_pulled(gw_trainer *trainer, gw_error *error) {
    return gw_snapshot_restore(&trainer->replica,
                               gw_custody_file(&trainer->custody, GW_WEIGHTS_FILE),
                               gw_custody_file(&trainer->custody, GW_OPTIMIZER_FILE),
                               (gw_onlooker){gw_trainer_moved, trainer}, error);
}

gw_status gw_trainer_fetch(gw_trainer *trainer, const char *name, gw_error *error) {
    uint64_t bytes = 3 * sizeof(float) * trainer->inputs.parameters.values;
    GW_TRY(gw_custody_pull(&trainer->custody,
                           (gw_artifact_spec){name, .most_bytes = bytes + HEADER_BYTES}, error));
    if (gw_custody_file(&trainer->custody, GW_OPTIMIZER_FILE).size == 0)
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
    return gw_custody_offer(&trainer->custody, name, files, GW_COUNT(trainer->offered_files),
                            error);
}

void gw_trainer_offer(gw_trainer *trainer, const char *name) {
    gw_error error;
    gw_trainer_stop_sharing(trainer);
    if (offer(trainer, name, &error) != GW_OK)
        gw_engagement_notice(trainer->engagement, 0, "a worker could not offer its replica: %s",
                             error.message);
}
