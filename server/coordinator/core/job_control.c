/* What an operator can do to a job. Each may be asked for again, as after a lost reply. */
#include <inttypes.h>

#include "server/coordinator/core/job_parts.h"

static gw_status fail_as_ended(const gw_job *job, gw_error *error) {
    return gw_fail(error, GW_INVALID, "job %s has already %s", job->spec.name,
                   job->life.is_cancelled              ? "been cancelled"
                   : job->life.verdict.status == GW_OK ? "succeeded"
                                                       : "failed");
}

void gw_job_restore_pause(gw_job *job, const Gw__JobStatus *stored) {
    job->pause.is_paused = stored->state == GW__JOB_STATE__JOB_STATE_PAUSED;
}

/* A paused job runs for as long as it takes to save a replica that has come back. */
void gw_job_reopen_pause(gw_job *job) {
    job->pause.is_requested = job->pause.is_paused;
    job->pause.is_paused = false;
}

/* A paused job is in the queue, but lets the others pass. */
static void enter_pause(gw_job *job, gw_moment at) {
    while (job->members.count > 0)
        gw_job_release(job, job->members.nodes[job->members.count - 1],
                       &(gw_error){GW_FAILED, "the job was paused"}, at);
    gw_event_log_close(&job->events, false, at);
    gw_members_clear(&job->members);
    gw_plan_forget(&job->plan);
    job->pause.is_requested = false;
    job->pause.is_paused = true;
    gw_job_log(job->spec.name, GW_LOG_INFO, at, "step=%" PRIu64 " paused", job->replica.step);
    gw_job_enter(job, GW_PHASE_QUEUED, at);
    gw_job_store(job, at);
}

static gw_status pause_job(gw_job *job, gw_moment at, gw_error *error) {
    if (gw_job_has_ended(job))
        return fail_as_ended(job, error);
    if (gw_job_is_fixed(job))
        return gw_fail(
            error, GW_INVALID,
            "job %s cannot be paused: it has fixed ranks, so its program must save itself",
            job->spec.name);
    if (job->pause.is_paused)
        return GW_OK;
    if (job->life.phase == GW_PHASE_QUEUED) {
        enter_pause(job, at);
        return GW_OK;
    }
    job->pause.is_requested = true;
    gw_effects_publish(at.effects, job->spec.name);
    return GW_OK;
}

static gw_status resume_job(gw_job *job, gw_moment at, gw_error *error) {
    if (gw_job_has_ended(job))
        return fail_as_ended(job, error);
    if (!job->pause.is_paused && !job->pause.is_requested)
        return GW_OK;
    job->pause.is_paused = job->pause.is_requested = false;
    gw_effects_publish(at.effects, job->spec.name);
    gw_job_log(job->spec.name, GW_LOG_INFO, at, "step=%" PRIu64 " resumed", job->replica.step);
    gw_job_store(job, at); /* the record of a reopened pause still says that the job is paused */
    return GW_OK;
}

static gw_status cancel_job(gw_job *job, gw_moment at, gw_error *error) {
    if (gw_job_has_ended(job))
        return job->life.is_cancelled ? GW_OK : fail_as_ended(job, error);
    gw_error why;
    gw_error_set(&why, GW_FAILED, "an operator ended it after step %" PRIu64, job->replica.step);
    gw_job_cancel(job, &why, at);
    return GW_OK;
}

gw_status gw_job_control(gw_job *job, gw_control control, gw_moment at, gw_error *error) {
    return control == GW_CONTROL_PAUSE    ? pause_job(job, at, error)
           : control == GW_CONTROL_RESUME ? resume_job(job, at, error)
                                          : cancel_job(job, at, error);
}

bool gw_job_pause_if_empty(gw_job *job, gw_moment at) {
    if (!job->pause.is_requested || gw_replicas_count_holders(&job->replica) > 0 ||
        gw_job_is_in_grace(job, at))
        return false;
    enter_pause(job, at);
    return true;
}

/* If the step cannot be saved, letting the workers go would lose it. */
bool gw_job_pause_once_saved(gw_job *job, gw_moment at) {
    if (!job->pause.is_requested)
        return false;
    if (gw_job_save(job, at))
        return true;
    if (job->replica.step > job->checkpoints.durable_step) {
        job->pause.is_requested = false;
        gw_effects_publish(at.effects, job->spec.name);
        return false;
    }
    enter_pause(job, at);
    return true;
}
