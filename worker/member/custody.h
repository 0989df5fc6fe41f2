/* A replica's files on their way: from peers or a checkpoint, to peers, and to the coordinator.
 * Owned by the thread that does the worker's duties. */
#pragma once

#include "common/formats/checkpoint.h"
#include "common/settings/settings.h"
#include "worker/member/engagement.h"

/* Its owner fills in the first five, which outlive it. */
typedef struct gw_custody {
    const gw_engagement *engagement;
    const gw_settings *settings;
    const gw_checkpoint *identity; /* of this job */
    gw_watcher duty;               /* gives a transfer up once the duty at hand is over */
    bool is_program;

    gw_transfer *shared; /* what was last pulled or offered, for other workers to pull; or NULL */
    char shared_name[GW_ARTIFACT_NAME_BYTES];
} gw_custody;

/* For the transfers of a job. */
gw_patience gw_job_patience(const gw_settings *settings);

/* Each of these ends the last sharing. The files of an offer must last until this one ends. */
gw_status gw_custody_pull(gw_custody *custody, gw_artifact_spec spec, gw_error *error);
gw_status gw_custody_offer(gw_custody *custody, const char *name, const gw_memory_file *files,
                           size_t count, gw_error *error);
void gw_custody_stop_sharing(gw_custody *custody);

/* Pulls the first of the order's checkpoints that is whole. Sets `*step` to 0 if none is, or
 * if the job starts anew. Fails if the job differs from them more than the order allows. */
gw_status gw_custody_resume(gw_custody *custody, const Gw__Order *order, uint64_t *step,
                            gw_error *error);

/* Pulls the last checkpoint of a job that has succeeded. It needs no engagement but its station. */
gw_status gw_custody_pull_last(gw_custody *custody, gw_error *error);

/* Of what was pulled; NULL bytes if it has none such. */
static inline gw_piece gw_custody_file(const gw_custody *custody, const char *name) {
    return gw_transfer_file(custody->shared, name);
}

/* Hashes the files, and uploads them as the checkpoint of `step`. On any thread. */
gw_status gw_custody_upload(const gw_custody *custody, uint64_t step, const gw_memory_file *files,
                            size_t count, gw_watcher watcher, gw_error *error);
void gw_custody_report_unsaved(const gw_custody *custody, uint64_t step, const gw_error *why);
