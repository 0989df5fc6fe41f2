#include "cli/client/client.h"
#include "common/base/log.h"

/* A coordinator that has restarted has forgotten the wish, but may have granted it first. */
static gw_status save(gw_contact *contact, const char *name, Gw__JobStatus **job, gw_error *error) {
    GW_TRY(gw_client_get(contact, name, job, error));
    uint64_t step = (*job)->step;
    if ((*job)->state == GW__JOB_STATE__JOB_STATE_RUNNING)
        gw_log(GW_LOG_INFO, "job=%s waiting for its next step to be saved", name);
    for (unsigned breaks = 0;; breaks++) {
        gw_status status = gw_client_checkpoint(contact, name, job, error);
        if (status != GW_UNREACHABLE)
            return status;
        GW_TRY(gw_contact_bear_break(contact, breaks, error));
        GW_TRY(gw_client_get(contact, name, job, error));
        if ((*job)->checkpoint_step > step || (*job)->digest[0])
            return GW_OK;
    }
}

static gw_status run(gw_invocation *invocation, gw_error *error) {
    const char *name = NULL;
    gw_contact contact = GW_CONTACT_INIT(invocation);
    const gw_flag flags[] = {GW_JOB_FLAG(name), GW_CONTACT_FLAG(contact), {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    Gw__JobStatus *job = NULL;
    gw_status status = save(&contact, name, &job, error);
    if (status == GW_OK)
        gw_client_print(invocation, job);
    gw_wire_free(job);
    return status;
}

const gw_command gw_checkpoint_command = {
    "checkpoint", "Save a running job's next step, and wait until that is durable",
    GW_REACH_CONNECTS, .run = run};
