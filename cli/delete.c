#include "cli/client/client.h"

static bool is_gone(gw_contact *contact, const Gw__JobStatus *job) {
    Gw__JobStatus *holder = NULL;
    gw_error ignored;
    gw_status status = gw_client_get(contact, job->name, &holder, &ignored);
    bool has_gone = status == GW_OK ? holder->job_id != job->job_id : status == GW_INVALID;
    gw_wire_free(holder);
    return has_gone;
}

/* A request that is repeated, because its answer was lost, finds no such job. */
static gw_status delete_job(gw_contact *contact, Gw__JobStatus **job, gw_outcome *outcome,
                            gw_error *error) {
    gw_status status = gw_client_order(contact, GW_METHOD_DELETE_JOB, job, error);
    gw_format(outcome->text, sizeof outcome->text, "%s is deleted, with its output and its log",
              (*job)->name);
    return status == GW_INVALID && is_gone(contact, *job) ? GW_OK : status;
}

static gw_status run(gw_invocation *invocation, gw_error *error) {
    return gw_client_control(invocation, delete_job, error);
}

const gw_command gw_delete_command = {"delete",
                                      "Remove a job that has ended, with its output and its log",
                                      GW_REACH_CONNECTS, .run = run};
