#include "cli/client/client.h"

static gw_status wait_for_job(gw_invocation *invocation, gw_channel *channel, const char *name,
                              Gw__JobStatus **job, gw_error *error) {
    gw_progress_view view = {.json = invocation->json};
    GW_TRY(gw_client_follow(channel, name, &view, job, error));
    return gw_client_conclude(invocation, *job, error);
}

const gw_command gw_wait_command = {"wait", "Show a job's progress until it has ended",
                                    GW_COMMAND_OPERATOR, gw_client_run, .run_on_job = wait_for_job};
