#include <inttypes.h>

#include "cli/client/client.h"
#include "common/base/log.h"

static gw_status pause_job(gw_contact *contact, Gw__JobStatus **job, gw_outcome *outcome,
                           gw_error *error) {
    if ((*job)->state == GW__JOB_STATE__JOB_STATE_RUNNING)
        gw_log(GW_LOG_INFO, "job=%s waiting for its step to be saved", (*job)->name);
    GW_TRY(gw_client_order(contact, GW_METHOD_PAUSE_JOB, job, error));
    gw_format(outcome->text, sizeof outcome->text,
              "%s is paused after step %" PRIu64 "; `gradwire resume %s` goes on", (*job)->name,
              (*job)->step, (*job)->name);
    return GW_OK;
}

static gw_status run(gw_invocation *invocation, gw_error *error) {
    return gw_client_control(invocation, pause_job, error);
}

const gw_command gw_pause_command = {"pause",
                                     "Save a job's step, and free its workers until it is resumed",
                                     GW_REACH_CONNECTS, .run = run};
