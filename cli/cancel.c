#include <inttypes.h>

#include "cli/client/client.h"

static gw_status cancel_job(gw_contact *contact, Gw__JobStatus **job, gw_outcome *outcome,
                            gw_error *error) {
    GW_TRY(gw_client_order(contact, GW_METHOD_CANCEL_JOB, job, error));
    gw_format(outcome->text, sizeof outcome->text, "%s is cancelled after step %" PRIu64,
              (*job)->name, (*job)->step);
    if ((*job)->checkpoint_step)
        gw_append(outcome->text, sizeof outcome->text,
                  "; submitting it again goes on after step %" PRIu64, (*job)->checkpoint_step);
    return GW_OK;
}

static gw_status run(gw_invocation *invocation, gw_error *error) {
    return gw_client_control(invocation, cancel_job, error);
}

const gw_command gw_cancel_command = {"cancel", "End a job at once, and keep its checkpoints",
                                      GW_REACH_CONNECTS, .run = run};
