#include "cli/client/client.h"
#include "cli/client/transfer_client.h"
#include "common/base/log.h"

/* A transfer survives a short outage of the coordinator by itself. After a longer outage, a new
 * transfer resumes from what has arrived. */
static gw_status fetch(gw_invocation *invocation, gw_channel *channel, const char *name,
                       const gw_artifact_spec *spec, Gw__JobStatus **job, gw_error *error) {
    GW_TRY(gw_client_get(channel, name, job, error));
    if ((*job)->state != GW__JOB_STATE__JOB_STATE_SUCCEEDED)
        gw_log(GW_LOG_WARN, "job=%s has not succeeded, so this is only what it has written so far",
               name);
    GW_TRY(gw_transfer_client_check_target(spec->directory, error));
    for (;;) {
        gw_status status = gw_transfer_command_run(invocation, name, spec, error);
        if (status != GW_UNREACHABLE && status != GW_TIMEOUT)
            return status;
        gw_error cause = *error;
        unsigned outages = channel->outages;
        GW_TRY(gw_client_get(channel, name, job, error));
        *error = cause;
        if (channel->outages == outages)
            return status;
    }
}

static gw_status run(gw_invocation *invocation, gw_error *error) {
    const char *name = NULL;
    char artifact[GW_ARTIFACT_NAME_BYTES];
    gw_artifact_spec spec = {artifact, .is_at_coordinator = true,
                             .timeouts = GW_TRANSFER_TIMEOUTS_INIT};
    gw_channel channel = GW_CHANNEL_INIT(invocation);
    const gw_flag flags[] = {
        GW_JOB_FLAG(name),
        {"DIR", NULL, GW_FLAG_TEXT, &spec.directory, "where its output appears, once it is whole"},
        GW_TRANSFER_FLAGS(spec.timeouts),
        GW_CHANNEL_FLAG(channel),
        {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    gw_format(artifact, sizeof artifact, GW_OUTPUT_PREFIX "%s", name);
    Gw__JobStatus *job = NULL;
    gw_status status = fetch(invocation, &channel, name, &spec, &job, error);
    gw_wire_free(job);
    return status;
}

const gw_command gw_fetch_command = {"fetch", "Bring a job's output here", GW_COMMAND_OPERATOR,
                                     .run = run};
