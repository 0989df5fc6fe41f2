#include "cli/client/client.h"

static gw_status run(gw_invocation *invocation, gw_error *error) {
    const char *name = NULL;
    gw_contact contact = GW_CONTACT_INIT(invocation);
    const gw_flag flags[] = {GW_JOB_FLAG(name), GW_CONTACT_FLAG(contact), {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    Gw__JobStatus *job = NULL;
    gw_progress_view view = {.json = invocation->json};
    gw_status status = gw_client_follow(&contact, name, &view, &job, error);
    if (status == GW_OK)
        status = gw_client_conclude(invocation, job, error);
    gw_wire_free(job);
    return status;
}

const gw_command gw_wait_command = {"wait", "Show a job's progress until it has ended",
                                    GW_REACH_CONNECTS, .run = run};
