#include "cli/client/client.h"

static gw_status run(gw_invocation *invocation, gw_error *error) {
    const char *name = NULL;
    gw_contact contact = GW_CONTACT_INIT(invocation);
    const gw_flag flags[] = {GW_JOB_FLAG(name), GW_CONTACT_FLAG(contact), {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    Gw__JobStatus *job = NULL;
    gw_status status = gw_client_get(&contact, name, &job, error);
    if (status == GW_OK)
        gw_client_print(invocation, job);
    gw_wire_free(job);
    return status;
}

const gw_command gw_status_command = {
    "status", "Show how a job stands, what it waits for, and where its time goes",
    GW_REACH_CONNECTS, .run = run};
