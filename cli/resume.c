#include <inttypes.h>

#include "cli/client/client.h"
#include "cli/view/job_view.h"

static gw_status resume_job(gw_contact *contact, Gw__JobStatus **job, gw_outcome *outcome,
                            gw_error *error) {
    GW_TRY(gw_client_order(contact, GW_METHOD_RESUME_JOB, job, error));
    gw_format(outcome->text, sizeof outcome->text, "%s is %s, after step %" PRIu64, (*job)->name,
              gw_job_state_name((*job)->state), (*job)->step);
    return GW_OK;
}

static gw_status run(gw_invocation *invocation, gw_error *error) {
    return gw_client_control(invocation, resume_job, error);
}

const gw_command gw_resume_command = {"resume", "Put a paused job back in the queue",
                                      GW_REACH_CONNECTS, .run = run};
