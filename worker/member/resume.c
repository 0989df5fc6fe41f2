/* Finds the newest whole checkpoint. Every worker does so alike, and they pull it through each
 * other. */
#include <inttypes.h>
#include <string.h>

#include "worker/member/custody.h"
#include "worker/member/identity.h"

static gw_status pull(gw_custody *custody, const char *name, uint64_t most_bytes, gw_error *error) {
    char path[GW_ARTIFACT_NAME_BYTES];
    gw_format(path, sizeof path, GW_OUTPUT_PREFIX "%s/%s", custody->settings->name, name);
    gw_artifact_spec spec = {path, .is_at_coordinator = true, .most_bytes = most_bytes};
    if (gw_custody_pull(custody, spec, error) != GW_OK)
        return gw_fail_within(error, "%s could not be read", name);
    return GW_OK;
}

static uint64_t bytes_of(const gw_checkpoint *checkpoint) {
    uint64_t bytes = GW_CHECKPOINT_LIMIT_BYTES;
    for (size_t i = 0; i < checkpoint->file_count; i++)
        bytes += checkpoint->files[i].bytes;
    return bytes;
}

static gw_status check_identity(const gw_custody *custody, const char *name,
                                const gw_checkpoint *checkpoint, gw_error *error) {
    if (gw_identity_check(custody->identity, checkpoint, error) == GW_OK)
        return GW_OK;
    gw_append(error->message, sizeof error->message,
              ". Undo that, or start anew under another name or output");
    return gw_fail_within(error, "%s cannot be resumed", name);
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
static gw_status try_checkpoint(gw_custody *custody, const char *name,
                                const gw_checkpoint *checkpoint, uint64_t *step, gw_error *error) {
    uint64_t steps = custody->settings->train.steps;
    GW_TRY(check_identity(custody, name, checkpoint, error));
    if (checkpoint->step > steps)
        return gw_fail(error, GW_INVALID,
                       "%s is of step %" PRIu64 ", beyond the job's %" PRIu64 " steps", name,
                       checkpoint->step, steps);
    bool is_final = strcmp(name, GW_FINAL_DIRECTORY) == 0;
    if (is_final && checkpoint->step < steps)
        return GW_OK;
    GW_TRY(pull(custody, name, bytes_of(checkpoint), error));
    gw_status status = check_files(custody->shared, checkpoint, is_final, error);
    if (status == GW_INVALID) {
        gw_custody_stop_sharing(custody);
        gw_engagement_notice(custody->engagement, 0, "passed over %s: %s", name, error->message);
        return custody->duty.look(custody->duty.context, NULL, error);
    }
    if (status != GW_OK)
        return gw_fail_within(error, "%s", name);
    char changes[256];
    gw_identity_list_changes(custody->identity, checkpoint, changes, sizeof changes);
    if (changes[0])
        gw_engagement_notice(custody->engagement, 0, "changed since %s was written: %s", name,
                             changes);
    *step = checkpoint->step;
    return GW_OK;
}

gw_status gw_custody_resume(gw_custody *custody, const Gw__Order *order, uint64_t *step,
                            gw_error *error) {
    bool has_final = false;
    for (size_t i = 0; i < order->n_checkpoints && !*step; i++) {
        const Gw__Checkpoint *found = order->checkpoints[i];
        gw_checkpoint checkpoint;
        gw_status status = gw_checkpoint_parse(
            &checkpoint, (gw_piece){(uint8_t *)found->metadata, strlen(found->metadata)}, error);
        if (status == GW_OK)
            status = try_checkpoint(custody, found->name, &checkpoint, step, error);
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

gw_status gw_custody_pull_last(gw_custody *custody, gw_error *error) {
    gw_short_text name = gw_checkpoint_name(custody->settings->train.steps);
    GW_TRY(pull(custody, name.text, gw_usable_memory_bytes(), error));
    gw_checkpoint checkpoint;
    gw_status status =
        gw_checkpoint_parse(&checkpoint, gw_custody_file(custody, GW_CHECKPOINT_FILE), error);
    if (status == GW_OK)
        status = check_files(custody->shared, &checkpoint, false, error);
    status = status == GW_OK ? check_identity(custody, name.text, &checkpoint, error)
                             : gw_fail_within(error, "%s", name.text);
    gw_checkpoint_free(&checkpoint);
    return status;
}
