#include "cli/client/client.h"
#include "cli/client/courier.h"
#include "common/base/log.h"

static gw_status carry(gw_invocation *invocation, const char *job, const gw_artifact_spec *spec,
                       gw_error *error) {
    gw_courier courier;
    gw_status status = gw_courier_open(&courier, invocation, error);
    if (status == GW_OK)
        status = gw_courier_carry(&courier, job, spec, GW_ARTIFACT_WHOLE, error);
    if (status == GW_OK)
        gw_courier_print(&courier);
    gw_courier_close(&courier);
    return status;
}

/* A transfer outlasts a short absence of the coordinator by itself. After a longer one, the next
 * goes on from what has arrived. */
static gw_status fetch(gw_invocation *invocation, gw_contact *contact, const char *name,
                       const gw_artifact_spec *spec, Gw__JobStatus **job, gw_error *error) {
    GW_TRY(gw_client_get(contact, name, job, error));
    if ((*job)->state != GW__JOB_STATE__JOB_STATE_SUCCEEDED)
        gw_log(GW_LOG_WARN, "job=%s has not succeeded, so this is only what it has written so far",
               name);
    GW_TRY(gw_courier_check_target(spec->directory, error));
    for (;;) {
        gw_status status = carry(invocation, name, spec, error);
        if (status != GW_UNREACHABLE && status != GW_TIMEOUT)
            return status;
        gw_error cause = *error;
        unsigned absences = contact->absences;
        GW_TRY(gw_client_get(contact, name, job, error));
        *error = cause;
        if (contact->absences == absences)
            return status;
    }
}

static gw_status run(gw_invocation *invocation, gw_error *error) {
    const char *name = NULL;
    char artifact[GW_ARTIFACT_NAME_BYTES];
    gw_artifact_spec spec = {artifact, .is_at_coordinator = true, .patience = GW_PATIENCE_INIT};
    gw_contact contact = GW_CONTACT_INIT(invocation);
    const gw_flag flags[] = {
        GW_JOB_FLAG(name),
        {"DIR", NULL, GW_FLAG_TEXT, &spec.directory, "where its output appears, once it is whole"},
        GW_TRANSFER_FLAGS(spec.patience),
        GW_CONTACT_FLAG(contact),
        {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    gw_format(artifact, sizeof artifact, GW_OUTPUT_PREFIX "%s", name);
    Gw__JobStatus *job = NULL;
    gw_status status = fetch(invocation, &contact, name, &spec, &job, error);
    gw_wire_free(job);
    return status;
}

const gw_command gw_fetch_command = {"fetch", "Bring a job's output here", GW_REACH_CONNECTS,
                                     .run = run};
