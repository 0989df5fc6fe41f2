#include "cli/client.h"

static gw_status run(gw_invocation *invocation, gw_error *error) {
    const char *name = NULL;
    const gw_flag flags[] = {{"JOB", NULL, GW_FLAG_TEXT, &name, "the job's name"}, {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    Gw__JobStatus *job = NULL;
    gw_status status = gw_client_get(&invocation->node.coordinator, name, &job, error);
    if (status == GW_OK)
        status = gw_client_checkpoint(&invocation->node.coordinator, name, &job, error);
    if (status == GW_OK)
        gw_client_print(invocation, job);
    gw_wire_free(job);
    return status;
}

const gw_command gw_checkpoint_command = {
    "checkpoint", "Save a running job's next step, and wait until that is durable",
    GW_REACH_CONNECTS, .run = run};
