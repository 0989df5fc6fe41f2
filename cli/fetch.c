#include "cli/client/client.h"
#include "cli/client/courier.h"
#include "common/base/log.h"

static gw_status check_job(const gw_invocation *invocation, const char *name, gw_error *error) {
    Gw__JobStatus *job = NULL;
    gw_contact contact = {.node = &invocation->node};
    gw_status status = gw_client_get(&contact, name, &job, error);
    if (status == GW_OK && job->state != GW__JOB_STATE__JOB_STATE_SUCCEEDED)
        gw_log(GW_LOG_WARN, "job=%s has not succeeded, so this is only what it has written so far",
               name);
    gw_wire_free(job);
    return status;
}

static gw_status run(gw_invocation *invocation, gw_error *error) {
    const char *job = NULL;
    char name[GW_ARTIFACT_NAME_BYTES];
    gw_artifact_spec spec = {name, .is_at_coordinator = true, .patience = GW_PATIENCE_INIT};
    const gw_flag flags[] = {
        {"JOB", NULL, GW_FLAG_TEXT, &job, "the job's name"},
        {"DIR", NULL, GW_FLAG_TEXT, &spec.directory, "where its output appears, once it is whole"},
        GW_TRANSFER_FLAGS(spec.patience),
        {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    GW_TRY(check_job(invocation, job, error));
    GW_TRY(gw_courier_check_target(spec.directory, error));
    gw_format(name, sizeof name, GW_OUTPUT_PREFIX "%s", job);

    gw_courier courier;
    gw_status status = gw_courier_open(&courier, invocation, error);
    if (status == GW_OK)
        status = gw_courier_carry(&courier, job, &spec, GW_ARTIFACT_WHOLE, error);
    if (status == GW_OK)
        gw_courier_print(&courier);
    gw_courier_close(&courier);
    return status;
}

const gw_command gw_fetch_command = {"fetch", "Bring a job's output here", GW_REACH_CONNECTS,
                                     .run = run};
