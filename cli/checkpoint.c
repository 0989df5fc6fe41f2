#include "cli/client/client.h"
#include "common/base/log.h"

/* A coordinator that has restarted has forgotten the request, but may have carried it out first. */
static gw_status save(gw_channel *channel, const char *name, Gw__JobStatus **job, gw_error *error) {
    GW_TRY(gw_client_get(channel, name, job, error));
    uint64_t step = (*job)->step;
    if ((*job)->state == GW__JOB_STATE__JOB_STATE_RUNNING)
        gw_log(GW_LOG_INFO, "job=%s waiting for its next step to be saved", name);
    for (unsigned breaks = 0;; breaks++) {
        gw_status status = gw_client_checkpoint(channel, name, job, error);
        if (status != GW_UNREACHABLE)
            return status;
        GW_TRY(gw_channel_retry(channel, breaks, error));
        GW_TRY(gw_client_get(channel, name, job, error));
        if ((*job)->checkpoint_step > step || (*job)->digest[0])
            return GW_OK;
    }
}

static gw_status checkpoint_job(gw_invocation *invocation, gw_channel *channel, const char *name,
                                Gw__JobStatus **job, gw_error *error) {
    GW_TRY(save(channel, name, job, error));
    gw_client_print(invocation, *job);
    return GW_OK;
}

const gw_command gw_checkpoint_command = {
    "checkpoint", "Save a running job's next step, and wait until that is durable",
    GW_COMMAND_OPERATOR, gw_client_run, .run_on_job = checkpoint_job};
