/* Finds the newest whole checkpoint. Every worker does so alike, and they pull it through each
 * other. */
#include <inttypes.h>
#include <string.h>

#include "worker/trainer/trainer_state.h"

static gw_status pull(gw_trainer *trainer, const char *name, const gw_checkpoint *checkpoint,
                      gw_error *error) {
    char path[GW_ARTIFACT_NAME_BYTES];
    gw_format(path, sizeof path, GW_OUTPUT_PREFIX "%s/%s", trainer->settings->name, name);
    gw_artifact_spec spec = {path, .is_at_coordinator = true,
                             .most_bytes = GW_CHECKPOINT_LIMIT_BYTES};
    for (size_t i = 0; i < checkpoint->file_count; i++)
        spec.most_bytes += checkpoint->files[i].bytes;
    return gw_trainer_pull(trainer, spec, error);
}

/* The small files of final/ are its owner's to edit. */
static gw_status check_files(const gw_transfer *pulled, const gw_checkpoint *checkpoint,
                             bool is_final, gw_error *error) {
    for (const gw_checkpoint_file *file = checkpoint->files;
         file < checkpoint->files + checkpoint->file_count; file++) {
        gw_piece content = gw_transfer_file(pulled, file->name);
        if (is_final && !gw_checkpoint_is_tensor_file(file))
            continue;
        if (!content.bytes)
            return gw_fail(error, GW_INVALID, "%s is missing, or has another size", file->name);
        GW_TRY(gw_checkpoint_check_file(file, content, error));
    }
    return GW_OK;
}

/* Sets `*step` if it is whole. */
static gw_status try_checkpoint(gw_trainer *trainer, const char *name,
                                const gw_checkpoint *checkpoint, uint64_t *step, gw_error *error) {
    uint64_t steps = trainer->settings->train.steps;
    if (gw_identity_check(&trainer->identity, checkpoint, error) != GW_OK) {
        gw_append(error->message, sizeof error->message,
                  ". Undo that, or start anew under another name or output");
        return gw_fail_within(error, "%s cannot be resumed", name);
    }
    if (checkpoint->step > steps)
        return gw_fail(error, GW_INVALID,
                       "%s is of step %" PRIu64 ", beyond the job's %" PRIu64 " steps", name,
                       checkpoint->step, steps);
    bool is_final = strcmp(name, GW_FINAL_DIRECTORY) == 0;
    if (is_final && checkpoint->step < steps)
        return GW_OK;
    if (pull(trainer, name, checkpoint, error) != GW_OK)
        return gw_fail_within(error, "%s could not be read", name);
    gw_status status = check_files(trainer->shared, checkpoint, is_final, error);
    if (status == GW_INVALID) {
        gw_trainer_stop_sharing(trainer);
        gw_trainer_notice(trainer, 0, "passed over %s: %s", name, error->message);
        return gw_exchange_check(trainer->exchange, error);
    }
    if (status || gw_trainer_load_pulled(trainer, error))
        return gw_fail_within(error, "%s", name);
    char changes[256];
    gw_identity_list_changes(&trainer->identity, checkpoint, changes, sizeof changes);
    if (changes[0])
        gw_trainer_notice(trainer, 0, "changed since %s was written: %s", name, changes);
    *step = checkpoint->step;
    return GW_OK;
}

gw_status gw_trainer_resume(gw_trainer *trainer, const Gw__Order *order, uint64_t *step,
                            gw_error *error) {
    bool has_final = false;
    for (size_t i = 0; i < order->n_checkpoints && !*step; i++) {
        const Gw__Checkpoint *found = order->checkpoints[i];
        gw_checkpoint checkpoint;
        gw_status status = gw_checkpoint_parse(
            &checkpoint, (gw_piece){(uint8_t *)found->metadata, strlen(found->metadata)}, error);
        if (status == GW_OK)
            status = try_checkpoint(trainer, found->name, &checkpoint, step, error);
        gw_checkpoint_free(&checkpoint);
        GW_TRY(status);
        has_final |= strcmp(found->name, GW_FINAL_DIRECTORY) == 0;
    }
    if (has_final && !*step)
        return gw_fail(error, GW_INVALID,
                       "the output has a finished model, but no whole checkpoint to go on from: "
                       "start a new job from it with model.from");
    return GW_OK;
}
