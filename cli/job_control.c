/* The commands that change a job's state: pause, resume, cancel and delete. */
#include <inttypes.h>

#include "cli/client/client.h"
#include "cli/view/job_view.h"
#include "common/base/log.h"

/* People get a sentence, and scripts get the job's status. */
GW_PRINTF(3)
static void report(const gw_invocation *invocation, const Gw__JobStatus *job, const char *format,
                   ...) {
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    gw_format_list(text, sizeof text, format, arguments);
    va_end(arguments);
    if (invocation->json)
        gw_print_json(gw_job_json(job));
    else
        puts(text);
}

static gw_status pause_job(gw_invocation *invocation, gw_channel *channel, const char *name,
                           Gw__JobStatus **job, gw_error *error) {
    GW_TRY(gw_client_get(channel, name, job, error));
    if ((*job)->state == GW__JOB_STATE__JOB_STATE_RUNNING)
        gw_log(GW_LOG_INFO, "job=%s waiting for its step to be saved", name);
    GW_TRY(gw_client_control(channel, GW_METHOD_PAUSE_JOB, job, error));
    report(invocation, *job, "%s is paused after step %" PRIu64 "; `gradwire resume %s` goes on",
           name, (*job)->step, name);
    return GW_OK;
}

static gw_status resume_job(gw_invocation *invocation, gw_channel *channel, const char *name,
                            Gw__JobStatus **job, gw_error *error) {
    GW_TRY(gw_client_get(channel, name, job, error));
    GW_TRY(gw_client_control(channel, GW_METHOD_RESUME_JOB, job, error));
    report(invocation, *job, "%s is %s, after step %" PRIu64, name,
           gw_job_state_name((*job)->state), (*job)->step);
    return GW_OK;
}

static gw_status cancel_job(gw_invocation *invocation, gw_channel *channel, const char *name,
                            Gw__JobStatus **job, gw_error *error) {
    char hint[80] = "";
    GW_TRY(gw_client_get(channel, name, job, error));
    GW_TRY(gw_client_control(channel, GW_METHOD_CANCEL_JOB, job, error));
    if ((*job)->checkpoint_step)
        gw_format(hint, sizeof hint, "; submitting it again goes on after step %" PRIu64,
                  (*job)->checkpoint_step);
    report(invocation, *job, "%s is cancelled after step %" PRIu64 "%s", name, (*job)->step, hint);
    return GW_OK;
}

static bool is_gone(gw_channel *channel, const Gw__JobStatus *job) {
    Gw__JobStatus *holder = NULL;
    gw_error ignored;
    gw_status status = gw_client_get(channel, job->name, &holder, &ignored);
    bool has_gone = status == GW_OK ? holder->job_id != job->job_id : status == GW_INVALID;
    gw_wire_free(holder);
    return has_gone;
}

/* A request that is repeated, because its answer was lost, finds no such job. */
static gw_status delete_job(gw_invocation *invocation, gw_channel *channel, const char *name,
                            Gw__JobStatus **job, gw_error *error) {
    GW_TRY(gw_client_get(channel, name, job, error));
    gw_status status = gw_client_control(channel, GW_METHOD_DELETE_JOB, job, error);
    if (status != GW_OK && (status != GW_INVALID || !is_gone(channel, *job)))
        return status;
    report(invocation, *job, "%s is deleted, with its output and its log", name);
    return GW_OK;
}

const gw_command gw_pause_command = {"pause",
                                     "Save a job's step, and free its workers until it is resumed",
                                     GW_COMMAND_OPERATOR, gw_client_run, .run_on_job = pause_job};

const gw_command gw_resume_command = {"resume", "Put a paused job back in the queue",
                                      GW_COMMAND_OPERATOR, gw_client_run, .run_on_job = resume_job};

const gw_command gw_cancel_command = {"cancel", "End a job at once, and keep its checkpoints",
                                      GW_COMMAND_OPERATOR, gw_client_run, .run_on_job = cancel_job};

const gw_command gw_delete_command = {"delete",
                                      "Remove a job that has ended, with its output and its log",
                                      GW_COMMAND_OPERATOR, gw_client_run, .run_on_job = delete_job};
