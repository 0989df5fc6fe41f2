#include "cli/client/client.h"

static gw_status show_status(gw_invocation *invocation, gw_channel *channel, const char *name,
                             Gw__JobStatus **job, gw_error *error) {
    GW_TRY(gw_client_get(channel, name, job, error));
    gw_client_print(invocation, *job);
    return GW_OK;
}

const gw_command gw_status_command = {
    "status", "Show how a job stands, what it waits for, and where its time goes",
    GW_COMMAND_OPERATOR, gw_client_run, .run_on_job = show_status};
