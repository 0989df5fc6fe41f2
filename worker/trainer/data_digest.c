/* Finds the digest of all of a job's tokens, with the help of what the job already knows. */
#include "common/base/clock.h"
#include "worker/trainer/trainer_state.h"

enum {
    NOTICED_READING_MS = 5000
};

/* Also called on the loader's thread, when a file has to be read again. */
static gw_status data_moved(void *context, gw_error *error) {
    gw_trainer *trainer = context;
    ++*trainer->resources->data_progress;
    if (gw_now_ms() >= trainer->data_notice_ms) {
        trainer->data_notice_ms = GW_NEVER;
        gw_assignment_notice(trainer->assignment, 0,
                             "the data is being read once for its digest, which is remembered for "
                             "as long as its files stay as they are");
    }
    return gw_assignment_check(trainer->assignment, error);
}

gw_status gw_trainer_digest_data(gw_trainer *trainer, gw_error *error) {
    const Gw__Assignment *assignment = trainer->assignment->message;
    gw_verifier_options options = {.job = trainer->settings->name,
                                   .cache_directory = trainer->resources->cache.directory.text,
                                   .known = {{assignment->tokens_digest, assignment->data_stamps}},
                                   .moved = data_moved,
                                   .context = trainer};
    if (assignment->newest_checkpoint)
        options.known[1] = gw_identity_data_digest(assignment->newest_checkpoint);
    trainer->data_notice_ms = gw_now_ms() + NOTICED_READING_MS;
    gw_status status = gw_verifier_start(&trainer->verifier, &trainer->inputs.training,
                                         &trainer->inputs.validation, &options, error);
    trainer->data_notice_ms = GW_NEVER;
    return status;
}
